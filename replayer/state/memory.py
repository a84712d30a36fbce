"""A process's memory over time, and the results of the recorder's leak searches."""

import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ...traces.records import events
from .calls import Location

HOST = "cpu"

_MAX_POINTS = 512

# Growth needs this many samples, and each quarter of them must lie above the one before.
_MIN_POINTS = 8
_QUARTERS = 4

# Growth has levelled off if the last fifth rose at under a quarter of the overall rate.
_TAIL_FRACTION = 0.2
_MIN_TAIL_RATE_FRACTION = 0.25

# Allocators and caches move by about this much on their own.
_MIN_GROWTH_BYTES = 24 << 20

# A leak search begins up to this many iterations before it reports.
_LEAK_SEARCH_ITERATIONS = 12

# The first iterations allocate gradients and optimizer state, which is no leak.
_WARM_UP_ITERATIONS = 2


class MemoryGrowth(NamedTuple):
    """A rise of `rate` bytes per iteration, and of `total` in all, to `size` at `end`."""

    start: int
    end: int
    rate: float
    total: int
    size: int


class Series:
    """The lowest memory use in each iteration, which is a step or a worker's batch.

    The minimum leaves out the activations that come and go within an iteration.
    """

    def __init__(self) -> None:
        self.points: dict[int, int] = {}

    def add(self, iteration: int, size: int) -> None:
        self.points[iteration] = min(size, self.points.get(iteration, size))
        if len(self.points) > _MAX_POINTS:
            # Keep the first point of each range of iterations, so that they stay evenly spread.
            width = 2 * iteration // _MAX_POINTS + 1
            kept = {t // width: (t, s) for t, s in reversed(self.points.items())}
            self.points = dict(sorted(kept.values()))

    @property
    def can_show_growth(self) -> bool:
        return len(self.points) >= _WARM_UP_ITERATIONS + _MIN_POINTS

    def growth(self, since: int) -> MemoryGrowth | None:
        """Return the steady growth from iteration `since` to the end, or None if there is none.

        Healthy jobs grow too. An allocator takes a new block, a long batch makes a spike, and a
        cache fills and then stays full. A comparison of the first and last sample, or a fitted
        line, would report all of those as leaks. So three tests must pass.

        First, the samples are cut into quarters, and the median of each must exceed that of the one
        before. Medians ignore spikes, and one jump cannot raise all four. Second, the last fifth
        must still rise at a good part of the overall rate, which rules out a cache that has filled.
        Third, the total must exceed what allocators move by on their own.
        """
        points = [
            (iteration, size) for iteration, size in self.points.items() if iteration >= since
        ]
        if len(points) < _MIN_POINTS:
            return None
        edges = [len(points) * n // _QUARTERS for n in range(_QUARTERS + 1)]
        medians = [_median_point(points[a:b]) for a, b in pairwise(edges)]
        if any(a[1] >= b[1] for a, b in pairwise(medians)):
            return None
        rate = _slope(medians[0], medians[-1])
        tail = points[-max(4, int(_TAIL_FRACTION * len(points))) :]
        half = len(tail) // 2
        if (
            _slope(_median_point(tail[:half]), _median_point(tail[half:]))
            < _MIN_TAIL_RATE_FRACTION * rate
        ):
            return None
        start, end = points[0][0], points[-1][0]
        size = max(size for _, size in tail)  # the last sample may follow the job's own cleanup
        total = int(rate * (end - start))
        return MemoryGrowth(start, end, rate, total, size) if total >= _MIN_GROWTH_BYTES else None


def _median_point(points: list[tuple[int, int]]) -> tuple[float, float]:
    """Return the median iteration and the median size."""
    return statistics.median(t for t, _ in points), statistics.median(s for _, s in points)


def _slope(a: tuple[float, float], b: tuple[float, float]) -> float:
    return (b[1] - a[1]) / (b[0] - a[0]) if b[0] > a[0] else 0.0


class LeakSite(NamedTuple):
    """A line whose allocations outlived a leak search."""

    at: Location
    leak: events.LeakedAllocations


@dataclass(eq=False)
class Memory:
    """Everything that was recorded about one process's memory.

    `series`, `peaks` and `uses` are keyed by `HOST` or by the type of the job's devices, which
    stands for the fullest of them. `peaks` are the process's own high-water marks, not the highest
    samples. `leak_searches` maps the iteration of each search to the sites that it found.
    """

    series: dict[str, Series] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    resident: int = 0
    devices: dict[int, events.DeviceMemory] = field(default_factory=dict)
    uses: dict[str, events.MemoryUse] = field(default_factory=dict)
    largest: list[events.LargeTensor] = field(default_factory=list)
    leak_searches: dict[int, list[LeakSite]] = field(default_factory=dict)

    def on_host_memory(self, event: events.HostMemory, iteration: int) -> None:
        self.resident, self.peaks[HOST] = event
        self.series.setdefault(HOST, Series()).add(iteration, event.resident)

    def on_device_memory(self, event: events.DeviceMemory, iteration: int) -> None:
        self.devices[event.device] = event
        if event is self.fullest_device:
            self.peaks[event.device_type] = event.peak
            self.series.setdefault(event.device_type, Series()).add(iteration, event.allocated)

    def on_memory_use(self, event: events.MemoryUse) -> None:
        self.uses[event.device] = event
        self.largest = []

    def on_leak_released(self, event: events.LeakReleased) -> None:
        """Mark a site as bounded, since its allocations were freed after all."""
        for sites in self.leak_searches.values():
            sites[:] = [
                LeakSite(at, found._replace(bounded=found.bounded or found.stack == event.stack))
                for at, found in sites
            ]

    @property
    def device_types(self) -> list[str]:
        """The types of device whose memory was measured, with the host last."""
        return sorted(self.series, key=lambda device: device == HOST)

    @property
    def fullest_device(self) -> events.DeviceMemory | None:
        return max(self.devices.values(), key=lambda device: device.allocated, default=None)

    def growth(self, device: str) -> tuple[MemoryGrowth, list[LeakSite]] | None:
        """Return a device's growth, with the sites that a leak search found, largest first."""
        series = self.series.get(device, Series())
        for iteration in self.leak_searches:
            if growth := series.growth(
                max(_WARM_UP_ITERATIONS, iteration - _LEAK_SEARCH_ITERATIONS)
            ):
                later = [s for t, s in self.leak_searches.items() if t >= iteration]
                on_device = [[s for s in found if s.leak.device == device] for found in later]
                return growth, next(filter(None, reversed(on_device)), [])
        growth = series.growth(_WARM_UP_ITERATIONS)
        return (growth, []) if growth else None
