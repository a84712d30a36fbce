"""Remembers where a step's inputs are, so that a NaN can be looked for in them afterwards.

Only their storages are referenced, and weakly. `model_registry` says why no tensor may be.
"""

import operator
import weakref
from collections import deque
from typing import Any

import torch

from ..core.plans import Evaluate, result_of
from ..core.python_core import Call
from . import safe_inspect
from .input_sizes import input_readers

_MAX_INPUTS = 16
_METADATA = operator.attrgetter("dtype", "nbytes")


class ForwardInputs:
    """The floating-point data on the host that forwards were given since the last backward."""

    def __init__(self) -> None:
        # For each, a reference to its storage and then its metadata.
        self._entries: deque[Any] = deque(maxlen=2 * _MAX_INPUTS)
        self.forget = (Evaluate(result_of(self._entries.clear)),)

    def remember(self, call: Call) -> list[Evaluate]:
        """Return the actions that note the inputs of a forward."""
        return [
            Evaluate(reader.then(*steps, self._entries.append))
            for reader, tensor in input_readers(call)
            if tensor.is_cpu and tensor.is_floating_point() and not tensor.requires_grad
            if safe_inspect.has_own_storage(tensor)
            for steps in ((torch.Tensor.untyped_storage, weakref.ref), (_METADATA,))
        ]

    def storages(self) -> list[tuple[torch.Tensor, bool] | None]:
        """Return each input's whole storage, and whether the input fills it. None if it is gone."""
        entries, found = list(self._entries), list[tuple[torch.Tensor, bool] | None]()
        for reference, metadata in zip(entries[::2], entries[1::2], strict=False):
            is_pair = type(reference) is weakref.ref and type(metadata) is tuple
            storage = reference() if is_pair else None
            # Memory that torch did not allocate may have been unmapped since.
            if storage is None or not (storage.resizable() or storage.is_shared()):
                found.append(None)
            else:
                whole = torch.empty(0, dtype=metadata[0], device=storage.device).set_(storage)
                found.append((whole, whole.nbytes == metadata[1]))
        return found
