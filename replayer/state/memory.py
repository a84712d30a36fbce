"""A process's memory over time, and the results of the recorder's leak searches."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...traces.records import events
from .calls import Location

HOST = "cpu"

_MAX_POINTS = 512

# Growth needs this many samples, and each quarter of them must lie above the one before.
_MIN_POINTS = 8
_QUARTERS = 4

# Growth has levelled off if the last fifth rose at under half of the overall rate.
_TAIL_FRACTION = 0.2
_MIN_TAIL_RATE_FRACTION = 0.5

# Growth that has not levelled off may also come in stairs. Then there are several, and none is most
# of the total.
_MIN_STAIRS = 4
_MIN_STAIR_FRACTION = 0.04

# The host's allocator moves by about this much on its own. Less will do if a search has found live
# allocations, and a device's counter is exact.
_HOST_NOISE_BYTES = 24 << 20
_MIN_CONFIRMED_BYTES = 8 << 20
_MIN_DEVICE_BYTES = 1 << 20

# Resident memory also grows through fragmentation, and as pages are touched for the first time. It
# counts as a leak only if allocations that stay alive make up this fraction of the growth rate.
MIN_LEAKED_FRACTION = 0.25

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

    def growth(self, since: int, noise: int = _HOST_NOISE_BYTES) -> MemoryGrowth | None:
        """Return the steady growth from iteration `since` to the end, or None if there is none.

        Healthy jobs grow too. An allocator takes a new block, a long batch makes a spike, and a
        cache fills and then stays full. A comparison of the first and last sample, or a fitted
        line, would report all of those as leaks. So three tests must pass.

        First, the samples are cut into quarters, and the median of each must exceed that of the one
        before. Medians ignore spikes, and one jump cannot raise all four. Second, the last fifth
        must still rise at a good part of the overall rate, or the next stair must not be overdue,
        which rules out a cache that has filled. Third, the total must exceed `noise`, even without
        its largest single rise.
        """
        points = [
            (iteration, size) for iteration, size in self.points.items() if iteration >= since
        ]
        if len(points) < _MIN_POINTS or _growth(points, floor := _floor(points), noise) is None:
            return None
        return _growth(_evenly_spaced(points), floor, noise)

    def growth_at(self, rate: float, noise: int) -> MemoryGrowth | None:
        """Return growth at a rate that a search has measured, if the samples bear it out.

        Large temporaries make resident memory swing by more than a leak adds. What is never given
        back still rises with the leak.
        """
        points = [point for point in self.points.items() if point[0] >= _WARM_UP_ITERATIONS]
        if len(points) < _MIN_POINTS:
            return None
        floor = _floor(points)
        (start, first), (end, last) = floor[0], floor[-1]
        tail = next(point for point in floor if point[0] >= end - (end - start) / _QUARTERS)
        still_rises = _slope(tail, floor[-1]) >= _MIN_TAIL_RATE_FRACTION * rate > 0
        total = int(rate * (end - start))
        is_enough = still_rises and min(total, last - first) >= noise
        return MemoryGrowth(start, end, rate, total, last) if is_enough else None


def _evenly_spaced(points: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Interpolate, so that the many samples of the first steps do not outvote the later ones."""
    if points[-1][1] < points[-2][1] and points[-1][0] > points[-2][0] + 1:
        points = points[:-1]  # it may follow the job's own cleanup
    width = (points[-1][0] - points[0][0]) // _MAX_POINTS + 1
    between = [
        (t, int(a[1] + _slope(a, b) * (t - a[0])))
        for a, b in pairwise(points)
        for t in range(a[0] + -a[0] % width, b[0], width)
    ]
    return [points[0], *(point for point in between if point[0] > points[0][0]), points[-1]]


