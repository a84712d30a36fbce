"""Records what memory is used for: weights, gradients, optimizer state and the largest tensors."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ....traces.records import events
from ...core.event_writer import EventWriter
from ...tracking import safe_inspect
from ...tracking.live_storages import address_of
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import OpLog
from . import heap

_REPORTED_TENSORS = 5
_MAX_STATE_TENSORS = 8  # for one parameter

# A dataset may be a list of a million tensors. Beyond this count, the smaller ones are only summed.
_MAX_LISTED_STORAGES = 20_000


def weights(models: ModelRegistry) -> Iterator[torch.Tensor]:
    """Yield all parameters, frozen or not, and all buffers. Some come more than once."""
    for module, _ in models.modules.items():
        fields = safe_inspect.attributes(module)
        for table in (fields.get("_parameters"), fields.get("_buffers")):
            yield from safe_inspect.tensors_in(table, len(table)) if isinstance(table, dict) else ()
    yield from models.all_parameters().tensors()


def optimizer_state(models: ModelRegistry) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in _state_by_owner(models))


def record_use(writer: EventWriter, models: ModelRegistry) -> None:
    """Record the bytes in weights, gradients and optimizer state, for each device type."""
    gradients = (t.grad for t in models.all_parameters().tensors() if t.grad is not None)
    sizes = [_by_device(kind) for kind in (weights(models), gradients, optimizer_state(models))]
    for device in sizes[0]:
        writer.emit(events.MemoryUse(device, *(size[device] for size in sizes)))


def record_largest(writer: EventWriter, models: ModelRegistry) -> None:
    """Record the largest live tensors, which are those on a GPU if there are any."""
    tensors = {address_of(tensor): tensor for tensor in heap.live_tensors()}
    tensors.pop(None, None)
    on_device = [tensor for tensor in tensors.values() if not (tensor.is_cpu or tensor.is_meta)]
    for tensor in heapq.nlargest(_REPORTED_TENSORS, on_device or tensors.values(), key=_size):
        parameter = models.parameter_id(tensor)
        writer.emit(
            events.LargeTensor(
                safe_inspect.shape_of(tensor),
                safe_inspect.dtype_of(tensor),
                str(tensor.device),
                _size(tensor),
                parameter,
                has_graph=tensor.requires_grad and parameter is None,
            )
        )


def record_live_storages(
    writer: EventWriter, models: ModelRegistry, window: OpLog, idle: set[int]
) -> None:
    """Record every storage that is alive as a window opens.

    The window then reports when they are freed, as it does for the storages that its ops touch.
    """
    parameter_id = models.parameter_id
    roles = {address_of(t): (events.STATE, parameter_id(p)) for p, t in _state_by_owner(models)}
    roles |= {address_of(t): (events.WEIGHT, parameter_id(t)) for t in weights(models)}
    tensors: dict[int, torch.Tensor] = {}
    for tensor in heap.live_tensors():
        address = address_of(tensor)
        # A storage is best described by the tensor that covers most of it.
        if address is not None and tensor.numel() >= tensors.get(address, tensor).numel():
            tensors[address] = tensor
    unlisted = Counter(cpu=0)  # always written, so that finding nothing is on record too
    for position, address in enumerate(sorted(tensors, key=lambda a: -_size(tensors[a]))):
        tensor = tensors[address]
        size, device = _size(tensor), str(tensor.device)
        # Giving an id to a checkpoint's idle storage would count as a use of it.
        if position >= _MAX_LISTED_STORAGES or address in idle:
            unlisted[device] += size
        elif size:
            storage, shape = window.tensors.storage_id(tensor), safe_inspect.shape_of(tensor)
            role, parameter = roles.get(address, ("", None))
            writer.emit(events.LiveStorage(storage, size, device, shape, role, parameter))
    for device, size in unlisted.items():
        writer.emit(events.LiveStorage(None, size, device, (), "", None))


def _state_by_owner(models: ModelRegistry) -> Iterator[tuple[Any, torch.Tensor]]:
    for optimizer, _ in models.optimizers.items():
        state = safe_inspect.attributes(optimizer).get("state")
        for owner, entry in list(state.items()) if isinstance(state, dict) else ():
            yield from (
                (owner, tensor) for tensor in safe_inspect.tensors_in(entry, _MAX_STATE_TENSORS)
            )


def _size(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_meta else tensor.untyped_storage().nbytes()


def _by_device(tensors: Iterable[Any]) -> Counter[str]:
    """Sum the bytes by device type, counting each storage once and only local shards."""
    local = (t._local_tensor if type(t).__name__ == "DTensor" else t for t in tensors)
    sizes: Counter[str] = Counter()
    for address, tensor in {address_of(tensor): tensor for tensor in local}.items():
        if address is not None:
            sizes[tensor.device.type] += _size(tensor)
    return sizes
