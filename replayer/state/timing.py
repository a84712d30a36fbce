"""Where the host's time goes in each step, kept for an even sample of steps and the slowest ones.

Time belongs to the innermost open call of the thread that ends the steps. A rank cannot tell alone
how long it waited for the others, so each step also keeps when it reached its collectives.
"""

import enum
import heapq
import zlib
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

from ...traces.records import events
from ..foldable import Accumulator
from .calls import Call
from .collectives import GroupKey
from .definitions import Stack

DEFAULT_SAMPLES = 128
_SLOWEST_KEPT = 8
_MAX_PLACES = 256
_MAX_ARRIVALS = 256  # in one step
_MAX_MARKS = 8192  # likewise; then those of each place are joined

# Steps are sampled by a hash of their number. All ranks then keep the same ones, and the sample
# does not fall in with whatever the job or the recorder does in every Nth step.
_GOLDEN_RATIO, _HASH_RANGE = 0x9E3779B1, 1 << 32


class Phase(enum.Enum):
    """A part of a step. The JSON of `tracerec time` gives the member's name, in lower case."""

    DATA = "data wait"
    FORWARD = "forward"
    BACKWARD = "backward"
    PEERS = "waiting for peers"
    UPDATE = "update"
    OTHER = "the rest"


_PHASES: dict[type | None, Phase] = {
    **dict.fromkeys((events.Batch, events.LoaderPass), Phase.DATA),
    events.Forward: Phase.FORWARD,
    events.Backward: Phase.BACKWARD,
    **dict.fromkeys(
        (events.Step, events.ZeroGrad, events.Clip, events.ScalerCall, events.SchedulerStep),
        Phase.UPDATE,
    ),
}


class Place(NamedTuple):
    """Inside the call at `stack` or, for `Phase.OTHER`, in the job's own code after it."""

    phase: Phase
    stack: Stack


class Arrival(NamedTuple):
    """A rank reached a collective at `time`, in `place`, and was next heard of at `until`.

    `group` and `position` name the collective alike on all ranks.
    """

    group: int
    position: int
    time: int
    until: int
    place: int


class StepTime(NamedTuple):
    """One step, in microseconds. `spent` is indexed like `Timing.places`."""

    duration: int
    step: int
    ended: int
    calls: int
    spent: "array[int]"
    flat_arrivals: "array[int]"

    @property
    def arrivals(self) -> Iterator[Arrival]:
        return map(Arrival, *[iter(self.flat_arrivals)] * len(Arrival._fields))


class StepTimes(Accumulator):
    """The steps that are kept. `steps` counts all that were timed, and `total` is their sum."""

    def __init__(self) -> None:
        self.max_samples = DEFAULT_SAMPLES
        self.samples: list[StepTime] = []
        self.slowest: list[StepTime] = []  # a heap
        self.steps = self.total = 0
        self._hash_limit = _HASH_RANGE

    def add(
        self,
        duration: int,
        step: int,
        ended: int,
        calls: int,
        marks: list[int],
        arrivals: list[int],
    ) -> None:
        self.steps += 1
        self.total += duration
        is_sampled = step * _GOLDEN_RATIO % _HASH_RANGE < self._hash_limit
        is_slow = len(self.slowest) < _SLOWEST_KEPT or duration > self.slowest[0][0]
        if is_sampled or is_slow:
            spent = _spent(marks, ended)
            if min(spent) >= 0:  # as in all but damaged traces
                kept = StepTime(
                    duration, step, ended, calls, array("q", spent), array("q", arrivals)
                )
                self._keep(kept, is_sampled, is_slow)

    def _keep(self, step: StepTime, is_sampled: bool, is_slow: bool) -> None:
        if is_slow:
            is_full = len(self.slowest) == _SLOWEST_KEPT
            (heapq.heapreplace if is_full else heapq.heappush)(self.slowest, step)
        if is_sampled:
            self.samples.append(step)
        if len(self.samples) > self.max_samples:
            limit = self._hash_limit = self._hash_limit // 2
            self.samples = [s for s in self.samples if s.step * _GOLDEN_RATIO % _HASH_RANGE < limit]


