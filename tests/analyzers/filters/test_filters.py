"""Bringing `analyze` to a project that already has findings."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from harness.commands import ROOT, places, tracerec, write
from harness.models import batches, mse, trainable
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.filters import baseline
from tracerec.analyzers.filters.fingerprints import fingerprints
from tracerec.analyzers.filters.suppression import Scope
from tracerec.cli.run_analysis import write_baseline
from tracerec.traces import ignore_comments
from tracerec.traces.errors import TracerecError
from tracerec.traces.sources.trace import Trace

CRASH = ROOT / "tests" / "compatibility" / "traces" / "v1.zst"
CAUSE = "autograd/step-before-backward"
UNTRAINED = "optimizer/unoptimized-parameters"

PROGRAM = """\
import torch

def main():
    body = torch.nn.Linear(4, 4)
    head = torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(body, torch.nn.Tanh(), head)
    optimizer = torch.optim.SGD(
        body.parameters(),
        lr=0.1,
    )
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
"""


def commented(comment, program=PROGRAM):
    return program.replace("lr=0.1,", f"lr=0.1,  {comment}")


@pytest.fixture
def record(recorder, tmp_path):
    def record(program=PROGRAM):
        write(tmp_path, program)
        run = recorder.run(tmp_path / "train.py", "main", tmp_path)
        assert run.status == 0, run.stderr
        return run.report

    return record


@pytest.fixture(scope="module")
def faulty(recorder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    write(folder, PROGRAM)
    return recorder.run(folder / "train.py", "main", folder).path


def judge(folder, *arguments):
    result = tracerec(folder, "analyze", *arguments, "--format", "json")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


def rules(report):
    return [rule for rule, _, _ in places(report)]


def reasons(report):
    return [(finding["rule"], finding["reason"]) for finding in report["suppressed"]]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--select", "optimizer"], None),
        (["--select", "memory,unoptimized-parameters"], None),
        (["--select", "memory"], "select"),
        (["--select", "optimizer", "--ignore", UNTRAINED], "ignore"),
        (["--steps", ":3"], None),
    ],
)
def test_narrowing(faulty, tmp_path, flags, reason):
    status, report = judge(tmp_path, faulty, *flags)
    assert (status, rules(report)) == ((0, []) if reason else (1, [UNTRAINED]))
    assert reasons(report) == ([(UNTRAINED, reason)] if reason else [])
    assert UNTRAINED not in report["checks"]["passed"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--ignore", CAUSE], "ignore"),
        (["--select", "memory"], "select"),
        (["--steps", "2:"], "steps"),
    ],
)
def test_a_crash_outlives_its_suppressed_cause(tmp_path, flags, reason):
    status, report = judge(tmp_path, CRASH, *flags)
    assert (status, rules(report), reasons(report)) == (1, ["run/crashed"], [(CAUSE, reason)])
    assert CAUSE in report["findings"][0]["fix"]
    assert "run/crashed" not in [*report["checks"]["passed"], *report["checks"]["not_checked"]]


def test_a_crash_can_be_ignored_on_purpose(tmp_path):
    result = tracerec(tmp_path, "analyze", CRASH, "--ignore", f"{CAUSE},run/crashed")
    assert result.returncode == 0
    assert "2 findings suppressed: 2 ignored. The job failed" in result.stdout


def test_fail_on(tmp_path, recorder):
    healthy = PROGRAM.replace("body.parameters", "model.parameters")
    write(tmp_path, f"{healthy}    raise KeyboardInterrupt\n")
    noted = recorder.run(tmp_path / "train.py", "main", tmp_path).path
    assert judge(tmp_path, noted)[0] == 0
    assert judge(tmp_path, noted, "--fail-on", "note")[0] == 1
    assert judge(tmp_path, CRASH, "--fail-on", "error")[0] == 1
    status, report = judge(tmp_path, CRASH, "--fail-on", "never")
    assert (status, rules(report)) == (0, [CAUSE])


def test_settings_are_found_from_below_and_yield_to_flags(faulty, tmp_path):
    settings = f'\ufeff[tool.tracerec]\r\nignore = ["{UNTRAINED}"]\r\n'
    (tmp_path / "pyproject.toml").write_bytes(settings.encode())
    (below := tmp_path / "below").mkdir()
    (below / "pyproject.toml").write_text('[project]\nname = "tracker"\n')
    assert judge(below, faulty)[0] == 0
    assert judge(below, faulty, "--select", "optimizer")[0] == 0
    assert judge(below, faulty, "--select", UNTRAINED)[0] == 1
    assert judge(below, faulty, "--no-config")[0] == 1


@pytest.mark.parametrize(
    ("setting", "flags", "words"),
    [
        ("", ["--ignore", "optimiser/stale-gradiant"], "did you mean optimizer/stale-gradient?"),
        ("", ["--format", "sarrif"], "did you mean sarif?"),
        ("", ["--steps", "5:5"], "not a range of steps"),
        ("", ["--update-baseline"], "--baseline FILE"),
        ("", ["--baseline", "absent.json"], "--update-baseline"),
        ('fail_on = "error"', [], "did you mean fail-on?"),
        ('fail-on = "warnings"', [], "did you mean warning?"),
        ('select = ["memroy"]', [], "did you mean memory?"),
        ('ignore = "memory"', [], "must be a list"),
        ("ignore = [", [], "not valid TOML"),
    ],
)
def test_mistakes(tmp_path, setting, flags, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.tracerec]\n{setting}\n")
    result = tracerec(tmp_path, "analyze", CRASH, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert words in message


def test_a_comment_on_any_line_of_the_statement_travels_in_the_trace(record, tmp_path):
    record(commented(f"# tracerec: ignore[memory/growth, {UNTRAINED}] until the head is ready"))
    (tmp_path / "train.py").unlink()
    status, report = judge(tmp_path, "trace.zst")
    assert (status, reasons(report)) == (0, [(UNTRAINED, "comment")])


def test_a_mistyped_comment_suppresses_nothing(record):
    report = record(commented("# tracerec: ignore[unoptimised-parameters]"))
    assert report.has_alarms
    assert f"did you mean {UNTRAINED}?" in report.caveats[0]


def test_the_checkout_has_the_last_word_on_comments(record, tmp_path):
    def is_reported(program):
        (tmp_path / "train.py").write_bytes(program.encode())
        return analyze(Trace([tmp_path / "trace.zst"]), scope=Scope(checkout=tmp_path)).has_alarms

    ignoring = commented(f"# tracerec: ignore[{UNTRAINED}]")
    twin = "def other():\n    optimizer = torch.optim.SGD(\n        lr=0.1,\n    )\n"
    record()
    assert not is_reported("\ufeff" + f"\n\n{twin}{ignoring}".replace("\n", "\r\n"))
    assert is_reported(commented("# tracerec: ignore", twin) + PROGRAM)
    assert is_reported(commented("# tracerec: ignore[memory]"))
    record(ignoring)
    assert is_reported(PROGRAM)


def test_what_counts_as_a_comment():
    source = """\
