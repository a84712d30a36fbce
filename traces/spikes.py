"""Tells when a loss or a gradient norm lies far above its own recent values.

The recorder uses this to decide when to look closer, and the rule to decide what to report. They
share it so that whatever the rule reports has been looked at.
"""

import math
import statistics
from array import array
from collections import deque
from typing import NamedTuple

# A series has no spread to speak of before it has this many values.
MIN_VALUES = 16
_WINDOW = 128

# For this many values after a spike, the raised ones stay out of the window, where they would hide
# the next. A series that is still raised then has found a new level.
_AFTERMATH = 64

# The band's averages forget at this rate, and it is this many mean deviations wide.
_RATE = 1 / 16
_WIDTH = 8.0

# A spike rises this many times further above the median than any value of the window did. That is
# 12 standard deviations for normal noise, and more for a heavy tail.
_MARGIN = 5.0

# It must also rise by this fraction of the median, and of how far the series has come since it
# began. A smooth series has next to no spread, and a converged one has rare hard batches.
_MIN_RISE = 0.25


class Band:
    """A running mean, and a limit above it. Only a value over the limit can be a spike.

    The C core does what `admits` does, on `numbers`: the mean, the mean deviation, the limit, and
    the two constants. It leaves the first values, and any over the limit, to `add`.
    """

    def __init__(self) -> None:
        self.numbers = array("d", [0, 0, -math.inf, _RATE, _WIDTH])
        self._first_values = 0

    def admits(self, value: float) -> bool:
        """Take in a finite value if it is within the limit, and return whether it was."""
        if is_within := value <= self.numbers[2]:
            self._move(value, _RATE)
        return is_within

    def add(self, value: float) -> bool:
        """Take in any finite value, and return whether it is over the limit."""
        numbers = self.numbers
        if self._first_values < MIN_VALUES:
            numbers[0] = numbers[0] if self._first_values else value
            self._first_values += 1
            self._move(value, 1 / self._first_values)
            if self._first_values < MIN_VALUES:
                numbers[2] = -math.inf
            return False
        if self.admits(value):
            return False
        # Capped, so that one spike does not hide the next. A series with no spread cannot be.
        self._move(numbers[2] if numbers[1] else value, _RATE)
        return True

    def _move(self, value: float, rate: float) -> None:
        numbers = self.numbers
        mean, deviation = numbers[0], numbers[1]
        numbers[1] = deviation = deviation + (abs(value - mean) - deviation) * rate
        numbers[0] = mean = mean + (value - mean) * rate
        numbers[2] = mean + _WIDTH * deviation


class Jump(NamedTuple):
    """A value over the band, with the median and the highest of the values before it.

    Nearly all of those were no higher than `usual`.
    """

    value: float
    median: float
    usual: float
    highest: float
    is_spike: bool

    @property
    def rise(self) -> float:
        return self.value - self.median


class Series:
    """The recent values of one loss or norm. `start` is the median of its first ones."""

    def __init__(self) -> None:
        self.start = math.nan
        self.count = 0
        self._band = Band()
        self._usual_limit, self._raised_until = 0.0, 0
        self._settled_from = MIN_VALUES
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def add(self, value: float) -> Jump | None:
        """Take in a finite value, and return it as a jump if it is over the band."""
        if self.count >= self._settled_from and self._band.admits(value):  # as nearly always
            self._recent.append(value)
            self.count += 1
            return None
        jump = None
        if self._band.add(value):
            ordered = sorted(self._recent)
            median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
            highest = ordered[-1]
            usual = ordered[-1 - len(ordered) // 32]
            scale = max(abs(median), abs(self.start - median))
            needed = max(_MARGIN * (highest - median), _MIN_RISE * scale)
            jump = Jump(value, median, usual, highest, value - median > needed > 0)
        if jump is not None and jump.is_spike and self.count >= self._raised_until:
            self._usual_limit, self._raised_until = jump.highest, self.count + _AFTERMATH
            self._settled_from = self._raised_until
        if value <= self._usual_limit or self.count >= self._raised_until:
            self._recent.append(value)
        self.count += 1
        if self.count == MIN_VALUES:
            self.start = statistics.median(self._recent)
        return jump