def _spent(marks: list[int], end: int) -> list[int]:
    places, times = marks[::2], [*marks[1::2], end]
    spent = [0] * (max(places) + 1)
    for place, start, stop in zip(places, times, times[1:], strict=False):
        spent[place] += stop - start
    return spent


class Timing:
    """The times of one process.

    The first step is left out, since it holds the job's start. So is any with a gap, or with an op
    window, which slows it.
    """

    def __init__(self) -> None:
        self.places = [Place(Phase.OTHER, ())]
        self.kept = StepTimes()
        self._place_numbers: dict[tuple[type | None, int], int] = {}
        self._thread = self._place = self._began = 0
        self._open: list[int] = []  # the place of each open call of that thread
        self._is_waiting = self._is_asynchronous = False  # at the last arrival
        self._begin_step()
        self.skip_step()

    def skip_step(self) -> None:
        self._is_skipped = True

    def on_gap(self) -> None:
        self._open.clear()
        self.skip_step()

    def on_call(self, call: Call[Any], thread: int, time: int) -> None:
        if thread != self._thread:
            return
        place, open_places = self._place, self._open
        if (kind := type(call.event)) is not events.Collective:
            self._calls += 1
            self._stop_waiting(time)
            # What runs inside a backward or a fetch is part of it.
            if not open_places or self.places[open_places[-1]].phase is Phase.UPDATE:
                place = self._place_numbers.get((kind, call.event.stack)) or self._new(call, kind)
                self._move(place, time)
        open_places.append(place)

    def on_call_end(self, call: Call[Any], thread: int, time: int) -> None:
        if thread != self._thread or not (open_places := self._open):
            return
        open_places.pop()
        if type(call.event) is not events.Collective:
            self._stop_waiting(time)
            after = (
                open_places[-1]
                if open_places
                else self._place_numbers.get((None, call.event.stack))
            )
            self._move(self._new(call, None) if after is None else after, time)

    def on_collective(
        self, event: events.Collective, group: GroupKey, position: int, time: int
    ) -> None:
        """Note an arrival. Of several that overlap, as DDP's buckets do, only the last waits."""
        if self._is_waiting and self._is_asynchronous and event.asynchronous:
            self._is_waiting = False
            del self._arrivals[-len(Arrival._fields) :]
        self._stop_waiting(time)
        if len(self._arrivals) < _MAX_ARRIVALS * len(Arrival._fields):
            name = zlib.crc32(f"{group.generation} {group.name} {group.ranks[:1]}".encode())
            self._arrivals += (name, position, time, time, self._place)
            self._is_waiting, self._is_asynchronous = True, event.asynchronous

    def on_step_end(self, step: int, thread: int, time: int) -> None:
        self._stop_waiting(time)
        if thread != self._thread:
            self._thread = thread
            self.on_gap()
        if not self._is_skipped and 0 <= self._began <= time < _HASH_RANGE**2 // 2:
            self.kept.add(time - self._began, step, time, self._calls, self._marks, self._arrivals)
        self._began = time
        self._begin_step()

    def _begin_step(self) -> None:
        self._marks = [self._place, self._began]  # each place in turn, and when it was reached
        self._arrivals: list[int] = []
        self._calls = 0
        self._is_skipped = False

    def _move(self, place: int, time: int) -> None:
        if len(self._marks) > _MAX_MARKS:
            starts = accumulate(spent := _spent(self._marks, time), initial=self._began)
            self._marks = list(chain.from_iterable(zip(range(len(spent)), starts, strict=False)))
        self._marks += (place, time)
        self._place = place

    def _stop_waiting(self, time: int) -> None:
        if self._is_waiting:
            self._is_waiting, self._arrivals[-2] = False, time

    def _new(self, call: Call[Any], kind: type | None) -> int:
        """Number the place inside a call of this kind or, for None, after the call."""
        if (number := len(self.places)) >= _MAX_PLACES:
            return 0
        self._place_numbers[kind, call.event.stack] = number
        self.places.append(Place(_PHASES.get(kind, Phase.OTHER), call.stack))
        return number
