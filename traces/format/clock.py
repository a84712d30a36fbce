"""Adds timestamps to the events of a stream."""

import time

from ..records.events import Clock, Gradients, LearningRates, Scalar, StepEnd
from ..records.kinds import NUMBERS, Record
from .codec import TICK_MICROSECONDS, Encoder

_TICK_NANOSECONDS = TICK_MICROSECONDS * 1000

# Events store time deltas, so after a lost frame the times are wrong until the next `Clock` record.
# One is written every second.
_TICKS_BETWEEN_CLOCKS = 1_000_000 // TICK_MICROSECONDS


# These events accompany the start or end of a call, so they reuse its time and save a clock read.
_UNTIMED = frozenset(NUMBERS[kind] for kind in (Gradients, LearningRates, Scalar, StepEnd))


def now() -> int:
    """Return the time in microseconds since the Unix epoch."""
    return time.time_ns() // 1000


class TimedEncoder(Encoder):
    """Encodes each event with the time since the previous one, and inserts `Clock` records."""

    def __init__(self) -> None:
        super().__init__()
        # Bound now, because a job may freeze or mock the time module.
        self._monotonic = time.monotonic_ns
        self._epoch = time.time_ns() - self._monotonic()
        self._previous_tick = 0
        self._next_clock_tick = 0

    def restart(self) -> None:
        """Write a `Clock` before the next event, as is needed after dropped events."""
        self._next_clock_tick = 0

    def stamp(self, event: Record) -> bytes:
        """Encode an event with the current time, preceded by a `Clock` if one is due."""
        kind = NUMBERS[type(event)]
        if kind in _UNTIMED and self._next_clock_tick:
            return self._pack((kind, 0, *event))
        tick = (self._epoch + self._monotonic()) // _TICK_NANOSECONDS
        elapsed, self._previous_tick = tick - self._previous_tick, tick
        if tick < self._next_clock_tick:
            return self._pack((kind, elapsed, *event))  # `encode`, inlined for speed
        self._next_clock_tick = tick + _TICKS_BETWEEN_CLOCKS
        return self.encode(Clock(tick * TICK_MICROSECONDS)) + self.encode(event)
