"""Tells the probes when a loss or a gradient norm is not finite, or far above the usual."""

import math

from ...traces.spikes import Band
from ..core import limits, notices
from ..core.guard import Recorder
from ..schedule import Allowance

# What the probes then write takes room, and a noisy or a ruined run has such values all the time.
_AT_ONCE, _STEPS_PER_NOTICE = 16, 256

# A value is news all the same if it rises this many times further than any before it.
_RECORD_FACTOR = 2


class _Watch:
    def __init__(self) -> None:
        self.band = Band()
        self.highest_rise = 0.0
        self.last_non_finite = -2  # a step
        self.jumps = Allowance(_AT_ONCE, _STEPS_PER_NOTICE)
        self.non_finite = Allowance(_AT_ONCE, _STEPS_PER_NOTICE)


class UnusualValues:
    """Follows the values of each call, by its stack, and publishes `UnusualValue`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watches: dict[int, _Watch] = {}

    def band(self, stack: int) -> Band | None:
        if stack and stack not in self._watches and len(self._watches) < limits.MAX_SERIES:
            self._watches[stack] = _Watch()
        return self._watches[stack].band if stack in self._watches else None

    def check(self, stack: int, step: int, value: float) -> None:
        """Take a value that the core has not admitted to its band itself."""
        if (watch := self._watches.get(stack)) is None:
            return
        if not math.isfinite(value):
            is_news = step > watch.last_non_finite + 1 and watch.non_finite.take(step)
            watch.last_non_finite = step
        else:
            rise = value - watch.band.numbers[0]
            if is_news := watch.band.add(value):
                is_news = watch.jumps.take(step) or rise > _RECORD_FACTOR * watch.highest_rise
                watch.highest_rise = max(watch.highest_rise, rise)
        if is_news:
            self._recorder.publish(notices.UnusualValue(step))
