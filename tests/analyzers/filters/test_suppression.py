"""Findings are suppressed by rule, by step and by ignore comment."""

import pytest
from harness.commands import tracerec
from harness.known_faults import (
    CAUSE,
    CRASH,
    PROGRAM,
    UNTRAINED,
    UNTRAINED_TRACE,
    analyze_as_json,
    record,
    reported_rules,
    suppression_reasons,
)
from harness.models import batches, mse, trainable
from tracerec.analyzers.analysis import analyze
from tracerec.analyzers.filters.suppression import Scope
from tracerec.traces.sources.trace import Trace


def commented(comment, program=PROGRAM):
    return program.replace("lr=0.1,", f"lr=0.1,  {comment}")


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
def test_flags_suppress_by_rule_and_step(tmp_path, flags, reason):
    status, report = analyze_as_json(tmp_path, UNTRAINED_TRACE, *flags)
    assert (status, reported_rules(report)) == ((0, []) if reason else (1, [UNTRAINED]))
    assert suppression_reasons(report) == ([(UNTRAINED, reason)] if reason else [])
    assert UNTRAINED not in report["checks"]["passed"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--ignore", CAUSE], "ignore"),
        (["--select", "memory"], "select"),
        (["--steps", "2:"], "steps"),
    ],
)
def test_a_crash_is_still_reported_when_its_cause_is_suppressed(tmp_path, flags, reason):
    status, report = analyze_as_json(tmp_path, CRASH, *flags)
    assert (status, reported_rules(report), suppression_reasons(report)) == (
        1,
        ["run/crashed"],
        [(CAUSE, reason)],
    )
    assert CAUSE in report["findings"][0]["fix"]
    assert "run/crashed" not in [*report["checks"]["passed"], *report["checks"]["not_checked"]]


def test_a_crash_can_be_ignored_on_purpose(tmp_path):
    result = tracerec(tmp_path, "analyze", CRASH, "--ignore", f"{CAUSE},run/crashed")
    assert result.returncode == 0
    assert "2 findings suppressed: 2 ignored. The job failed" in result.stdout


def test_a_comment_on_any_line_of_the_statement_travels_in_the_trace(recorder, tmp_path):
    record(
        recorder,
        tmp_path,
        commented(f"# tracerec: ignore[memory/growth, {UNTRAINED}] until the head is ready"),
    )
    (tmp_path / "train.py").unlink()
    status, report = analyze_as_json(tmp_path, "trace.zst")
    assert (status, suppression_reasons(report)) == (0, [(UNTRAINED, "comment")])


def test_a_mistyped_comment_suppresses_nothing(recorder, tmp_path):
    report = record(recorder, tmp_path, commented("# tracerec: ignore[unoptimised-parameters]"))
    assert report.has_errors_or_warnings
    assert f"did you mean {UNTRAINED}?" in report.caveats[0]


def test_comments_in_the_current_source_override_recorded_ones(recorder, tmp_path):
    def is_reported(program):
        (tmp_path / "train.py").write_bytes(program.encode())
        return analyze(
            Trace([tmp_path / "trace.zst"]), scope=Scope(checkout=tmp_path)
        ).has_errors_or_warnings

    ignoring = commented(f"# tracerec: ignore[{UNTRAINED}]")
    duplicate = "def other():\n    optimizer = torch.optim.SGD(\n        lr=0.1,\n    )\n"
    record(
        recorder,
        tmp_path,
    )
    assert not is_reported("\ufeff" + f"\n\n{duplicate}{ignoring}".replace("\n", "\r\n"))
    assert is_reported(commented("# tracerec: ignore", duplicate) + PROGRAM)
    assert is_reported(commented("# tracerec: ignore[memory]"))
    record(recorder, tmp_path, ignoring)
    assert is_reported(PROGRAM)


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
