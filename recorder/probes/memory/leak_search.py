"""Finds which line allocates the memory, and what keeps it alive, when memory keeps growing.

Counters show that memory grows but not why, and tracking every allocation is too slow to leave on.
So a search starts only after steady growth, and lasts six iterations. In the first two, an op
window takes a weak reference to each storage that is allocated. For host memory, tracemalloc then
runs for four, to cover NumPy arrays and Python objects: two iterations to warm up, and two whose
growth is measured. It does not start sooner because it would slow the window tenfold.

At the end, the window's storages that are still alive and tracemalloc's growth are reported by
allocating stack, and the heap is searched for what refers to the largest. One storage of each stack
stays under watch, because its release shows a bounded buffer and not a leak.
"""

import functools
import tracemalloc
from collections import Counter, deque
from itertools import pairwise
from typing import NamedTuple

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...tracking.live_storages import Allocation, AllocationTracker
from ...tracking.patching import Probe
from . import host_tracer, keeping_lines, referrers
from .container_search import ContainerSearch

# Memory is growing if it rose in most of the last samples, and by a minimum amount in all.
_GROWTH_SAMPLES = 7
_MIN_RISES = 4
_MIN_GROWTH_BYTES = 8 << 20
_MIN_DEVICE_GROWTH_BYTES = 1 << 20  # its counter is exact

# Growth counts from this sample. Before it, optimizers and the first windows take what they need.
_BASELINE_SAMPLE = 2

_WINDOW_ITERATIONS = 2
_WARMUP_ITERATIONS = 2  # tracemalloc must first see the objects that each iteration replaces
_TRACED_ITERATIONS = 2

# Each search stalls the job for a moment, so few are made, and each needs more growth than the
# last.
_MAX_SEARCHES = 3

_MAX_SITES = 4
_MIN_SITE_BYTES = 1 << 10  # in each iteration

# A leak of this much in each iteration is taken to explain the growth.
_MIN_EXPLAINING_BYTES = 1 << 16


class _LeakSite(NamedTuple):
    size: int  # bytes in each iteration
    stack: int
    device: str
    addresses: set[int]  # of the leaked storages; empty for what tracemalloc found


