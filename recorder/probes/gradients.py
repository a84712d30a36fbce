"""Records what happened to gradients, whoever did it.

Calls alone would mislead: wrappers swallow them, and users write `p.grad = None`.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ...traces import events
from ..recorder import Recorder
from . import objects
from .backoff import Backoff
from .census import Census
from .gradient_changes import ChangeFinder
from .parameters import Parameters
from .readings import Readings

_Gradients = list[tuple[int, torch.Tensor]]

# How many gradients stand for all of them in a sample.
_WITNESSES = 8

# After gradients were found carried, so many steps note what they leave, for comparison.
_WATCHFUL_STEPS = 2


class GradientWatch:
    def __init__(self, recorder: Recorder, census: Census, readings: Readings) -> None:
        self._ledger = recorder.ledger
        self._census = census
        self._readings = readings
        self._backoff = Backoff()
        self.forget()

    def forget(self) -> None:
        self._changes = ChangeFinder()
        self._used: set[int] = set()  # not seen to be cleared since a step
        self._witnesses: set[int] = set()
        self._watchful = _WATCHFUL_STEPS
        self._attachments: dict[int, tuple[str, ...]] = {}

    def any_present(self, parameters: Iterable[int]) -> bool:
        return not self._changes.stamps.keys().isdisjoint(parameters)

    def look(
        self, parameters: Parameters, place: Hashable, by_call: bool, accumulating: bool = False
    ) -> bool:
        """Returns whether anything had changed.

        With `accumulating`, a write keeps what was there, as a backward's or a clip's does.
        """
        written, removed = self._changes.find(parameters, (place, by_call))
        if written or removed:
            if self._used:
                self._used.difference_update(removed, () if accumulating else written)
            as_set = self._ledger.parameter_set
            self._ledger.emit(events.Gradients(as_set(written), as_set(removed), by_call))
        return bool(written or removed)

    def look_at_attachments(self, optimizer: Any, parameters: Parameters) -> None:
        first = next((tensor for tensor in parameters.tensors() if tensor.requires_grad), None)
        fields = objects.attributes(first)
        if not fields and not self._attachments:
            return
        names = tuple(name for name, value in fields.items() if objects.tensors_in(value, 1))
        known = self._census.optimizer(optimizer)
        if names != self._attachments.get(known.id, ()):
            self._attachments[known.id] = names
            self._ledger.emit(events.Attachments(known.id, names))

    def look_everywhere(self, stack: int, by_call: bool, accumulating: bool = False) -> Parameters:
        parameters = self._census.everything()
        self.look(parameters, stack, by_call, accumulating)
        if self._attachments:
            for optimizer, known in self._census.optimizers.items():
                if self._attachments.get(known.id):
                    self.look_at_attachments(optimizer, self._census.held_by(optimizer))
        return parameters

    def look_before_backward(self, stack: int) -> None:
        """With none on record, one that was set by hand may as well count as the backward's."""
        if self._changes.stamps or self._attachments:
            self.sample_carried(self.look_everywhere(stack, by_call=False), stack)

    def note_used(self, parameters: Parameters) -> None:
        """A step has ended, and left these parameters' gradients as they now are."""
        self._used.update(filter(self._changes.stamps.__contains__, parameters.ids))
        if self._watchful:
            self._watchful -= 1
            present = _gradients(parameters, self._used)
            watched = [pair for pair in present if pair[0] in self._witnesses]
            self._readings.values(events.USED_GRADIENTS, watched or _spread(present))

    def sample_carried(self, parameters: Parameters, stack: int) -> None:
        """Read gradients that seem to have outlived their step: `.data` may have zeroed them."""
        if not self._used:
            return
        carried = _gradients(parameters, self._used)
        if carried and self._backoff.is_due((stack, carried[0][0], len(carried))):
            witnesses = _spread(carried)
            self._witnesses = {parameter for parameter, _ in witnesses}
            self._watchful = _WATCHFUL_STEPS
            self._readings.values(events.CARRIED_GRADIENTS, witnesses)


def _gradients(parameters: Parameters, among: set[int]) -> _Gradients:
    found = {p: t.grad for p, t in parameters.pairs() if p in among and t.grad is not None}
    return list(found.items())


def _spread(gradients: _Gradients) -> _Gradients:
    """Counted from the end, where the output layer's gradients are seldom zero."""
    return gradients[:: -max(1, len(gradients) // _WITNESSES)][:_WITNESSES]
