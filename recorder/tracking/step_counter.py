"""Counts finished updates."""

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

# The count follows one optimizer. Another takes over when it has stepped this often in a row, which
# is more than any critic does between two steps of its generator.
_HANDOVER_STEPS = 128

# The listeners hear of every step at first. Later, they hear of routine steps only on the schedule
# of samples, and after this long.
FIRST_STEPS = 48
_MAX_SECONDS_BETWEEN_NOTIFICATIONS = 0.1


def _is_step(call: CallEvent) -> bool:
    return type(call) is Step or (type(call) is ScalerCall and call.method == "step")


class StepCounter:
    def __init__(self, recorder: Recorder, routines: Routines) -> None:
        self._recorder = recorder
        self._routines = routines
        self._clock = time.monotonic
        self._last_notified = 0.0
        self.step = 0
        self.updates = 0  # by any optimizer
        self.listeners: list[tuple[str, Callable[[], None]]] = []
        self._primary: KnownOptimizer | None = None
        self._newest_id = 0  # at the leader's last step
        self._steps_since_primary: dict[int, int] = {}
        self.is_ending = False

    def record_update(self, optimizer: KnownOptimizer) -> None:
        """An optimizer that wraps no other has stepped, or a scaler has skipped its step."""
        self.updates += 1
        if optimizer is self._primary or self._becomes_primary(optimizer):
            self._primary = optimizer
            self._newest_id = self._recorder.writer.newest_id
            self._steps_since_primary.clear()
            self.is_ending = True

    def after_call(self, call: CallEvent, is_routine: bool = False) -> None:
        """The step ends with the outermost of the calls that it passes through."""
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
        if optimizer.id > self._newest_id:  # built since the leader last stepped
            return True
        self._steps_since_primary[optimizer.id] = self._steps_since_primary.get(optimizer.id, 0) + 1
        return self._steps_since_primary[optimizer.id] >= _HANDOVER_STEPS
