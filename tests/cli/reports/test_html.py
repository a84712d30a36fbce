"""What the HTML report holds, read without a browser."""

import base64
import json
import math
import re
import zlib

import pytest
from harness.folding import unfolded
from harness.html_jobs import STEP, training
from harness.streams import line, trace_bytes
from hypothesis import given
from hypothesis import strategies as st
from tracerec.analyzers.engine.findings import Finding, Report, Severity
from tracerec.cli.reports.html.page import render
from tracerec.replayer.overview.curves import Curve
from tracerec.replayer.overview.overview import Focus, Overview
from tracerec.replayer.overview.value_collector import Quantity
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace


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
    """The names of a step's calls, if its times were kept."""
    kinds, steps = data["timeline"]["kinds"], data["timeline"]["lanes"][lane]["steps"]
    return [kinds[kind]["name"] for each in steps if each[0] == step for kind in each[-1][::4]]


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats()), min_size=1, max_size=20))
def test_a_curve_keeps_its_extremes_and_what_was_not_finite(odd):
    curve, samples = Curve(512), odd + [(step * 9973, 0.0) for step in range(1100)]
    for step, value in samples:
        curve.add(step, value)
    finite = [value for _, value in samples if math.isfinite(value)]
    bad = [step for step, value in samples if not math.isfinite(value)]
    points = curve.points
    assert len(points) <= 512
    assert (min(p.low for p in points), max(p.high for p in points)) == (min(finite), max(finite))
    assert all(math.isfinite(point.mean) for point in points)
    ends = [s for p in points for s in (p.first_non_finite, p.last_non_finite) if s is not None]
    assert ends[:1] + ends[-1:] == ([min(bad), max(bad)] if bad else [])


def test_a_long_run_keeps_what_matters(trace_of):
    steps = training(16_000, loss=lambda step: {7001: math.nan, 9001: 50.0}.get(step, 1.0))
    data = data_of(render(report_at(8123), trace_of(steps)))
    assert calls_of(data, 0, 8123) == ["forward module", "backward", "SGD.step"]
    assert calls_of(data, 0, 15_999)
    assert not calls_of(data, 0, 5000)
    (shapes,) = data["timeline"]["shapes"]
    assert zlib.decompress(base64.b64decode(shapes)) == bytes([1]) * 16_000
    losses = lines_of(data, "Loss")["rank 0"]
    assert len(losses) == 8000
    assert [point[5:] for point in losses if point[5:]] == [[7001, 7001]]
    assert max(point[4] for point in losses) == 50
    assert lines_of(data, "Learning rate")["SGD"][0][4] == 1


def test_folding_leaves_the_page_as_it_is(trace_of):
    trace = trace_of(*(training(400, rank, 3, slow=1, micro_batches=2) for rank in range(3)))
    with unfolded():
        expected = render(report_at(300), trace)
    assert data_of(render(report_at(300), trace)) == data_of(expected)


@pytest.mark.slow
def test_each_of_1024_ranks_has_a_lane_with_the_findings_step(trace_of):
    def stream(rank):
        return training(24, rank, loss=lambda step: math.inf if (rank, step) == (555, 3) else 1.0)

    page = render(report_at(12, rank=700), trace_of(*map(stream, range(1024))))
    data = data_of(page)
    assert len(page.encode()) < 5_000_000
    assert [lane["rank"] for lane in data["timeline"]["lanes"]] == list(range(1024))
    assert all("SGD.step" in calls_of(data, lane, 12) for lane in range(1024))
    losses = lines_of(data, "Loss")
    assert "rank 700" in losses
    assert [point[5] for point in losses["the others"] if point[5:]] == [3]


def test_the_findings_call_is_kept_in_a_step_of_very_many(trace_of):
    data = data_of(render(report_at(1), trace_of(training(3, micro_batches=1000))))
    assert "SGD.step" in calls_of(data, 0, 1)


def test_a_loss_is_shown_without_its_scale_even_if_it_came_late(trace_of):
    records = [
        events.Scalar(0, events.LOSS_SCALE, 1024.0),
        events.Backward(0, True, False, False, False, True),
        events.Placeholder(7),
        events.Return(),
        events.StepEnd(1),
        events.Scalar(7, events.LOSS, 2048.0),
    ]
    (curve,) = Overview(trace_of(records), Focus()).curves[Quantity.LOSS].values()
    assert [(point.first, point.mean) for point in curve.points] == [(0, 2.0)]


def test_a_call_that_never_returned_is_on_its_lane(trace_of):
    hang = events.Collective(0, 0, "barrier", (), "", None, False)
    worker = [events.Worker(0, 1, "Dataset", False), events.Batch(0, 0)]
    data = data_of(render(report_at(1), trace_of([*training(2), hang], worker)))
    assert len(data["timeline"]["lanes"]) == 1
    assert calls_of(data, 0, 1)[-1] == "barrier never returned"
