"""What the HTML report holds, read without a browser."""

import json
import math
import re

import pytest
from harness.streams import line, trace_bytes
from hypothesis import given
from hypothesis import strategies as st
from tracerec.analyzers.engine.findings import Finding, Report, Severity
from tracerec.cli.reports.html.page import render
from tracerec.replayer.timeline import overview
from tracerec.replayer.timeline.curves import Curve
from tracerec.replayer.timeline.lanes import Focus
from tracerec.replayer.timeline.overview import Overview
from tracerec.replayer.timeline.summary_pass import Quantity
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

FORWARD, BACKWARD, STEP = 10, 11, 12
START = 1_700_000_000_000_000


def training(steps, rank=None, loss=lambda step: 1.0, micro_batches=1):
    """Each call takes a millisecond."""
    yield from (*line(FORWARD), *line(BACKWARD), *line(STEP), definitions.Optimizer(1, 0, "SGD"))
    yield events.Clock(time := START)
    if rank is not None:
        yield from (definitions.ProcessGroup(1, "0", "gloo", ()), events.Rank(rank, 1024))
    for step in range(steps):
        forward = [events.Forward(FORWARD, 0, True, True, 0)]
        backward = [
            events.Backward(BACKWARD, True, False, False, False, True),
            events.Scalar(0, events.LOSS, loss(step)),
        ]
        update = [events.Step(STEP, 1, False), events.LearningRates(1, (1 / (1 + step),))]
        for call in [forward, backward] * micro_batches + [update]:
            yield from (*call, events.Clock(time := time + 1000), events.Return())
        yield events.StepEnd(step + 1)


@pytest.fixture
def trace_of(tmp_path):
    def write(*streams, keep=1.0):
        whole = trace_bytes(*streams)
        (tmp_path / "trace.zst").write_bytes(whole[: int(len(whole) * keep)])
        return Trace([tmp_path / "trace.zst"])

    return write


def report_at(step, rank=0):
    site = line(STEP)[0]
    finding = Finding("a/rule", Severity.ERROR, "message", site, [rank], step, 1, [], "fix")
    return Report([finding], [], {}, ranks=1, steps=step)


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


def lines_of(data, title):
    chart = next(chart for chart in data["charts"] if chart["title"] == title)
    return {line["name"]: line["points"] for line in chart["lines"]}


def calls_of(data, lane, step):
    kinds = data["timeline"]["kinds"]
    spans = data["timeline"]["lanes"][lane]["spans"]
    return [kinds[kind]["name"] for kind, at, *_ in spans if at == step]


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats()), min_size=1, max_size=20))
def test_a_curve_keeps_its_extremes_and_what_was_not_finite(odd):
    curve, samples = Curve(), odd + [(step * 9973, 0.0) for step in range(1100)]
    for step, value in samples:
        curve.add(step, value)
    finite = [value for _, value in samples if math.isfinite(value)]
    bad = [step for step, value in samples if not math.isfinite(value)]
    points = curve.points
    assert len(points) <= 512
    assert (min(p.low for p in points), max(p.high for p in points)) == (min(finite), max(finite))
    assert all(math.isfinite(point.mean) for point in points)
    assert sum(point.non_finite for point in points) == len(bad)
    assert next((p.first_non_finite for p in points if p.non_finite), None) == min(
        bad, default=None
    )


def test_a_longer_run_makes_no_larger_page_and_keeps_what_matters(trace_of):
    short = render(report_at(2000), trace_of(training(4000)))
    steps = training(16_000, loss=lambda step: {7001: math.nan, 9001: 50.0}.get(step, 1.0))
    page = render(report_at(8123), trace_of(steps))
    assert len(page) < 1.1 * len(short)
    data = data_of(page)
    assert sorted(calls_of(data, 0, 8123)) == ["SGD.step", "backward", "forward module", "step"]
    assert calls_of(data, 0, 15_999)
    assert not calls_of(data, 0, 5000)
    losses = lines_of(data, "Loss")["rank 0"]
    assert [point[5:] for point in losses if point[5]] == [[1, 7001]]
    assert max(point[4] for point in losses) == 50
    assert {point[3] for point in lines_of(data, "Step time")["rank 0"]} == {0.003}
    assert lines_of(data, "Learning rate")["SGD"][0][4] == 1


@pytest.mark.slow
def test_each_of_1024_ranks_has_a_lane_with_the_findings_step(trace_of):
    def stream(rank):
        return training(24, rank, lambda step: math.inf if (rank, step) == (555, 3) else 1.0)

    page = render(report_at(12, rank=700), trace_of(*map(stream, range(1024))))
    data = data_of(page)
    assert len(page.encode()) < 5_000_000
    assert [lane["rank"] for lane in data["timeline"]["lanes"]] == list(range(1024))
    assert all("SGD.step" in calls_of(data, lane, 12) for lane in range(1024))
    losses = lines_of(data, "Loss")
    assert "rank 700" in losses
    assert [point[6] for point in losses["other ranks"] if point[5]] == [3]


def test_the_findings_call_is_kept_in_a_step_of_very_many(trace_of):
    data = data_of(render(report_at(1), trace_of(training(3, micro_batches=3000))))
    assert "SGD.step" in calls_of(data, 0, 1)


def test_a_large_trace_is_read_only_for_its_featured_ranks(trace_of, monkeypatch):
    monkeypatch.setattr(overview, "_MAX_BYTES_OF_OTHERS", 0)
    lanes = Overview(trace_of(*(training(2, rank) for rank in range(8))), [6], Focus()).lanes
    assert len(lanes) == 8
    assert [lane.rank for lane in lanes if lane.is_read] == [0, 1, 2, 6]


def test_a_loss_is_shown_without_its_scale_even_if_it_came_late(trace_of):
    records = [
        events.Scalar(0, events.LOSS_SCALE, 1024.0),
        events.Backward(0, True, False, False, False, True),
        events.Placeholder(7),
        events.Return(),
        events.StepEnd(1),
        events.Scalar(7, events.LOSS, 2048.0),
    ]
    (point,) = Overview(trace_of(records), [], Focus()).curves[0][Quantity.LOSS].points
    assert (point.first, point.mean) == (0, 2.0)


def test_a_call_that_never_returned_is_on_its_lane(trace_of):
    hang = events.Collective(0, 0, "barrier", (), "", None, False)
    worker = [events.Worker(0, 1, "Dataset", False), events.Batch(0, 0)]
    (lane,) = Overview(trace_of([*training(2), hang], worker), [], Focus()).lanes
    assert (hang, 2) in [(span.event, span.step) for span in lane.spans if span.is_open]


def test_a_cut_trace_shows_its_intact_part_and_says_so(trace_of):
    report = Report([], [], {}, ranks=1, steps=1, losses=["its end is <missing>"])
    page = render(report, trace_of(training(1000), keep=0.5))
    assert "No findings in the intact part" in page
    assert "its end is &lt;missing&gt;" in page
    assert 100 < lines_of(data_of(page), "Loss")["rank 0"][-1][1] < 900
