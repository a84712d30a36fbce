"""The closer look that follows when memory keeps climbing: who allocates it, and who keeps it.

A window notes the tensors that two trips allocate, and those still alive a few trips later are
recorded. Meanwhile tracemalloc covers NumPy and Python. It starts only after the window, which it
would slow tenfold.
"""

import tracemalloc
from collections import Counter, deque
from itertools import pairwise

from ....traces.records import events
from ...tracking.job import Job
from ...tracking.live_storages import Allocation
from . import referrers

# Memory climbs if it rose in most of so many samples, and by this much in all.
_GROWTH_SAMPLES = 7
_MIN_RISES = 4
_MIN_GROWTH_BYTES = 8 << 20

# Growth counts from this sample. Before it, optimizers and the first windows take what they need.
_BASELINE_SAMPLE = 2

_WINDOW_ITERATIONS = 2
_WARMUP_ITERATIONS = 2  # in which tracemalloc comes to know what every trip replaces
_TRACED_ITERATIONS = 2

# Each survey stalls the job for a moment, so another needs twice the growth, and few are made.
_MAX_SEARCHES = 3

_TRACEBACK_FRAMES = 12
_MAX_SITES = 4
_MIN_SITE_BYTES = 1 << 10  # bytes a trip


class LeakSearch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recent: dict[str, deque[int]] = {}
        self._searches = 0
        self._thresholds: dict[str, int] = {}
        self._iterations: int | None = None  # since the survey began
        self._leak_examples: dict[int, Allocation] = {}  # by stack: one of its survivors
        self._wants_tracing = self._started_tracing = False
        self._traced_baseline: Counter[tracemalloc.Traceback] = Counter()

    @property
    def is_running(self) -> bool:
        return self._iterations is not None

    def on_sample(self, device: str, used: int) -> None:
        recent = self._recent.setdefault(device, deque(maxlen=_GROWTH_SAMPLES))
        recent.append(used)
        if self.is_running or len(recent) < _GROWTH_SAMPLES or self._searches >= _MAX_SEARCHES:
            return
        sizes = list(recent)
        rises = [after - before for before, after in pairwise(sizes) if after > before]
        # Slow growth may add up over many samples.
        threshold = self._thresholds.setdefault(device, sizes[_BASELINE_SAMPLE] + _MIN_GROWTH_BYTES)
        if len(rises) >= _MIN_RISES and used >= threshold and used > sizes[0]:
            self._thresholds[device] = used + (_MIN_GROWTH_BYTES << 2 * (self._searches + 1))
            self._begin(device)

    def on_iteration(self) -> None:
        if self._leak_examples:
            self._record_releases()
        if self._iterations is None:
            return
        self._iterations += 1
        if self._iterations == _WINDOW_ITERATIONS:
            self._job.allocations.watching = False
            self._job.watch_allocations(False)
            self._start_tracing()
        elif self._iterations == _WINDOW_ITERATIONS + _WARMUP_ITERATIONS:
            self._traced_baseline = self._traced()
        elif self._iterations == _WINDOW_ITERATIONS + _WARMUP_ITERATIONS + _TRACED_ITERATIONS:
            grown = self._traced() - self._traced_baseline
            self.stop()
            self._report(grown)

    def stop(self) -> None:
        self._iterations, self._job.allocations.watching = None, False
        self._recent.clear()
        self._traced_baseline = Counter()
        self.stop_tracing()

    def stop_tracing(self) -> None:
        self._wants_tracing = False
        if self._started_tracing:
            self._started_tracing = False
            tracemalloc.stop()

    def _record_releases(self) -> None:
        """A buffer that has filled drops its oldest items, which a leak never does."""
        for stack in [stack for stack, one in self._leak_examples.items() if one.storage() is None]:
            del self._leak_examples[stack]
            self._job.writer.emit(events.LeakReleased(stack))

    def _begin(self, device: str) -> None:
        job = self._job
        self._searches += 1
        self._iterations, job.allocations.watching = 0, True
        job.allocations.pop_live_allocations()
        job.watch_allocations(True)
        job.recorder.notify(job.on_memory_growth)
        self._wants_tracing = device == "cpu"

    def _start_tracing(self) -> None:
        if self._wants_tracing and not tracemalloc.is_tracing():  # if it is, it is the job's own
            self._started_tracing = True
            tracemalloc.start(_TRACEBACK_FRAMES)

    def _traced(self) -> Counter[tracemalloc.Traceback]:
        if not self._started_tracing or not tracemalloc.is_tracing():
            return Counter()
        sites = tracemalloc.take_snapshot().statistics("traceback")
        return Counter({site.traceback: site.size for site in sites})

    def _report(self, grown: Counter[tracemalloc.Traceback]) -> None:
        job = self._job
        leaked = job.allocations.pop_live_allocations()
        found = [
            (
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
                found.append(
                    (size // _TRACED_ITERATIONS, job.recorder.stacks.of_lines(lines), "cpu", set())
                )
        found.sort(key=lambda site: -site[0])
        for number, (size, stack, device, addresses) in enumerate(found[:_MAX_SITES]):
            referrer = referrers.Referrer()
            if number == 0:
                referrer = (
                    referrers.of_storages(addresses) if addresses else referrers.of_host_memory()
                )
            if addresses:
                self._leak_examples[stack] = leaked[stack, device][0]
            job.writer.emit(events.LeakedAllocations(stack, device, size, *referrer))


def _is_ours(traceback: tracemalloc.Traceback) -> bool:
    return any(frame.filename == __file__ for frame in traceback)
