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
_SECONDS_UNHEARD = 0.1


def _is_step(call: CallEvent) -> bool:
    return type(call) is Step or (type(call) is ScalerCall and call.method == "step")


class StepCounter:
    def __init__(self, recorder: Recorder, routines: Routines) -> None:
        self._recorder = recorder
        self._routines = routines
        self._clock = time.monotonic
        self._heard = 0.0
        self.step = 0
        self.updates = 0  # by any optimizer
        self.listeners: list[tuple[str, Callable[[], None]]] = []
        self._leader: KnownOptimizer | None = None
        self._newest_id = 0  # at the leader's last step
        self._waiting: dict[int, int] = {}
        self.is_ending = False

    def note_update(self, optimizer: KnownOptimizer) -> None:
        """An optimizer that wraps no other has stepped, or a scaler has skipped its step."""
        self.updates += 1
        if optimizer is self._leader or self._leads(optimizer):
            self._leader = optimizer
            self._newest_id = self._recorder.ledger.newest_id
            self._waiting.clear()
            self.is_ending = True

    def after_call(self, call: CallEvent, is_routine: bool = False) -> None:
        """The step ends with the outermost of the calls that it passes through."""
        recorder = self._recorder
        if not self.is_ending or not _is_step(call) or any(map(_is_step, recorder.thread.calls)):
            return
        self.is_ending = False
        step = self.step = self.step + 1
        recorder.ledger.emit(StepEnd(step))
        now = self._clock()
        is_due = (
            step <= FIRST_STEPS or not step % STEPS_BETWEEN_SMALL_SAMPLES or self._routines.paused
        )
        if is_due or not is_routine or now - self._heard >= _SECONDS_UNHEARD:
            self._heard = now
            self._routines.note_step(step)
            recorder.notify(self.listeners)

    def _leads(self, optimizer: KnownOptimizer) -> bool:
        leader = self._leader
        if leader is None or leader.reference() is None:
            return True
        if optimizer.id > self._newest_id:  # built since the leader last stepped
            return True
        self._waiting[optimizer.id] = self._waiting.get(optimizer.id, 0) + 1
        return self._waiting[optimizer.id] >= _HANDOVER_STEPS
