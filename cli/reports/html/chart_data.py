"""Builds the data of the charts, which charts.js reads."""

from typing import NamedTuple

from ....replayer.timeline.curves import Curve, Point
from ....replayer.timeline.overview import Overview
from ....replayer.timeline.summary_pass import Group, Quantity
from .escaping import displayed

_MAX_NAME_LENGTH = 40


class _Chart(NamedTuple):
    title: str
    detail: str
    unit: str


_CHARTS = {
    Quantity.LOSS: _Chart("Loss", "given to backward", "number"),
    Quantity.DEVICE_MEMORY: _Chart("GPU memory", "allocated", "bytes"),
    Quantity.HOST_MEMORY: _Chart("Host memory", "resident", "bytes"),
    Quantity.STEP_TIME: _Chart("Step time", "on the host", "seconds"),
    Quantity.GRADIENT_NORM: _Chart("Gradient norm", "before clipping", "number"),
}
_LR_CHART = _Chart("Learning rate", "by parameter group", "number")

# These charts are omitted if they have no data. The others are shown empty, with a message.
_OPTIONAL = (Quantity.DEVICE_MEMORY, Quantity.GRADIENT_NORM)


def charts(overview: Overview) -> list[dict[str, object]]:
    # The other ranks come first, so that they are drawn underneath.
    ranks = sorted(overview.curves, key=lambda rank: -1 if rank is None else rank)
    found = []
    for quantity, chart in _CHARTS.items():
        lines = [
            _line("other ranks" if rank is None else f"rank {rank}", curve, color)
            for color, rank in enumerate(ranks, 0 if None in ranks else 1)
            if (curve := overview.curves[rank].get(quantity))
        ]
        if lines or quantity not in _OPTIONAL:
            found.append({**chart._asdict(), "lines": lines})
        if quantity is Quantity.HOST_MEMORY:
            found.append({**_LR_CHART._asdict(), "lines": _lr_lines(overview.learning_rates)})
    return found


def _lr_lines(learning_rates: dict[Group, Curve]) -> list[dict[str, object]]:
    optimizers = list(dict.fromkeys(group.optimizer for group in learning_rates))

    def name(group: Group) -> str:
        text = displayed(group.type_name, _MAX_NAME_LENGTH)
        if len(optimizers) > 1:
            text += f" {optimizers.index(group.optimizer) + 1}"
        has_other_groups = sum(other.optimizer == group.optimizer for other in learning_rates) > 1
        return f"{text}, group {group.number}" if has_other_groups else text

    return [
        _line(name(group), learning_rates[group], color)
        for color, group in enumerate(learning_rates, 1)
    ]


def _line(name: str, curve: Curve, color: int) -> dict[str, object]:
    return {"name": name, "color": color, "points": [_point(point) for point in curve.points]}


def _point(point: Point) -> list[float | None]:
    """Return a point's fields in the order of `POINT` in charts.js."""
    values = (point.low, point.mean, point.high)
    rounded = [float(f"{value:.6g}") if point.count else None for value in values]
    return [point.first, point.last, *rounded, point.non_finite, point.first_non_finite]
