"""The charts, as charts.js reads them."""

from typing import NamedTuple

from ....replayer.timeline.curves import Curve, Point
from ....replayer.timeline.overview import Overview
from ....replayer.timeline.summary_pass import Group, Quantity
from .text import shown

_LONGEST_NAME = 40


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
_RATES = _Chart("Learning rate", "by parameter group", "number")

# These are left out where they have no data. The others say that they have none.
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
            found.append({**_RATES._asdict(), "lines": _rate_lines(overview.learning_rates)})
    return found


def _rate_lines(rates: dict[Group, Curve]) -> list[dict[str, object]]:
    optimizers = list(dict.fromkeys(group.optimizer for group in rates))

    def name(group: Group) -> str:
        text = shown(group.type_name, _LONGEST_NAME)
        if len(optimizers) > 1:
            text += f" {optimizers.index(group.optimizer) + 1}"
        has_peers = sum(other.optimizer == group.optimizer for other in rates) > 1
        return f"{text}, group {group.number}" if has_peers else text

    return [_line(name(group), rates[group], color) for color, group in enumerate(rates, 1)]


def _line(name: str, curve: Curve, color: int) -> dict[str, object]:
    return {"name": name, "color": color, "points": [_point(point) for point in curve.points]}


def _point(point: Point) -> list[float | None]:
    """In the order of `POINT` in charts.js."""
    values = (point.low, point.mean, point.high)
    rounded = [float(f"{value:.6g}") if point.count else None for value in values]
    return [point.first, point.last, *rounded, point.non_finite, point.first_non_finite]
