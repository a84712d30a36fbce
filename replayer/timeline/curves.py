"""A quantity over the steps of a run, in a bounded number of points."""

import math
from dataclasses import dataclass

# About one for each pixel of a chart.
_MAX_POINTS = 512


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
    non_finite: int = 0
    first_non_finite: int | None = None

    def merge(self, later: "Point") -> None:
        self.last = later.last
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        if later.count:
            self.count += later.count
            share = later.count / self.count
            self.mean = self.mean * (1 - share) + later.mean * share
        self.non_finite += later.non_finite
        if self.first_non_finite is None:
            self.first_non_finite = later.first_non_finite


class Curve:
    """Values by step, merged into wider points as the run grows.

    Steps may be added in any order, so several ranks can share a curve.
    """

    def __init__(self) -> None:
        self._points: dict[int, Point] = {}
        self._halvings = 0

    @property
    def points(self) -> list[Point]:
        return [point for _, point in sorted(self._points.items())]

    def add(self, step: int, value: float) -> None:
        key = step >> self._halvings
        point = self._points.get(key)
        if point is None:
            point = self._points[key] = Point(step, step)
        elif step > point.last:
            point.last = step
        elif step < point.first:
            point.first = step
        if math.isfinite(value):
            point.count += 1
            point.mean += value / point.count - point.mean / point.count
            if value < point.low:
                point.low = value
            if value > point.high:
                point.high = value
        else:
            point.non_finite += 1
            if point.first_non_finite is None or step < point.first_non_finite:
                point.first_non_finite = step
        while len(self._points) > _MAX_POINTS:
            self._halve()

    def _halve(self) -> None:
        merged: dict[int, Point] = {}
        for key, point in sorted(self._points.items()):
            if (earlier := merged.setdefault(key >> 1, point)) is not point:
                earlier.merge(point)
        self._points = merged
        self._halvings += 1
