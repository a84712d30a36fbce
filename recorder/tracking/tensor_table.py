"""Gives ids to the tensors and storages of one op window.

No tensor is referenced, even weakly; `model_registry` says why. A tensor is recognised by the
address of its `TensorImpl` together with its layout. Addresses are reused, so the output of an op
that is not in-place always gets a new id.
"""

import functools
import weakref
from typing import Any

import torch

from ...traces.records import ops
from ..core.event_writer import EventWriter
from . import safe_inspect
from .live_storages import AllocationTracker
from .model_registry import ModelRegistry

# A tensor's storage id, shape, strides, offset and dtype.
Layout = tuple[int | None, tuple[int, ...], tuple[int, ...], int, torch.dtype]


class _StorageRef(weakref.ref[Any]):
    __slots__ = ("address", "id")
    address: int
    id: int


class TensorTable:
    """Writes `Tensor` and `Free` events. Ids count from 0."""

    def __init__(
        self, writer: EventWriter, models: ModelRegistry, allocations: AllocationTracker
    ) -> None:
        self._writer = writer
        self._models = models
        self._allocations = allocations
        self.storage_count = 0
        self._tensor_count = 0
        self._tensors: dict[int, tuple[int, Layout]] = {}  # by address
        self._newest: dict[Layout, int] = {}
        self._storages: dict[int, _StorageRef] = {}  # by address
        self._freed: list[Any] = []

    def id(self, tensor: torch.Tensor, new: bool = False) -> int:
        """Return a tensor's id, defining it if it is `new`, unknown, or has another layout now."""
        return self._define(tensor, self._layout(tensor), None) if new else self.find(tensor)[0]

    def find(self, tensor: torch.Tensor) -> tuple[int, int | None]:
        """Return a tensor's id, and if it was unknown, that of any tensor with the same memory."""
        layout, known = self._layout(tensor), self._tensors.get(tensor._cdata)
        if known is not None and known[1] == layout:
            return known[0], None
        twin = self._newest.get(layout) if layout[0] is not None else None
        return self._define(tensor, layout, self._models.parameter_id(tensor)), twin

    def storage_id(self, tensor: torch.Tensor) -> int | None:
        if not safe_inspect.has_own_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        address = storage._cdata
        if (known := self._storages.get(address)) is not None and known() is not None:
            return known.id
        self._allocations.record_use(address)
        # The callback is a C method. Python discards what a weakref callback raises, so one written
        # in Python would swallow a Ctrl-C, or the exception of a signal handler that ran inside it.
        known = self._storages[address] = _StorageRef(storage, self._freed.append)
        known.address, known.id = address, self.storage_count
        self.storage_count += 1
        return known.id

    def write_frees(self) -> None:
        """Write the storages that have been freed since the last call."""
        if count := len(self._freed):
            freed: list[_StorageRef] = self._freed[:count]
            del self._freed[:count]
            self._writer.emit(ops.Free(tuple([storage.id for storage in freed])))
            for storage in freed:
                if self._storages.get(storage.address) is storage:
                    del self._storages[storage.address]

    def close(self) -> None:
        self.write_frees()
        self._storages.clear()

    def _layout(self, tensor: torch.Tensor) -> Layout:
        storage = self.storage_id(tensor)
        is_plain = storage is not None and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        shape = tuple(tensor.shape) if is_plain else safe_inspect.shape_of(tensor)
        if storage is None:
            return None, shape, (), 0, tensor.dtype
        offset: Any = tensor.storage_offset()
        return storage, shape, tensor.stride(), offset, tensor.dtype

    def _define(self, tensor: torch.Tensor, layout: Layout, parameter: int | None) -> int:
        storage, shape, stride, offset, dtype = layout
        tensor_id = self._newest[layout] = self._tensor_count
        self._tensor_count += 1
        self._tensors[tensor._cdata] = (tensor_id, layout)
        size = tensor.untyped_storage().nbytes() if storage is not None else 0
        kind = (name_of(dtype), name_of(tensor.device), type(tensor).__name__)
        self._writer.emit(
            ops.Tensor(tensor_id, storage, size, shape, stride, offset, *kind, parameter)
        )
        return tensor_id


@functools.cache
def name_of(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")
