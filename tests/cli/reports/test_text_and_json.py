import json

import pytest
from harness.commands import tracerec
from harness.models import batches, mse, trainable
from harness.replays import BOTH, DEFINITIONS, SGD, backward, step, zero_grad
from harness.streams import line, trace_bytes
from torch.utils.checkpoint import checkpoint
from tracerec.analyzers import report_text as text_report
from tracerec.analyzers.analysis import analyze
from tracerec.cli.reports.findings import json as json_report
from tracerec.recorder.settings import PROBES
from tracerec.replayer import formatting
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

PROBES_ON = [definitions.ProbeOn(name) for name in (*PROBES, "ledger")]
FORWARD = [events.Forward(5, 0, True, True, 0), events.Return()]


@pytest.fixture
def report_of(tmp_path):
    def report(*streams, status=0, user_code=()):
        (tmp_path / "trace.zst").write_bytes(trace_bytes(*streams, status=status))
        return analyze(Trace([tmp_path / "trace.zst"]), user_code)

    return report


def failing(rank, message, number=5, **site):
    failure = events.Failure(1, number, "RuntimeError", message)
    return [*line(number, **site), events.Rank(rank, 2), *FORWARD, failure, events.Uncaught(1)]


def test_the_jobs_text_does_nothing_on_a_terminal(report_of):
    hostile = "\x1b]0;title\x07\u202e"
    report = report_of(failing(0, hostile, source=hostile, file=f"{hostile}\n.py"), status=1)
    text = text_report.render(report)
    assert r"\x1b]0;title\x07\u202e" in text
    assert text.replace("\n", "").isprintable()
    assert hostile in json.loads(json_report.render(report))["findings"][0]["message"]


def test_one_fault_on_two_ranks_is_one_finding(report_of):
    (finding,) = report_of(failing(0, "bad"), failing(1, "bad"), status=1).findings
    assert (finding.ranks, finding.count) == ([0, 1], 1)


def test_a_peers_lost_connection_is_evidence(report_of):
    peer = failing(0, "[gloo] Connection closed by peer", number=9)
    (finding,) = report_of(peer, failing(1, "bad"), status=1).findings
    assert (finding.ranks, finding.location.line) == ([1], 5)
    assert "rank 0 then lost its connection" in finding.evidence[-1].note


def test_an_absent_rank_makes_the_trace_incomplete(report_of):
    report = report_of([events.Rank(0, 2), *FORWARD, events.Exit()])
    assert not report.complete
    assert "1 of 2 ranks" in report.missing_data[0]


def test_installed_training_code_can_be_named_as_the_users(report_of):
    sites = [*line(5, file="mylib/loop.py", installed=True), *line(6)]
    stream = [*sites, definitions.Stack(7, (1005, 1006)), *FORWARD]
    stream += [events.Failure(1, 7, "ValueError", ""), events.Uncaught(1)]
    assert report_of(stream, status=1).findings[0].location.file == "train.py"
    assert report_of(stream, status=1, user_code=["mylib"]).findings[0].location.line == 5


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (events.Gap("dropped"), "part of the trace is missing"),
        (events.ProbeOff("backward", "KeyError"), "the backward probe failed"),
        (events.Compiled(0), "torch.compile"),
    ],
)
def test_what_was_not_watched_is_not_passed(report_of, event, reason):
    rule, steps = (
        "optimizer/train-in-eval-mode",
        [*DEFINITIONS, events.ParamGroups(SGD, (BOTH,), ())],
    )
    steps += [*FORWARD, *backward(), *step(), *zero_grad()] * 2
    assert rule in report_of([*PROBES_ON, *steps]).passed
    assert reason in report_of([*PROBES_ON, event, *steps]).not_checked[rule]


def test_ranks_are_folded_into_ranges():
    assert formatting.ranks([0, 1, 2, 3, 7]) == "ranks 0-3, 7"


def test_the_librarys_line_behind_the_users_is_shown(report_of):
    sites = [*line(5, "loss.backward()", file="mylib/loop.py", installed=True), *line(6)]
    stream = [*sites, definitions.Stack(7, (1005, 1006)), events.Forward(7, 0, True, True, 0)]
    stream += [events.Failure(1, 7, "ValueError", ""), events.Raise(1), events.Uncaught(1)]
    report = report_of(stream, status=1)
    text = text_report.render(report)
    assert "| loss.backward()" in text
    assert "help: `--user-code mylib` places this finding at mylib/loop.py:5" in text
    (finding,) = json.loads(json_report.render(report))["findings"]
    assert finding["library"] == {"file": "mylib/loop.py", "line": 5, "source": "loss.backward()"}
    assert "help:" not in text_report.render(report_of(stream, status=1, user_code=["mylib"]))


def recomputes():
    model, optimizer = trainable()
    for x, y in batches(3):
        optimizer.zero_grad()
        mse(checkpoint(model, x, use_reentrant=False), y).backward()
        optimizer.step()


def test_torchs_own_control_flow_is_no_failure(recorder, tmp_path):
    run = recorder.call(recomputes, tmp_path)
    assert any("StopRecomputation" in event.type_name for event in run.events(events.Failure))
    for command in (("replay",), ("export", "-o", "timeline.json")):
        result = tracerec(tmp_path, *command, "trace.zst")
        assert result.returncode == 0, result.stderr
        assert "StopRecomputation" not in result.stdout
    assert "StopRecomputation" not in (tmp_path / "timeline.json").read_text()
