"""Records changes to gradients by scanning `.grad`, whichever code made them.

Recording calls alone would mislead: wrappers swallow `zero_grad`, and users write `p.grad = None`.
"""

from collections.abc import Hashable
from typing import Any

import torch

from ...traces.records import events
from ..core.event_writer import EventWriter
from ..schedule import Backoff
from . import safe_inspect
from .gradient_changes import ChangeFinder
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
    """Writes `Gradients` events, and samples gradients that survive an optimizer step.

    It also records attachments: tensors that a library keeps as attributes of a parameter, such as
    Opacus's per-sample gradients.
    """

    def __init__(
        self, writer: EventWriter, models: ModelRegistry, tensor_reader: TensorReader
    ) -> None:
        self._writer = writer
        self._models = models
        self._tensor_reader = tensor_reader
        self._backoff = Backoff()
        self.reset()

    def reset(self) -> None:
        self._changes = ChangeFinder()
        # The parameters whose gradient a step has used, and that were not seen to be cleared since.
        self._used: frozenset[int] = frozenset()
        self._all_used: tuple[list[int], frozenset[int]] = ([], frozenset())
        self._sampled: set[int] = set()
        self._comparison_steps_left = _COMPARISON_STEPS
        self._attachments: dict[int, tuple[str, ...]] = {}

    @property
    def has_attachments(self) -> bool:
        return bool(self._attachments)

    def are_fresh(self, parameters: list[int]) -> bool:
        """Return whether some of the parameters have gradients, and no step has used any."""
        is_used = self._comparison_steps_left or (
            self._used and not self._used.isdisjoint(parameters)
        )
        return not is_used and self._changes.any_exists(parameters)

    def any_present(self, parameters: list[int]) -> bool:
        return self._changes.any_exists(parameters)

    def scan(
        self, parameters: Parameters, place: Hashable, by_call: bool, accumulating: bool = False
    ) -> bool:
        """Record how the gradients have changed since the last scan. Return whether any had.

        `place` identifies the call site. `by_call` attributes the change to the open call, and not
        to the code before it. `accumulating` means that a write keeps what was in the gradient, as
        a backward pass or clipping does.
        """
        change = self._changes.find(parameters, (place, by_call))
        if not change.written and not change.removed:
            return False
        if not self._changes.count:
            self._used = frozenset()
        elif self._used:
            self._used = self._used.difference(
                change.removed, () if accumulating else change.written
            )
        if change.event is None:
            as_set = self._writer.parameter_set
            change.event = events.Gradients(as_set(change.written), as_set(change.removed), by_call)
        self._writer.emit(change.event)
        return True

    def scan_attachments(self, optimizer: Any, parameters: Parameters) -> None:
        """Record the names of the first trainable parameter's attachments, if they changed."""
        first = next((tensor for tensor in parameters.tensors() if tensor.requires_grad), None)
        fields = safe_inspect.attributes(first)
        if not fields and not self._attachments:
            return
        names = tuple(name for name, value in fields.items() if safe_inspect.tensors_in(value, 1))
        known = self._models.optimizer(optimizer)
        if names != self._attachments.get(known.id, ()):
            self._attachments[known.id] = names
            self._writer.emit(events.Attachments(known.id, names))

    def scan_all(self, stack: int, by_call: bool, accumulating: bool = False) -> Parameters:
        """Scan the gradients of every known parameter, and return those parameters."""
        parameters = self._models.all_parameters()
        self.scan(parameters, stack, by_call, accumulating)
        if self._attachments:
            for optimizer, known in self._models.optimizers.items():
                if self._attachments.get(known.id):
                    self.scan_attachments(optimizer, self._models.parameters_of(optimizer))
        return parameters

    def scan_before_backward(self, stack: int) -> None:
        """Record changes since the last scan, so that they are not attributed to this backward.

        This is skipped when no gradient exists, as after `zero_grad()`. A gradient that the user
        assigned in between is then attributed to the backward pass, which is harmless.
        """
        if self._changes.count or self._attachments:
            self.sample_carried(self.scan_all(stack, by_call=False), stack)

    def record_used(self, ids: list[int]) -> None:
        """Remember that an optimizer step has just used these parameters' gradients."""
        # In the usual loop every step uses all gradients, so the last step's set is reused.
        last_ids, used = self._all_used
        if last_ids is not ids or len(used) != self._changes.count or len(used) != len(ids):
            used = frozenset(self._changes.existing(ids))
            self._all_used = (ids, used)
        self._used = self._used | used if self._used else used

    def sample_used(self, parameters: Parameters) -> None:
        """Sample the gradients that a step has just used, if a comparison is wanted."""
        if self._comparison_steps_left:
            self._comparison_steps_left -= 1
            present = _gradients(parameters, self._used)
            watched = [pair for pair in present if pair[0] in self._sampled]
            self._tensor_reader.values(events.USED_GRADIENTS, watched or _evenly_spaced(present))

    def sample_carried(self, parameters: Parameters, stack: int) -> None:
        """Sample gradients that seem to have outlived their step.

        Only their values can tell, since zeroing a gradient through `.data` does not change its
        version.
        """
        if not self._used:
            return
        carried = _gradients(parameters, self._used)
        if carried and self._backoff.is_due((stack, carried[0][0], len(carried))):
            sampled = _evenly_spaced(carried)
            self._sampled = {parameter for parameter, _ in sampled}
            self._comparison_steps_left = _COMPARISON_STEPS
            self._tensor_reader.values(events.CARRIED_GRADIENTS, sampled)


def _gradients(parameters: Parameters, ids: frozenset[int]) -> _Gradients:
    found = {p: t.grad for p, t in parameters.pairs() if p in ids and t.grad is not None}
    return list(found.items())


def _evenly_spaced(gradients: _Gradients) -> _Gradients:
    """Pick a few gradients, starting from the output layer's, which are seldom zero."""
    return gradients[:: -max(1, len(gradients) // _SAMPLED_GRADIENTS)][:_SAMPLED_GRADIENTS]
