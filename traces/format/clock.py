"""Adds timestamps to the events of a stream."""

import time

from ..records.events import Clock, Gradients, LearningRates, Scalar, StepEnd
from ..records.kinds import Record
from .codec import TICK_MICROSECONDS, Encoder

_TICK_NANOSECONDS = TICK_MICROSECONDS * 1000

# Events store time deltas, so after a lost frame the times are wrong until the next `Clock` record.
# One is written every second.
TICKS_BETWEEN_CLOCKS = 1_000_000 // TICK_MICROSECONDS

# These events accompany the start or end of a call, so they reuse its time and save a clock read.
UNTIMED = frozenset({Gradients, LearningRates, Scalar, StepEnd})

# The first byte of a msgpack array of 16 or more items, and that of an integer from 128 to 255.
_LONG_ARRAY, _BYTE = 0xDC, 0xCC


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
        self.tick = 0  # that of the last timed event
        self._next_clock_tick = 0

    def restart(self) -> None:
        """Write a `Clock` before the next event, as is needed after dropped events."""
        self._next_clock_tick = 0

    def stamp(self, event: Record) -> bytes:
        """Encode an event with the current time, preceded by a `Clock` if one is due."""
        return self.stamp_row(self.encode(event), type(event) not in UNTIMED)

    def stamp_row(self, row: bytes, is_timed: bool) -> bytes:
        """Like `stamp`, for an event that has been encoded with no time."""
        if not is_timed and self._next_clock_tick:
            return row
        previous, self.tick = self.tick, (self._epoch + self._monotonic()) // _TICK_NANOSECONDS
        if self.tick >= self._next_clock_tick:
            self._next_clock_tick = self.tick + TICKS_BETWEEN_CLOCKS
            return self.encode(Clock(self.tick * TICK_MICROSECONDS)) + row
        at = 3 if row[0] == _LONG_ARRAY else 1
        at += 2 if row[at] == _BYTE else 1
        return row[:at] + self.pack(self.tick - previous) + row[at + 1 :]
