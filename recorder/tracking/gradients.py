"""Records changes to gradients by scanning `.grad`, whichever code made them.

Recording calls alone would mislead: wrappers swallow `zero_grad`, and users write `p.grad = None`.
So the core reads every gradient on both sides of each call that may use or change them.
"""

from typing import Any

import torch

from ...traces.records import events
from ..core import limits, notices
from ..core.guard import WRITER_PROBE, Recorder
from ..core.interface import GradientState
from ..schedule import Backoff, Schedule
from . import safe_inspect
from .model_registry import ModelRegistry
from .parameters import Parameters
from .tensor_reader import TensorReader

_Gradients = list[tuple[int, torch.Tensor]]

# The number of gradients whose values are read in one sample.
_SAMPLED_GRADIENTS = 8

# A gradient is carried if it outlives the step that used it. After one is found, this many steps
# sample the gradients that they leave behind, so that a reader can compare the values.
_COMPARISON_STEPS = 2


class GradientTracker:
    """Describes what the core's scans find, and samples gradients that survive an optimizer step.

    It also records attachments: tensors that a library keeps as attributes of a parameter, such as
    Opacus's per-sample gradients.
    """

    def __init__(
        self,
        recorder: Recorder,
        schedule: Schedule,
        models: ModelRegistry,
        tensor_reader: TensorReader,
    ) -> None:
        self._core = recorder.core
        self._writer = recorder.writer
        self._schedule = schedule
        self._models = models
        self._tensor_reader = tensor_reader
        self._backoff = Backoff()
        self._core.describe_change = recorder.callback(WRITER_PROBE, self._describe_change)
        recorder.subscribe(WRITER_PROBE, notices.Forked, lambda notice: self._reset())
        self._reset()

    def _reset(self) -> None:
        self._sampled: set[int] = set()
        self._comparison_steps_left = _COMPARISON_STEPS
        self._attachments: dict[int, tuple[str, ...]] = {}

    def scan_attachments(self, optimizer: Any) -> None:
        """Record the names of the first trainable parameter's attachments, if they changed."""
        tensors = self._models.parameters_of(optimizer).tensors()
        fields = safe_inspect.attributes(next((t for t in tensors if t.requires_grad), None))
        names = tuple(name for name, value in fields.items() if safe_inspect.tensors_in(value, 1))
        known = self._models.optimizer(optimizer)
        if names != self._attachments.get(known.id, ()):
            self._attachments[known.id] = names
            self._writer.emit(events.Attachments(known.id, names))
            self._schedule.hold(WRITER_PROBE)  # the core cannot see them

    def rescan_attachments(self) -> None:
        """Check the attachments of each optimizer that has some."""
        for optimizer, known in self._models.optimizers.items() if self._attachments else ():
            if self._attachments.get(known.id):
                self.scan_attachments(optimizer)

    def sample_used(self, parameters: Parameters) -> None:
        """Sample the gradients that a step has just used, if a comparison is wanted."""
        if self._comparison_steps_left:
            self._comparison_steps_left -= 1
            used = self._used(parameters)
            watched = [pair for pair in used if pair[0] in self._sampled]
            self._tensor_reader.values(events.USED_GRADIENTS, watched or _evenly_spaced(used))

    def sample_carried(self, parameters: Parameters, stack: int) -> None:
        """Sample gradients that seem to have outlived their step.

        Only their values can tell, since zeroing a gradient through `.data` does not change its
        version.
        """
        carried = self._used(parameters)
        if carried and self._backoff.is_due((stack, carried[0][0], len(carried))):
            sampled = _evenly_spaced(carried)
            self._sampled = {parameter for parameter, _ in sampled}
            self._comparison_steps_left = _COMPARISON_STEPS
            self._schedule.inspect(_COMPARISON_STEPS)
            self._tensor_reader.values(events.CARRIED_GRADIENTS, sampled)

    def _used(self, parameters: Parameters) -> _Gradients:
        if not self._core.used_gradients:
            return []
        state = self._core.gradient_state
        used = {p: t.grad for p, t in parameters.pairs() if state(p) == GradientState.USED}
        return [(parameter, grad) for parameter, grad in used.items() if grad is not None]

    def _describe_change(self, change: bytes) -> bytes:
        *changed, by_call = memoryview(change).cast("i")
        written = self._writer.parameter_set(p for p in changed if p >= 0)
        removed = self._writer.parameter_set(~p for p in changed if p < 0)
        row = self._writer.encode(events.Gradients(written, removed, bool(by_call)))
        limits.put_bounded(self._core.changes, change, row, limits.MAX_GRADIENT_CHANGES)
        return row


def _evenly_spaced(gradients: _Gradients) -> _Gradients:
    """Pick a few gradients, starting from the output layer's, which are seldom zero."""
    return gradients[:: -max(1, len(gradients) // _SAMPLED_GRADIENTS)][:_SAMPLED_GRADIENTS]
