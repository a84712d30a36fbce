"""Counts training steps, and tells the probes when one has ended."""

import time
from collections.abc import Callable

from ...traces.records.events import (
    STEPS_BETWEEN_SMALL_SAMPLES,
    CallEvent,
    ScalerCall,
    Step,
    StepEnd,
)
from ..core.guard import Recorder
from .model_registry import KnownOptimizer
from .routines import Routines

# Steps are those of one optimizer, the primary. Another takes over when it has stepped this often
# in a row, which is more than a GAN's critic does between two steps of its generator.
_HANDOVER_STEPS = 128

# Listeners are notified of each of the first steps. Of later steps that take their routine, they
# are notified only when a sample is due, or after this many seconds.
FIRST_STEPS = 48
_MAX_SECONDS_BETWEEN_NOTIFICATIONS = 0.1


def _is_step(call: CallEvent) -> bool:
    return type(call) is Step or (type(call) is ScalerCall and call.method == "step")


class StepCounter:
    """Writes `StepEnd` events. `is_ending` holds from the update until its call is closed."""

    def __init__(self, recorder: Recorder, routines: Routines) -> None:
        self._recorder = recorder
        self._routines = routines
        self._clock = time.monotonic
        self._last_notified = 0.0
        self.step = 0
        self.updates = 0  # by any optimizer
        self.listeners: list[tuple[str, Callable[[], None]]] = []
        self._primary: KnownOptimizer | None = None
        # The newest definition id at the primary optimizer's last step.
        self._newest_id = 0
        self._steps_since_primary: dict[int, int] = {}
        self.is_ending = False

    def record_update(self, optimizer: KnownOptimizer) -> None:
        """Count a step of an optimizer that wraps no other, or one that a GradScaler skipped."""
        self.updates += 1
        if optimizer is self._primary or self._becomes_primary(optimizer):
            self._primary = optimizer
            self._newest_id = self._recorder.writer.newest_id
            self._steps_since_primary.clear()
            self.is_ending = True

    def after_call(self, call: CallEvent, is_routine: bool = False) -> None:
        """End the step if this is its outermost call, outside any wrapper's or scaler's `step`."""
        recorder = self._recorder
        if not self.is_ending or not _is_step(call) or any(map(_is_step, recorder.thread.calls)):
            return
        self.is_ending = False
        step = self.step = self.step + 1
        recorder.writer.emit(StepEnd(step))
        now = self._clock()
        is_due = (
            step <= FIRST_STEPS or not step % STEPS_BETWEEN_SMALL_SAMPLES or self._routines.paused
        )
        if (
            is_due
            or not is_routine
            or now - self._last_notified >= _MAX_SECONDS_BETWEEN_NOTIFICATIONS
        ):
            self._last_notified = now
            self._routines.record_step(step)
            recorder.notify(self.listeners)

    def _becomes_primary(self, optimizer: KnownOptimizer) -> bool:
        primary = self._primary
        if primary is None or primary.reference() is None:
            return True
        if optimizer.id > self._newest_id:  # built since the primary last stepped
            return True
        self._steps_since_primary[optimizer.id] = self._steps_since_primary.get(optimizer.id, 0) + 1
        return self._steps_since_primary[optimizer.id] >= _HANDOVER_STEPS
