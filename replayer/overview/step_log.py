"""The steps of one process: the times of a few, and for every one, which calls it made."""

import heapq
import zlib
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from ..foldable import Accumulator
from .spans import Span

# One byte stands for a step's sequence of calls, and 0 for one that is not known.
_MAX_SHAPES = 255
_MAX_SPANS_IN_EXAMPLES = 12_000

# A shape's first steps are slowed by the recorder, so a later one replaces them as its example.
_TYPICAL_OCCURRENCE = 64

# A gap, or a forged step number, may skip more steps than this. No shapes are kept after it.
_MAX_STEPS_SKIPPED = 1 << 24

_SLOWEST_KEPT = 4
_TYPICAL_CALLS = 8

FIELDS = len(Span._fields)


class LoggedStep(NamedTuple):
    """One step, up to where the next iteration begins. `spans` has their fields, one after another.

    `work_start` leaves out the job's setup, and `omitted` counts the calls that are not in `spans`.
    `updated` is the order of the event that ended the update, or 0 if none did.
    """

    number: int
    start: int
    work_start: int
    end: int
    updated: int
    omitted: int
    spans: list[int]

    def calls(self) -> list[Span]:
        found = map(Span, *[iter(self.spans)] * FIELDS)
        return sorted(found, key=lambda span: (span.start, span.order, span.depth))


@dataclass(slots=True)
class StepRange:
    """Steps `first` to `last`, with the microseconds of the longest and of each `Phase` in all."""

    first: int
    last: int
    start: int
    end: int
    longest: int
    spent: list[int]


class Limits(NamedTuple):
    """The most that is kept of one process."""

    spans: int
    step_ranges: int
    shape_bytes: int


@dataclass(eq=False)
class Shapes:
    """The distinct sequences of calls of all ranks, each with one step and its lane as example."""

    numbers: dict[tuple[int, ...], int] = field(default_factory=dict)
    examples: dict[int, tuple["StepLog", LoggedStep]] = field(default_factory=dict)
    seen: Counter[int] = field(default_factory=Counter)
    spans: int = 0

    def number(self, log: "StepLog", step: LoggedStep) -> int:
        if (number := self.numbers.get(key := tuple(step.spans[::FIELDS]))) is None:
            if len(self.numbers) >= _MAX_SHAPES or self.spans + len(key) > _MAX_SPANS_IN_EXAMPLES:
                return 0
            number = self.numbers[key] = len(self.numbers) + 1
            self.spans += len(key)
        self.seen[number] = seen = self.seen[number] + 1
        if seen == 1 or seen == _TYPICAL_OCCURRENCE:
            self.examples[number] = (log, step)
        return number


class StepLog(Accumulator):
    """Keeps the times of the first, last and slowest steps, and of those in `wanted`."""

    def __init__(self, shapes: Shapes, limits: Limits, wanted: Collection[int]) -> None:
        self.ranges: list[StepRange] = []
        self._shapes, self._limits, self._wanted = shapes, limits, wanted
        self._width = 1
        self._kept: dict[int, LoggedStep] = {}
        self._room = limits.spans // 2
        self._last: deque[LoggedStep] = deque(maxlen=1 + self._room // _TYPICAL_CALLS)
        self._slowest: list[tuple[int, LoggedStep]] = []  # a heap
        self._shape_numbers = bytearray()
        self._packed, self._packer = bytearray(), zlib.compressobj()
        self._next_step = 0

    def add(self, fields: tuple[int, ...], last: int, spans: list[int], spent: list[int]) -> None:
        """Take a step's first fields, and the last step that ended with it, after a gap."""
        step = tuple.__new__(LoggedStep, (*fields, spans))
        number, _, start, end = fields[:4]
        if self._room > 0 or number in self._wanted:
            self._room -= 1 + len(spans) // FIELDS
            self._kept[number] = step
        self._last.append(step)
        if len(self._slowest) < _SLOWEST_KEPT:
            heapq.heappush(self._slowest, (end - start, step))
        elif end - start > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (end - start, step))
        self._add_shape(step, last)
        latest = self.ranges[-1] if self.ranges else None
        # Step numbers go backwards only in a forged trace. Merging keeps that in bounds too.
        if latest is not None and number // self._width <= latest.first // self._width:
            _extend(latest, last, end, end - start, spent)
        else:
            self._add_range(StepRange(number, last, start, end, end - start, spent))

    def close(self) -> tuple[dict[int, LoggedStep], bytes]:
        """Return the steps whose times are kept, and the shape of every step, as a zlib stream."""
        room = self._limits.spans // 2
        slowest = (step for _, step in sorted(self._slowest, reverse=True))
        for step in (*list(self._last)[-1:], *slowest, *reversed(self._last)):
            if room > 0 and step.number not in self._kept:
                room -= 1 + len(step.spans) // FIELDS
                self._kept[step.number] = step
        self._pack()
        packed = bytes(self._packed + self._packer.flush())
        kept, self._kept = self._kept, {}
        del self._packer, self._last, self._slowest
        return dict(sorted(kept.items())), packed

    def _add_shape(self, step: LoggedStep, last: int) -> None:
        if step.number != self._next_step or not 0 <= last - step.number < _MAX_STEPS_SKIPPED:
            return
        self._next_step = last + 1
        self._shape_numbers.append(self._shapes.number(self, step))
        if last > step.number:
            self._shape_numbers += bytes(last - step.number)
        if len(self._shape_numbers) >= 4 * self._limits.shape_bytes:
            self._pack()

    def _pack(self) -> None:
        self._packed += self._packer.compress(self._shape_numbers)
        self._packed += self._packer.flush(zlib.Z_PARTIAL_FLUSH)
        self._shape_numbers.clear()
        if len(self._packed) >= self._limits.shape_bytes or self._next_step > _MAX_STEPS_SKIPPED:
            self._next_step = -1

    def _add_range(self, new: StepRange) -> None:
        """When there are too many, each is made twice as wide."""
        self.ranges.append(new)
        while len(self.ranges) > max(2, self._limits.step_ranges):
            self._width *= 2
            wide = self.ranges[:1]
            for each in self.ranges[1:]:
                if each.first // self._width > wide[-1].first // self._width:
                    wide.append(each)
                else:
                    _extend(wide[-1], each.last, each.end, each.longest, each.spent)
            self.ranges = wide


def _extend(steps: StepRange, last: int, end: int, longest: int, spent: list[int]) -> None:
    steps.last, steps.end, steps.spent = last, end, list(map(add, steps.spent, spent))
    if longest > steps.longest:
        steps.longest = longest
