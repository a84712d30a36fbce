"""Builds the data of the charts, which charts.js reads."""

from collections.abc import Hashable
from typing import NamedTuple

from ....replayer.overview.curves import Curve, Point
from ....replayer.overview.overview import Overview
from ....replayer.overview.value_collector import Group, Quantity
from ....traces.format.reader import Stream
from .escaping import displayed, place
from .timeline_data import lane_names

_MAX_NAME_LENGTH = 40


class _Chart(NamedTuple):
    """One that `is_optional` is left out if it has no data. The others then say so."""

    title: str
    detail: str
    unit: str
    is_optional: bool = False


_CHARTS = {
    Quantity.LOSS: _Chart("Loss", "given to backward", "number"),
    Quantity.GRADIENT_NORM: _Chart("Gradient norm", "before clipping", "number", True),
    Quantity.LEARNING_RATE: _Chart("Learning rate", "at each update", "number"),
    Quantity.DEVICE_MEMORY: _Chart("GPU memory", "allocated", "bytes", True),
    Quantity.HOST_MEMORY: _Chart("Host memory", "resident", "bytes"),
}


def charts(overview: Overview) -> list[dict[str, object]]:
    """The chart of the step's time is drawn from the timeline's data."""
    found = ((chart, _lines(overview, quantity)) for quantity, chart in _CHARTS.items())
    return [
        {"title": chart.title, "detail": chart.detail, "unit": chart.unit, "lines": lines}
        for chart, lines in found
        if lines or not chart.is_optional
    ]


def _lines(overview: Overview, quantity: Quantity) -> list[dict[str, object]]:
    """Lines are told apart by their series if there are several, and otherwise by rank."""
    curves = {key: curve for key, curve in overview.curves[quantity].items() if curve.points}
    series = list(dict.fromkeys(each for _, each in curves))
    names = {lane.process.stream: name for lane, name in lane_names(overview).items()}
    streams = [stream for stream in names if any(stream is own for own, _ in curves)]
    is_by_series = len(series) > 1 or (quantity is Quantity.LEARNING_RATE and len(streams) < 2)

    def line(stream: Stream | None, own: Hashable, curve: Curve) -> dict[str, object]:
        label = name = who = "the others" if stream is None else names[stream]
        color = 0 if stream is None else 1 + streams.index(stream)
        if is_by_series:
            label, color = _name(own, series), 1 + series.index(own)
            name = f"{label}, {who}" if len(streams) > 1 else label
        points = list(map(_point, curve.points))
        return {"name": name, "label": label, "color": color, "points": points}

    return [line(*key, curves[key]) for key in sorted(curves, key=lambda key: key[0] is None)]


def _name(series: Hashable, all_series: list[Hashable]) -> str:
    if isinstance(series, Group):
        groups = [each for each in all_series if isinstance(each, Group)]
        optimizers = list(dict.fromkeys(group.optimizer for group in groups))
        text = displayed(series.type_name, _MAX_NAME_LENGTH)
        text += f" {optimizers.index(series.optimizer) + 1}" * (len(optimizers) > 1)
        has_others = sum(group.optimizer == series.optimizer for group in groups) > 1
        return f"{text}, group {series.number}" if has_others else text
    # Two losses may go through one function, so the name is the first line that is not shared.
    stacks = [each for each in all_series if isinstance(each, tuple)]
    sites = series if isinstance(series, tuple) else ()
    site = next((s for s in sites if not all(s in stack for stack in stacks)), None)
    return displayed(place(site).rpartition("/")[2], _MAX_NAME_LENGTH) if site else "a library's"


def _point(point: Point) -> list[float | None]:
    """Return a point's fields in the order of `POINT` in charts.js, without repeats at the end."""
    values = (point.mean, point.low, point.high)
    mean, low, high = (_rounded(value) if point.count else None for value in values)
    if point.first_non_finite is not None:
        return [
            point.first,
            mean,
            point.last,
            low,
            high,
            point.first_non_finite,
            point.last_non_finite,
        ]
    is_single = point.first == point.last and low == high
    return [point.first, mean] if is_single else [point.first, mean, point.last, low, high]


def _rounded(value: float) -> float:
    """Rounding the largest floats would make them infinite."""
    return float(f"{value:.5g}") if abs(value) < 1e300 else value
