"""The arguments, messages and exit status of `tracerec run`."""

import pytest
from harness.artifacts import CLEAN_BYTES
from harness.commands import tracerec, write
from harness.known_faults import PROGRAM, UNTRAINED
from harness.refusals import assert_refused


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
    (tmp_path / "trace.zst").write_bytes(CLEAN_BYTES)
    assert_refused(tracerec(tmp_path, "run", *arguments), *words)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "trace.zst": CLEAN_BYTES
    }


def test_an_existing_trace_is_moved_aside(tmp_path):
    (tmp_path / "trace.zst").write_bytes(CLEAN_BYTES)
    assert "to trace.zst.1" in tracerec(tmp_path, "run", "--", "true").stderr
    assert "to trace.zst.2" in tracerec(tmp_path, "run", "--", "true").stderr
    assert (tmp_path / "trace.zst.1").read_bytes() == CLEAN_BYTES


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["true"], "started no Python"),
        (["python", "-c", "pass"], "no process imported torch"),
        pytest.param(
            ["python", "-c", "import torch"],
            "no model, optimizer or loader",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_with_nothing_in_it_is_never_clean(tmp_path, command, reason):
    assert reason in tracerec(tmp_path, "run", "--", *command).stderr
    assert_refused(tracerec(tmp_path, "analyze", "trace.zst"), "nothing was recorded", reason)


def check(folder, *command):
    return tracerec(folder, "run", "--check", "--", *command)


def test_check_fails_if_the_job_fails_or_records_nothing(tmp_path):
    assert check(tmp_path, "sh", "-c", "exit 7").returncode == 7
    assert check(tmp_path, "true").returncode == 2


def test_check_refuses_a_bad_setting_before_the_job_starts(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.tracerec]\nignroe = []\n")
    assert check(tmp_path, "touch", "ran").returncode == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_check_fails_on_a_finding_unless_the_settings_ignore_it(tmp_path):
    write(tmp_path, PROGRAM + "main()\n")
    found = check(tmp_path, "python", "train.py")
    assert (found.returncode, UNTRAINED in found.stdout) == (1, True)
    (tmp_path / "pyproject.toml").write_text('[tool.tracerec]\nignore = ["optimizer"]\n')
    assert check(tmp_path, "python", "train.py").returncode == 0
