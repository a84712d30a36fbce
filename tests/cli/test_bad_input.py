import pytest
from harness.commands import as_json, tracerec
from harness.streams import trace_bytes
from tracerec.traces.records import events

TRAINED = trace_bytes([events.Batch(0, 0), events.Return(), events.StepEnd(1), events.Exit()])


def assert_refused(result, *words):
    assert result.returncode == 2
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    assert all(word in message for word in words), message


@pytest.mark.parametrize("command", ["analyze", "info"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"PK\x03\x04 a checkpoint", "not a tracerec trace"),
        (TRAINED[:20], "cut or damaged"),
    ],
)
def test_a_file_that_is_no_trace(tmp_path, command, content, cause):
    if content is not None:
        (tmp_path / "given.zst").write_bytes(content)
    assert_refused(tracerec(tmp_path, command, "given.zst"), "given.zst", cause)


def test_a_cut_trace_is_reported_but_not_as_clean(tmp_path):
    (tmp_path / "trace.zst").write_bytes(TRAINED[:-10])
    result = tracerec(tmp_path, "analyze", "trace.zst")
    assert result.returncode == 2
    assert "the intact part" in result.stdout
    assert "warning: the trace is incomplete" in result.stderr
    assert as_json(tmp_path, "analyze")["complete"] is False
    assert tracerec(tmp_path, "analyze", "trace.zst", "--allow-incomplete").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "no-such-program"], ["cannot start", "spelling"]),
        (["--", "train.py"], ["python train.py"]),
        ([], ["no command"]),
        (["--ops", "5", "--", "touch", "ran"], ["--ops 5", "100:102"]),
        (["-o", "trace.zst/inner.zst", "--", "touch", "ran"], ["cannot write", "not a folder"]),
        (["-o", ".", "--", "touch", "ran"], ["cannot write", "a folder"]),
    ],
)
def test_run_refuses_before_the_job_starts(tmp_path, arguments, words):
    (tmp_path / "trace.zst").write_bytes(TRAINED)
    assert_refused(tracerec(tmp_path, "run", *arguments), *words)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"trace.zst": TRAINED}


def test_an_existing_trace_is_moved_aside(tmp_path):
    (tmp_path / "trace.zst").write_bytes(TRAINED)
    assert "to trace.zst.1" in tracerec(tmp_path, "run", "--", "true").stderr
    assert "to trace.zst.2" in tracerec(tmp_path, "run", "--", "true").stderr
    assert (tmp_path / "trace.zst.1").read_bytes() == TRAINED


def test_a_report_never_overwrites_a_trace(tmp_path):
    (tmp_path / "trace.zst").write_bytes(TRAINED)
    assert_refused(tracerec(tmp_path, "analyze", "trace.zst", "-o", "trace.zst"), "overwrite")
    assert (tmp_path / "trace.zst").read_bytes() == TRAINED


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["true"], "started no Python"),
        (["python", "-c", "pass"], "no process imported torch"),
        (["python", "-c", "import torch"], "no model, optimizer or loader"),
    ],
)
def test_a_run_with_nothing_in_it_is_never_clean(tmp_path, command, reason):
    assert reason in tracerec(tmp_path, "run", "--", *command).stderr
    assert_refused(tracerec(tmp_path, "analyze", "trace.zst"), "nothing was recorded", reason)


def test_a_mistyped_rule(tmp_path):
    assert_refused(tracerec(tmp_path, "explain", "graph-cutt"), "autograd/graph-cut")