def _growth(
    points: list[tuple[int, int]], floor: list[tuple[int, int]], noise: int
) -> MemoryGrowth | None:
    if len(points) < _MIN_POINTS:
        return None
    edges = [len(points) * n // _QUARTERS for n in range(_QUARTERS + 1)]
    medians = [_median_point(points[a:b]) for a, b in pairwise(edges)]
    if any(a[1] >= b[1] for a, b in pairwise(medians)):
        return None
    rate = _slope(medians[0], medians[-1])
    tail = points[-max(4, int(_TAIL_FRACTION * len(points))) :]
    half = len(tail) // 2
    tail_rate = _slope(_median_point(tail[:half]), _median_point(tail[half:]))
    if tail_rate < _MIN_TAIL_RATE_FRACTION * rate and not _is_still_on_stairs(floor):
        return None
    start, end = points[0][0], points[-1][0]
    size = max(size for _, size in tail)  # the last sample may follow the job's own cleanup
    total = int(rate * (end - start))
    jump = max(b[1] - a[1] - rate * (b[0] - a[0]) for a, b in pairwise(floor))
    is_enough = total >= noise and floor[-1][1] - floor[0][1] - jump >= noise / 2
    return MemoryGrowth(start, end, rate, total, size) if is_enough else None


def _floor(points: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the memory that is never given back, but for the job's own cleanup at its end."""
    sizes = [size for _, size in points[:-1]]
    lowest = list(accumulate(reversed([*sizes, max(sizes[-1], points[-1][1])]), min))
    return list(zip((iteration for iteration, _ in points), reversed(lowest), strict=True))


def _is_still_on_stairs(floor: list[tuple[int, int]]) -> bool:
    height = max(1.0, _MIN_STAIR_FRACTION * (floor[-1][1] - floor[0][1]))
    stairs = [floor[0]]
    for point in floor:
        if point[1] >= stairs[-1][1] + height:
            stairs.append(point)
    widths = [b[0] - a[0] for a, b in pairwise(stairs)]
    if len(widths) < _MIN_STAIRS:
        return False
    return max(widths[-1], floor[-1][0] - stairs[-1][0]) <= 2 * statistics.median(widths)


def _median_point(points: list[tuple[int, int]]) -> tuple[float, float]:
    """Return the median iteration and the median size."""
    return statistics.median(t for t, _ in points), statistics.median(s for _, s in points)


def _slope(a: tuple[float, float], b: tuple[float, float]) -> float:
    return (b[1] - a[1]) / (b[0] - a[0]) if b[0] > a[0] else 0.0


class LeakSite(NamedTuple):
    """A line whose allocations outlived a leak search, and the line that keeps them.

    Either may be unknown, and then has no stack.
    """

    at: Location
    leak: events.LeakedAllocations
    keeper: Location


@dataclass(eq=False)
class Memory:
    """Everything that was recorded about one process's memory.

    `series`, `peaks` and `uses` are keyed by `HOST` or by the type of the job's devices, which
    stands for the fullest of them. `peaks` are the process's own high-water marks, not the highest
    samples. `leak_searches` maps the iteration of each search to the sites that it found.
    `containers` has, for a type of device, the leak that was found from its growing holder.
    """

    series: dict[str, Series] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    resident: int = 0
    devices: dict[int, events.DeviceMemory] = field(default_factory=dict)
    uses: dict[str, events.MemoryUse] = field(default_factory=dict)
    largest: list[events.LargeTensor] = field(default_factory=list)
    leak_searches: dict[int, list[LeakSite]] = field(default_factory=dict)
    containers: dict[str, LeakSite] = field(default_factory=dict)

    def on_leak(self, site: LeakSite, iteration: int) -> None:
        if site.leak.stack or not site.leak.holder:
            self.leak_searches.setdefault(iteration, []).append(site)
        else:
            self.containers[site.leak.device] = site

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
                site._replace(leak=site.leak._replace(bounded=True))
                if site.leak.stack == event.stack
                else site
                for site in sites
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
        series, container = self.series.get(device, Series()), self.containers.get(device)
        starts = [
            (max(_WARM_UP_ITERATIONS, t - _LEAK_SEARCH_ITERATIONS), t) for t in self.leak_searches
        ]
        noise, unconfirmed = _MIN_CONFIRMED_BYTES if device == HOST else _MIN_DEVICE_BYTES, None
        for since, search in (*starts, (_WARM_UP_ITERATIONS, math.inf)):
            later = [sites for t, sites in self.leak_searches.items() if t >= search]
            on_device = [[s for s in found if s.leak.device == device] for found in later]
            sites = _with_holder(next(filter(None, reversed(on_device)), []), container)
            if (growth := series.growth(since, noise)) is None:
                continue
            if sum(site.leak.size for site in sites) >= MIN_LEAKED_FRACTION * growth.rate:
                return growth, sites
            if device != HOST or series.growth(since):
                unconfirmed = unconfirmed or (growth, sites)
        if container and (growth := series.growth_at(container.leak.size, noise)):
            return growth, [container]
        return unconfirmed


def _with_holder(sites: list[LeakSite], container: LeakSite | None) -> list[LeakSite]:
    """Join the growing container to the largest site, if they are about the same bytes."""
    if container is None:
        return sites
    if not sites or sites[0].leak.size < MIN_LEAKED_FRACTION * container.leak.size:
        return [container, *sites]
    if sites[0].leak.holder:
        return sites
    leak = container.leak._replace(stack=sites[0].leak.stack, size=sites[0].leak.size)
    return [LeakSite(sites[0].at, leak, container.keeper), *sites[1:]]