class LeakSearch:
    """Watches memory samples for growth, and runs one search at a time."""

    def __init__(self, probe: Probe, recorder: Recorder, allocations: AllocationTracker) -> None:
        self._recorder = recorder
        self._allocations = allocations
        self.tracer = host_tracer.HostTracer(probe)
        self.reset()

    def reset(self) -> None:
        self.tracer.stop()
        self._allocations.watching = False
        self._recent: dict[str, deque[int]] = {}
        self._containers: dict[str, ContainerSearch] = {}
        self._searches = 0
        self._thresholds: dict[str, int] = {}
        self._iterations: int | None = None  # since the search began
        self._leak_examples: dict[int, Allocation] = {}  # one leaked allocation for each stack
        self._is_host_memory = False
        self._traced_baseline: Counter[tracemalloc.Traceback] = Counter()

    @property
    def is_running(self) -> bool:
        return self._iterations is not None

    def on_sample(self, device: str, iteration: int, used: int) -> None:
        """Start a search if this sample shows that memory on a device type is growing."""
        recent = self._recent.setdefault(device, deque(maxlen=_GROWTH_SAMPLES))
        recent.append(used)
        min_growth = _MIN_GROWTH_BYTES if device == "cpu" else _MIN_DEVICE_GROWTH_BYTES
        if len(recent) > _BASELINE_SAMPLE and device not in self._containers:
            self._thresholds[device] = used + min_growth
            report = functools.partial(self._record_leak, 0, device)
            self._containers[device] = ContainerSearch(device, used, min_growth, report)
        self._begin_if_steady(device, list(recent))
        if containers := self._containers.get(device):
            may_search = not self.is_running and iteration > _GROWTH_SAMPLES
            containers.on_sample(iteration, used, may_search)

    def _begin_if_steady(self, device: str, sizes: list[int]) -> None:
        if self.is_running or len(sizes) < _GROWTH_SAMPLES or self._searches >= _MAX_SEARCHES:
            return
        used = sizes[-1]
        rises = [after - before for before, after in pairwise(sizes) if after > before]
        # Slow growth may add up over many samples.
        if len(rises) >= _MIN_RISES and used >= self._thresholds[device] and used > sizes[0]:
            self._thresholds[device] = used + (_MIN_GROWTH_BYTES << 2 * (self._searches + 1))
            self._begin(device)

    def on_iteration(self) -> None:
        """Advance a running search to its next phase."""
        if self._leak_examples:
            self._record_releases()
        if self._iterations is None:
            return
        self._iterations += 1
        self.tracer.end_iteration()
        if self._iterations == _WINDOW_ITERATIONS:
            self._allocations.watching = False
            self._recorder.publish(notices.AllocationsSeen())
            if self._is_host_memory:
                self.tracer.start()
        elif self._iterations == _WINDOW_ITERATIONS + _WARMUP_ITERATIONS:
            self._traced_baseline = self.tracer.traced()
        elif self._iterations == _WINDOW_ITERATIONS + _WARMUP_ITERATIONS + _TRACED_ITERATIONS:
            grown = self.tracer.traced() - self._traced_baseline
            self.stop()
            self._report(grown)

    def stop(self) -> None:
        self._iterations, self._allocations.watching = None, False
        self._recent.clear()
        self._traced_baseline = Counter()
        self.tracer.stop()

    def _record_releases(self) -> None:
        """Record reported allocations that were freed after all, as by a buffer that filled."""
        for stack in [stack for stack, one in self._leak_examples.items() if one.storage() is None]:
            del self._leak_examples[stack]
            self._recorder.writer.emit(events.LeakReleased(stack))

    def _begin(self, device: str) -> None:
        self._searches += 1
        self._iterations, self._allocations.watching = 0, True
        self._allocations.pop_live_allocations()
        self._recorder.publish(notices.LeakSearchStarted())
        self._is_host_memory = device == "cpu"
        self.tracer.begin_timing()

    def _report(self, grown: Counter[tracemalloc.Traceback]) -> None:
        """Record the sites that leak most, with a referrer for the largest."""
        leaked = self._allocations.pop_live_allocations()
        found = [
            _LeakSite(
                sum(a.size for a in alive) // _WINDOW_ITERATIONS,
                stack,
                device,
                {a.address for a in alive},
            )
            for (stack, device), alive in leaked.items()
        ]
        for traceback, size in grown.most_common(_MAX_SITES):
            if size // _TRACED_ITERATIONS >= _MIN_SITE_BYTES and not _is_ours(traceback):
                lines = [(frame.filename, frame.lineno) for frame in reversed(traceback)]
                stack = self._recorder.stacks.of_lines(lines)
                found.append(_LeakSite(size // _TRACED_ITERATIONS, stack, "cpu", set()))
        found.sort(key=lambda site: -site.size)
        for number, (size, stack, device, addresses) in enumerate(found[:_MAX_SITES]):
            is_large = number == 0 and size >= _MIN_EXPLAINING_BYTES
            referrer = referrers.Referrer()
            if addresses:
                self._leak_examples[stack] = leaked[stack, device][0]
                referrer = referrers.of_storages(addresses) if number == 0 else referrer
            self._record_leak(stack, device, size, referrer)
            if is_large and (containers := self._containers.get(device)):
                containers.finish() if referrer.description else containers.hurry()

    def _record_leak(
        self, stack: int, device: str, size: int, referrer: referrers.Referrer
    ) -> None:
        stacks = self._recorder.stacks
        line = keeping_lines.find(referrer.names, stacks.user_files(), not referrer.has_collection)
        keeper = stacks.of_lines([line]) if line else 0
        holder = (referrer.description, referrer.in_graph, referrer.bounded)
        leak = events.LeakedAllocations(stack, device, size, *holder, keeper, referrer.view_size)
        self._recorder.writer.emit(leak)


def _is_ours(traceback: tracemalloc.Traceback) -> bool:
    return any(frame.filename in (__file__, host_tracer.__file__) for frame in traceback)
