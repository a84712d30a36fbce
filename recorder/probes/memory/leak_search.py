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
_SAMPLES = 7
_MIN_RISES = 4
_LEAST_GROWTH = 8 << 20

# Growth counts from this sample. Before it, optimizers and the first windows take what they need.
_SETTLED = 2

_WATCHED_TRIPS = 2
_WARMING_TRIPS = 2  # in which tracemalloc comes to know what every trip replaces
_TRACED_TRIPS = 2

# Each survey stalls the job for a moment, so another needs twice the growth, and few are made.
_MAX_SURVEYS = 3

_FRAMES = 12
_MAX_SITES = 4
_SMALLEST_SITE = 1 << 10  # bytes a trip


class Survey:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recent: dict[str, deque[int]] = {}
        self._surveys = 0
        self._thresholds: dict[str, int] = {}
        self._trips: int | None = None  # since the survey began
        self._followed: dict[int, Allocation] = {}  # by stack: one of its survivors
        self._wants_tracing = self._traces = False
        self._earlier: Counter[tracemalloc.Traceback] = Counter()

    @property
    def is_running(self) -> bool:
        return self._trips is not None

    def note_sample(self, device: str, used: int) -> None:
        recent = self._recent.setdefault(device, deque(maxlen=_SAMPLES))
        recent.append(used)
        if self.is_running or len(recent) < _SAMPLES or self._surveys >= _MAX_SURVEYS:
            return
        sizes = list(recent)
        rises = [after - before for before, after in pairwise(sizes) if after > before]
        # Slow growth may add up over many samples.
        threshold = self._thresholds.setdefault(device, sizes[_SETTLED] + _LEAST_GROWTH)
        if len(rises) >= _MIN_RISES and used >= threshold and used > sizes[0]:
            self._thresholds[device] = used + (_LEAST_GROWTH << 2 * (self._surveys + 1))
            self._begin(device)

    def note_trip(self) -> None:
        if self._followed:
            self._note_releases()
        if self._trips is None:
            return
        self._trips += 1
        if self._trips == _WATCHED_TRIPS:
            self._job.allocations.watching = False
            self._job.watch_allocations(False)
            self._start_tracing()
        elif self._trips == _WATCHED_TRIPS + _WARMING_TRIPS:
            self._earlier = self._traced()
        elif self._trips == _WATCHED_TRIPS + _WARMING_TRIPS + _TRACED_TRIPS:
            grown = self._traced() - self._earlier
            self.stop()
            self._report(grown)

    def stop(self) -> None:
        self._trips, self._job.allocations.watching = None, False
        self._recent.clear()
        self._earlier = Counter()
        self.stop_tracing()

    def stop_tracing(self) -> None:
        self._wants_tracing = False
        if self._traces:
            self._traces = False
            tracemalloc.stop()

    def _note_releases(self) -> None:
        """A buffer that has filled drops its oldest items, which a leak never does."""
        for stack in [stack for stack, one in self._followed.items() if one.storage() is None]:
            del self._followed[stack]
            self._job.ledger.emit(events.LeakReleased(stack))

    def _begin(self, device: str) -> None:
        job = self._job
        self._surveys += 1
        self._trips, job.allocations.watching = 0, True
        job.allocations.take_survivors()
        job.watch_allocations(True)
        job.recorder.notify(job.climbing)
        self._wants_tracing = device == "cpu"

    def _start_tracing(self) -> None:
        if self._wants_tracing and not tracemalloc.is_tracing():  # if it is, it is the job's own
            self._traces = True
            tracemalloc.start(_FRAMES)

    def _traced(self) -> Counter[tracemalloc.Traceback]:
        if not self._traces or not tracemalloc.is_tracing():
            return Counter()
        sites = tracemalloc.take_snapshot().statistics("traceback")
        return Counter({site.traceback: site.size for site in sites})

    def _report(self, grown: Counter[tracemalloc.Traceback]) -> None:
        job = self._job
        survivors = job.allocations.take_survivors()
        found = [
            (
                sum(a.size for a in alive) // _WATCHED_TRIPS,
                stack,
                device,
                {a.address for a in alive},
            )
            for (stack, device), alive in survivors.items()
        ]
        for traceback, size in grown.most_common(_MAX_SITES):
            if size // _TRACED_TRIPS >= _SMALLEST_SITE and not _is_ours(traceback):
                lines = [(frame.filename, frame.lineno) for frame in reversed(traceback)]
                found.append(
                    (size // _TRACED_TRIPS, job.recorder.stacks.of_lines(lines), "cpu", set())
                )
        found.sort(key=lambda site: -site[0])
        for number, (size, stack, device, addresses) in enumerate(found[:_MAX_SITES]):
            holder = referrers.Holder()
            if number == 0:
                holder = (
                    referrers.of_storages(addresses) if addresses else referrers.of_plain_memory()
                )
            if addresses:
                self._followed[stack] = survivors[stack, device][0]
            job.ledger.emit(events.LeakedAllocations(stack, device, size, *holder))


def _is_ours(traceback: tracemalloc.Traceback) -> bool:
    return any(frame.filename == __file__ for frame in traceback)
