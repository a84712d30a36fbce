"""The tests that really hang a job are with the supervisor's."""

from harness.commands import ROOT
from harness.snapshots import assert_report_matches
from tracerec.analyzers import analyze
from tracerec.traces import open_trace


def test_a_loader_worker_is_stuck(snapshot):
    report = analyze(open_trace(ROOT / "tests" / "compatibility" / "traces" / "0.1.0-stalled.zst"))
    assert_report_matches(report, snapshot)