# tracerec: ignore[alone]
text = "# tracerec: ignore[quoted]"
for x in (  # noqa  # tracerec: ignore[head]
    y
):
    f(x)  # tracerec: ignored
    g(x)  # tracerec: ignore[unclosed
"""
    found = ignore_comments.ignore_comments(source.splitlines(keepends=True))
    assert found == dict.fromkeys([3, 4, 5], "# tracerec: ignore[head]")
    assert ignore_comments.split(source.splitlines()[1])[1] == ""


def test_a_baseline_survives_edits_and_lets_new_faults_through(record, tmp_path):
    before = record()
    assert judge(tmp_path, "trace.zst", "--baseline", "b.json", "--update-baseline")[0] == 0
    accepted = (tmp_path / "b.json").read_text()

    head, body = PROGRAM.replace("range(6)", "range(9)").split("def main():\n")
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    after = record(
        f"{head}\n\ndef main():\n    if True:\n{indented}".replace("SGD(", "SGD(  # why")
    )
    assert after.findings[0].location.line != before.findings[0].location.line
    assert fingerprints(after.findings) == fingerprints(before.findings)
    status, report = judge(tmp_path, "trace.zst", "--baseline", "b.json", "--update-baseline")
    assert (status, reasons(report)) == (0, [(UNTRAINED, "baseline")])
    assert (tmp_path / "b.json").read_text() == accepted

    # The same rule and line, but one more layer goes untrained.
    wider = PROGRAM.replace("    model =", "    neck = torch.nn.Linear(4, 4)\n    model =")
    record(wider.replace("(body, ", "(body, neck, "))
    status, report = judge(tmp_path, "trace.zst", "--baseline", "b.json")
    assert (status, rules(report)) == (1, [UNTRAINED])


def test_an_entry_hides_no_twin_and_nothing_worse():
    report = analyze(Trace([CRASH]))
    (old,) = report.findings
    entry = baseline.Entry.of(old)
    assert not baseline.apply([entry], report).findings
    for milder in (replace(entry, severity="warning"), replace(entry, fatal=False)):
        assert baseline.apply([milder], report).findings == [old]
    twin = replace(old, location=old.location._replace(line=1))
    report.findings.append(twin)
    assert len(set(fingerprints(report.findings))) == 2
    assert twin in baseline.apply([entry], report).findings
    assert not baseline.apply([entry, entry], report).findings


def test_an_accepted_crash_hides_no_other_on_its_line(recorder, tmp_path):
    def crash(error):
        program = PROGRAM.replace("body.parameters", "model.parameters")
        write(tmp_path, f"{program}    error = {error}\n    raise error\n")
        return recorder.run(tmp_path / "train.py", "main", tmp_path).report

    entries = baseline.updated([], [crash("ValueError('row 17 is bad')")])
    assert not baseline.apply(entries, crash("ValueError('row 4 is bad')")).has_alarms
    assert baseline.apply(entries, crash("KeyError('label')")).has_alarms


def test_an_update_drops_only_what_it_saw_fixed(record, faulty):
    entries = baseline.updated([], [analyze(Trace([faulty]))])
    fixed = record(PROGRAM.replace("body.parameters", "model.parameters"))
    narrowed = analyze(Trace([faulty]), scope=Scope(select=frozenset({"memory/growth"})))
    assert baseline.updated(entries, [fixed]) == []
    assert baseline.updated(entries, [narrowed]) == entries != []
    assert baseline.updated(entries, [replace(fixed, losses=["cut"])]) == entries


def test_a_baseline_of_version_1_still_matches(tmp_path):
    """The stored file was written once, and must never be written again."""
    stored = CRASH.with_name("v1-baseline.json").read_bytes()
    (tmp_path / "b.json").write_bytes(b"\xef\xbb\xbf" + stored.replace(b"\n", b"\r\n"))
    result = tracerec(tmp_path, "analyze", CRASH, "--baseline", "b.json")
    assert result.returncode == 0
    assert "1 in the baseline. The job failed" in result.stdout


@pytest.mark.parametrize(
    "content", [CRASH.read_bytes(), b'{"name": "app"}', b'{"tracerec_baseline": 2}'], ids=len
)
def test_an_update_overwrites_no_other_file(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    result = tracerec(tmp_path, "analyze", CRASH, "--baseline", "file", "--update-baseline")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert (tmp_path / "file").read_bytes() == content


def test_a_failed_write_leaves_the_baseline(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = shutil.copy(CRASH.with_name("v1-baseline.json"), tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TracerecError, match="No space left"):
        write_baseline(tmp_path / path, [])
    assert [len(baseline.read(file)) for file in tmp_path.iterdir()] == [1]


def test_run_check_fails_if_either_does(tmp_path):
    def check(*command):
        return tracerec(tmp_path, "run", "--check", "--", *command)

    write(tmp_path, PROGRAM + "main()\n")
    found = check("python", "train.py")
    assert (found.returncode, UNTRAINED in found.stdout) == (1, True)
    (tmp_path / "pyproject.toml").write_text('[tool.tracerec]\nignore = ["optimizer"]\n')
    assert check("python", "train.py").returncode == 0
    assert check("sh", "-c", "exit 7").returncode == 7
    assert check("true").returncode == 2
    (tmp_path / "pyproject.toml").write_text("[tool.tracerec]\nignroe = []\n")
    assert check("touch", "ran").returncode == 2
    assert not (tmp_path / "ran").exists()


def clears_only_from_step_five():
    model, optimizer = trainable()
    for step, (x, y) in enumerate(batches(12)):
        if step >= 5:
            optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize(("steps", "status"), [("3:4", 1), ("7:12", 0)])
def test_steps_leave_out_a_fault_that_had_stopped(recorder, tmp_path, steps, status):
    recorder.call(clears_only_from_step_five, tmp_path)
    assert tracerec(tmp_path, "analyze", "trace.zst", f"--steps={steps}").returncode == status
