"""Stamps a stream's events with their time."""

import time

from ..records.events import Clock, Gradients, LearningRates, Scalar, StepEnd
from ..records.kinds import NUMBERS, Record
from .codec import TICK_MICROSECONDS, Encoder

_TICK_NANOSECONDS = TICK_MICROSECONDS * 1000

# After a lost frame, times are off until the next clock. This is one second.
_TICKS_BETWEEN_CLOCKS = 1_000_000 // TICK_MICROSECONDS


# These stand beside a call or its end, whose time is enough.
_UNTIMED = frozenset(NUMBERS[kind] for kind in (Gradients, LearningRates, Scalar, StepEnd))


def now() -> int:
    """Microseconds since the Unix epoch."""
    return time.time_ns() // 1000


class TimedEncoder(Encoder):
    """Encodes each event with the time since the one before, and adds a `Clock` now and then."""

    def __init__(self) -> None:
        super().__init__()
        # Bound now, because a job may freeze or mock the time module.
        self._monotonic = time.monotonic_ns
        self._epoch = time.time_ns() - self._monotonic()
        self._previous = 0
        self._next_clock = 0

    def restart(self) -> None:
        """Put a clock before the next event."""
        self._next_clock = 0

    def stamp(self, event: Record) -> bytes:
        kind = NUMBERS[type(event)]
        if kind in _UNTIMED and self._next_clock:
            return self._pack((kind, 0, *event))
        tick = (self._epoch + self._monotonic()) // _TICK_NANOSECONDS
        elapsed, self._previous = tick - self._previous, tick
        if tick < self._next_clock:
            return self._pack((kind, elapsed, *event))  # `encode`, less a call
        self._next_clock = tick + _TICKS_BETWEEN_CLOCKS
        return self.encode(Clock(tick * TICK_MICROSECONDS)) + self.encode(event)
