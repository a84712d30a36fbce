"""Counts finished updates."""

from collections.abc import Callable

from ...traces.events import CallEvent, ScalerCall, Step, StepEnd
from ..recorder import Recorder
from .census import KnownOptimizer

# The count follows one optimizer. Another takes over when it has stepped this often in a row, which
# is more than any critic does between two steps of its generator.
_HANDOVER_STEPS = 128


def _is_step(call: CallEvent) -> bool:
    return type(call) is Step or (type(call) is ScalerCall and call.method == "step")


class StepCounter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.step = 0
        self.updates = 0  # by any optimizer
        self.listeners: list[tuple[str, Callable[[], None]]] = []
        self._leader: KnownOptimizer | None = None
        self._newest_id = 0  # at the leader's last step
        self._waiting: dict[int, int] = {}
        self._finished = False

    def note_update(self, optimizer: KnownOptimizer) -> None:
        """An optimizer that wraps no other has stepped, or a scaler has skipped its step."""
        self.updates += 1
        if self._leads(optimizer):
            self._leader = optimizer
            self._newest_id = self._recorder.ledger.newest_id
            self._waiting.clear()
            self._finished = True

    def after_call(self, call: CallEvent) -> None:
        """The step ends with the outermost of the calls that it passes through."""
        if (
            self._finished
            and _is_step(call)
            and not any(map(_is_step, self._recorder.thread.calls))
        ):
            self._finished = False
            self.step += 1
            self._recorder.ledger.emit(StepEnd(self.step))
            self._recorder.notify(self.listeners)

    def _leads(self, optimizer: KnownOptimizer) -> bool:
        leader = self._leader
        if leader is None or leader is optimizer or leader.reference() is None:
            return True
        if optimizer.id > self._newest_id:  # built since the leader last stepped
            return True
        self._waiting[optimizer.id] = self._waiting.get(optimizer.id, 0) + 1
        return self._waiting[optimizer.id] >= _HANDOVER_STEPS
