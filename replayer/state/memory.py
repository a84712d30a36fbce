"""A process's memory over time, and what the recorder found when it looked closer."""

import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ...traces.records import events
from .calls import Location

HOST, CUDA = "cpu", "cuda"

_MAX_POINTS = 512

# A climb needs this many samples, and each quarter of them must lie above the one before.
_MIN_POINTS = 8
_QUARTERS = 4

# It has levelled off if its last stretch rose at less than this share of its overall rate.
_LAST_STRETCH = 0.2
_SHARE_OF_RATE = 0.25

# Allocators and caches move by about this much on their own.
_LEAST_GROWTH = 24 << 20

# A survey begins up to this many trips before it reports.
_SURVEY_TRIPS = 12


class MemoryGrowth(NamedTuple):
    """Memory rose by `rate` bytes a trip from trip `start`, to `size` at trip `end`."""

    start: int
    end: int
    rate: float
    total: int
    size: int


class Series:
    """The least that was in use during each trip: a step, or a worker's batch."""

    def __init__(self) -> None:
        self.points: dict[int, int] = {}

    def add(self, trip: int, size: int) -> None:
        self.points[trip] = min(size, self.points.get(trip, size))
        if len(self.points) > _MAX_POINTS:
            # The first in each stretch, so that they stay evenly spread.
            width = 2 * trip // _MAX_POINTS + 1
            kept = {t // width: (t, s) for t, s in reversed(self.points.items())}
            self.points = dict(sorted(kept.values()))

    def growth(self, since: int) -> MemoryGrowth | None:
        """From that trip to the end, unless it levels off."""
        points = [(trip, size) for trip, size in self.points.items() if trip >= since]
        if len(points) < _MIN_POINTS:
            return None
        edges = [len(points) * n // _QUARTERS for n in range(_QUARTERS + 1)]
        middles = [_middle(points[a:b]) for a, b in pairwise(edges)]
        if any(a[1] >= b[1] for a, b in pairwise(middles)):
            return None
        rate = _slope(middles[0], middles[-1])
        last = points[-max(4, int(_LAST_STRETCH * len(points))) :]
        half = len(last) // 2
        if _slope(_middle(last[:half]), _middle(last[half:])) < _SHARE_OF_RATE * rate:
            return None
        (start, _), (end, size) = points[0], points[-1]
        growth = int(rate * (end - start))
        return MemoryGrowth(start, end, rate, growth, size) if growth >= _LEAST_GROWTH else None


def _middle(points: list[tuple[int, int]]) -> tuple[float, float]:
    return statistics.median(t for t, _ in points), statistics.median(s for _, s in points)


def _slope(a: tuple[float, float], b: tuple[float, float]) -> float:
    return (b[1] - a[1]) / (b[0] - a[0]) if b[0] > a[0] else 0.0


class LeakSite(NamedTuple):
    at: Location
    leak: events.LeakedAllocations


@dataclass(eq=False)
class Memory:
    """`surveys` holds the sites that each found, by its trip. `peaks` are the process's own."""

    series: dict[str, Series] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    resident: int = 0
    devices: dict[int, events.DeviceMemory] = field(default_factory=dict)
    uses: dict[str, events.MemoryUse] = field(default_factory=dict)
    largest: list[events.LargeTensor] = field(default_factory=list)
    leak_searches: dict[int, list[LeakSite]] = field(default_factory=dict)

    def take_host(self, event: events.HostMemory, trip: int) -> None:
        self.resident, self.peaks[HOST] = event
        self.series.setdefault(HOST, Series()).add(trip, event.resident)

    def take_device(self, event: events.DeviceMemory, trip: int) -> None:
        self.devices[event.device] = event
        if event is self.fullest_device:
            self.peaks[CUDA] = event.peak
            self.series.setdefault(CUDA, Series()).add(trip, event.allocated)

    def take_use(self, event: events.MemoryUse) -> None:
        self.uses[event.device] = event
        self.largest = []

    def take_release(self, event: events.LeakReleased) -> None:
        for sites in self.leak_searches.values():
            sites[:] = [
                LeakSite(at, found._replace(bounded=found.bounded or found.stack == event.stack))
                for at, found in sites
            ]

    @property
    def fullest_device(self) -> events.DeviceMemory | None:
        return max(self.devices.values(), key=lambda device: device.allocated, default=None)

    def growth(self, device: str) -> tuple[MemoryGrowth, list[LeakSite]] | None:
        """With the sites that a survey found during it, largest first."""
        series = self.series.get(device, Series())
        for trip in self.leak_searches:
            if climb := series.growth(max(2, trip - _SURVEY_TRIPS)):
                later = [s for t, s in self.leak_searches.items() if t >= trip]
                on_device = [[s for s in found if s.leak.device == device] for found in later]
                return climb, next(filter(None, reversed(on_device)), [])
        climb = series.growth(2)
        return (climb, []) if climb else None
