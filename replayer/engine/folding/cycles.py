"""Finds the runs of steps whose events differ only in their times and a few numbers."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from ....traces.format.block import Block, Timed
from ....traces.records.events import Forward, LearningRates, Scalar, StepEnd
from ....traces.records.ops import WindowOpen

# The records that hold those numbers.
VARYING = (Scalar, LearningRates, StepEnd)

# Such as a critic's steps and then the generator's, or ten steps of which one logs.
_MAX_STEPS = 16
_MAX_EVENTS = 4096
MAX_CYCLES = 32

# Looking for cycles takes time. When this many steps have shown none, only one such stretch in
# `_SEARCH_INTERVAL` is searched.
_PATIENCE, _SEARCH_INTERVAL = 256, 8


class Cycle:
    """The events of some `steps`, with `first_step` events in the first."""

    def __init__(self, records: Sequence[Any]) -> None:
        self.length = len(records)
        self._records, self.kinds = records, list(map(type, records))
        self.steps, self.first_step = self.kinds.count(StepEnd), self.kinds.index(StepEnd) + 1
        self._first_forward = self.kinds.index(Forward) if Forward in self.kinds else 0
        self._varying = [n for n, kind in enumerate(self.kinds) if kind in VARYING]
        self._fixed = itemgetter(*(n for n, kind in enumerate(self.kinds) if kind not in VARYING))

    def repeats(self, block: Block, start: int) -> int:
        """Return how many times in a row the cycle occurs from this position."""
        kinds, records, length, stop = block.kinds, block.records, self.length, start
        own_kinds, fixed, own = self.kinds, self._fixed, self._fixed(self._records)
        while kinds[stop : stop + length] == own_kinds:
            if fixed(records[stop : stop + length]) != own:
                break
            stop += length
        times = (stop - start) // length
        for n in self._varying if times else ():
            found = _subjects(records[start + n : stop : length])
            (subject,) = _subjects(self._records[n : n + 1])
            if found.count(subject) < len(found):
                times = min(times, len(list(takewhile(subject.__eq__, found))))
        return times

    def precedes(self, block: Block, start: int) -> bool:
        """Return whether the cycle came just before this position, from its first forward on."""
        if (begin := start - (self.length - self._first_forward)) < 0:
            return False
        kinds, own = self.kinds[self._first_forward :], self._records[self._first_forward :]
        pairs = zip(block.records[begin:start], own, strict=True)
        return block.kinds[begin:start] == kinds and all(
            a == b or type(a) in VARYING for a, b in pairs
        )

    def numbers(self, block: Block, start: int, times: int) -> Iterator[tuple[Any, ...]]:
        """Yield the numbers of each repeat: the times of its events, and then the others."""
        length, stop = self.length, start + times * self.length
        columns: list[Sequence[Any]] = [
            block.times[start + n : stop : length] for n in range(length)
        ]
        for n in self._varying:
            fields = list(zip(*block.records[start + n : stop : length], strict=False))
            if self.kinds[n] is LearningRates:
                columns += (*zip(*fields[1], strict=False), fields[2])
            else:
                columns += fields[::2]
        return zip(*columns, strict=False)

    def events(self, numbers: Sequence[Any]) -> list[Timed]:
        """Return the events that have these numbers."""
        records, rest = list(self._records), iter(numbers[self.length :])
        for n in self._varying:
            if type(record := records[n]) is LearningRates:
                rates = tuple(next(rest) for _ in record.rates)
                records[n] = LearningRates(record.optimizer, rates, next(rest))
            elif type(record) is Scalar:
                records[n] = Scalar(next(rest), record.subject, next(rest))
            else:
                records[n] = StepEnd(next(rest))
        return list(zip(numbers, records, strict=False))


def _subjects(records: Sequence[Any]) -> list[Any]:
    """Return what the numbers of each of some `VARYING` records, all of one type, are about."""
    if type(records[0]) is LearningRates:
        # A rate that is not known is no number, so such a record repeats only as a whole.
        return [(r[0], r[1] if None in r[1] else len(r[1])) for r in records]
    return list(map(itemgetter(1), records)) if type(records[0]) is Scalar else [0] * len(records)


class Repeat(NamedTuple):
    """A cycle that occurs some `times` in a row, from position `start` of a block."""

    cycle: Cycle
    block: Block
    start: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.times * self.cycle.length

    @property
    def is_short(self) -> bool:
        return self.times * self.cycle.steps < _MAX_STEPS


class CycleFinder:
    """Splits a stream's blocks into repeats and the events between them."""

    def __init__(self) -> None:
        self._cycles: dict[tuple[Any, ...], Cycle] = {}  # by the shapes of their steps
        self._recent: deque[list[Any]] = deque(maxlen=2 * _MAX_STEPS)  # steps, as records
        self._shapes: deque[int] = deque(maxlen=2 * _MAX_STEPS)  # their hashes, without numbers
        self._steps_without_repeat = 0

    def split(self, block: Block) -> Iterator[Block | Repeat]:
        done = start = 0
        while (stop := _end_of_step(block, start)) is not None:
            self._steps_without_repeat += 1
            if self._steps_without_repeat // _PATIENCE % _SEARCH_INTERVAL:
                start = stop
            elif (repeat := self._longest_repeat(block, start, stop)) is None:
                self._learn(block.records[start:stop])
                start = stop
            else:
                repeat = self._outer_repeat(repeat) or repeat
                yield block[done : repeat.start]
                yield repeat
                self._learn_from(repeat, start)
                done = start = repeat.stop
                self._steps_without_repeat = 0
        yield block[done:]

    def _longest_repeat(self, block: Block, start: int, stop: int) -> Repeat | None:
        """A cycle may begin after the step does, since samples follow the end of a step."""
        found = (
            Repeat(cycle, block, begin, cycle.repeats(block, begin))
            for cycle in self._cycles.values()
            if (begin := stop - cycle.first_step) >= start
        )
        return max((each for each in found if each.times > 1), key=lambda r: r.stop, default=None)

    def _outer_repeat(self, inner: Repeat) -> Repeat | None:
        """Return a repeat of a longer cycle that begins inside a short repeat, and outlasts it."""
        longer = [each for each in self._cycles.values() if each.steps > inner.cycle.steps]
        for start, stop in _steps(inner, inner.start) if longer and inner.is_short else ():
            for cycle in (each for each in longer if stop - each.first_step == start):
                found = Repeat(cycle, inner.block, start, cycle.repeats(inner.block, start))
                if found.times > 1 and found.stop > inner.stop:
                    return found
        return None

    def _learn_from(self, repeat: Repeat, start: int) -> None:
        """A short repeat may be part of a longer cycle. Its first step begins at `start`."""
        if not repeat.is_short:
            self._recent.clear()
            self._shapes.clear()
        for begin, stop in _steps(repeat, start) if repeat.is_short else ():
            self._learn(repeat.block.records[begin:stop])

    def _learn(self, records: list[Any]) -> None:
        """Take in a step, and note the shortest cycle that has now occurred twice in a row."""
        self._recent.append(records)
        self._shapes.append(hash(tuple(type(r) if type(r) in VARYING else r for r in records)))
        shapes = tuple(self._shapes)
        for steps in range(1, len(shapes) // 2 + 1):
            if shapes[-steps - 1] == shapes[-1] and shapes[-2 * steps : -steps] == shapes[-steps:]:
                # A cycle is the same whichever of its steps comes first.
                key = min(shapes[-steps - n : len(shapes) - n] for n in range(steps))
                if key not in self._cycles:
                    self._add(key, [r for step in list(self._recent)[-steps:] for r in step])
                return

    def _add(self, key: tuple[int, ...], records: list[Any]) -> None:
        kinds = set(map(type, records))
        if len(records) <= _MAX_EVENTS and kinds.difference(VARYING) and WindowOpen not in kinds:
            self._cycles[key] = Cycle(records)
        if len(self._cycles) > MAX_CYCLES:
            del self._cycles[next(iter(self._cycles))]


def _steps(repeat: Repeat, start: int) -> Iterator[tuple[int, int]]:
    while start < repeat.stop and (stop := _end_of_step(repeat.block, start)):
        yield start, stop
        start = stop


def _end_of_step(block: Block, start: int) -> int | None:
    try:
        return block.kinds.index(StepEnd, start) + 1
    except ValueError:
        return None
