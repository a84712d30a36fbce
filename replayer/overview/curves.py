"""A quantity over the steps of a run, in a bounded number of points."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from ..foldable import Accumulator

_MAX_PENDING = 4096


@dataclass(slots=True)
class Point:
    """The values of steps `first` to `last`. `count` is the number of finite ones.

    A point keeps their extremes, so that one spike or one NaN in a million steps still shows.
    """

    first: int
    last: int
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    count: int = 0
    first_non_finite: int | None = None
    last_non_finite: int | None = None

    @classmethod
    def of(cls, steps: Sequence[int], values: Sequence[float]) -> "Point":
        """The steps are in order."""
        point = cls(steps[0], steps[-1])
        if math.isfinite(total := sum(values)):
            point.mean = total / len(values)
        else:
            bad = [step for step, v in zip(steps, values, strict=True) if not math.isfinite(v)]
            point.first_non_finite, point.last_non_finite = (
                (bad[0], bad[-1]) if bad else (None, None)
            )
            values = list(filter(math.isfinite, values))
            point.mean = sum(value / len(values) for value in values)
        if values:
            point.low, point.high, point.count = min(values), max(values), len(values)
            point.mean = min(max(point.mean, point.low), point.high)
        return point

    def merge(self, other: "Point") -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        if other.count:
            self.count += other.count
            share = other.count / self.count
            self.mean = min(max(self.mean * (1 - share) + other.mean * share, self.low), self.high)
        if other.first_non_finite is not None:
            ends = (
                self.first_non_finite,
                self.last_non_finite,
                other.first_non_finite,
                other.last_non_finite,
            )
            bad = [step for step in ends if step is not None]
            self.first_non_finite, self.last_non_finite = min(bad), max(bad)


class Curve(Accumulator):
    """Values by step, merged into wider points as the run grows.

    Steps may be added in any order, so several ranks can share a curve.
    """

    def __init__(self, max_points: int) -> None:
        self._max_points = max_points
        self._points: dict[int, Point] = {}
        self._halvings = 0
        self._pending: list[tuple[int, float]] = []

    @property
    def points(self) -> list[Point]:
        self._merge_pending()
        return [point for _, point in sorted(self._points.items())]

    def add(self, step: int, value: float) -> None:
        self._pending.append((step, value))
        if len(self._pending) >= _MAX_PENDING:
            self._merge_pending()

    def _merge_pending(self) -> None:
        if not self._pending:
            return
        steps, values = zip(*sorted(self._pending), strict=True)
        self._pending, start = [], 0
        while start < len(steps):
            key = steps[start] >> self._halvings
            stop = bisect_left(steps, key + 1 << self._halvings, start)
            _merge_into(self._points, key, Point.of(steps[start:stop], values[start:stop]))
            start = stop
        while len(self._points) > self._max_points:
            narrow, self._points = self._points, {}
            for key, point in narrow.items():
                _merge_into(self._points, key >> 1, point)
            self._halvings += 1


def _merge_into(points: dict[int, Point], key: int, point: Point) -> None:
    if (earlier := points.setdefault(key, point)) is not point:
        earlier.merge(point)
