"""Records what memory is used for: weights, gradients, optimizer state and the largest tensors."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ....traces.records import events
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.live_storages import address_of
from ...tracking.op_log import OpLog
from . import referrers

_REPORTED_TENSORS = 5
_MAX_STATE_TENSORS = 8  # for one parameter

# A dataset may be a list of a million tensors. Beyond this count, the smaller ones are only summed.
_MAX_LISTED_STORAGES = 20_000


def weights(job: Job) -> Iterator[torch.Tensor]:
    """Yield all parameters, frozen or not, and all buffers. Some come more than once."""
    for module, _ in job.models.modules.items():
        fields = safe_inspect.attributes(module)
        for table in (fields.get("_parameters"), fields.get("_buffers")):
            yield from safe_inspect.tensors_in(table, len(table)) if isinstance(table, dict) else ()
    yield from job.models.all_parameters().tensors()


def optimizer_state(job: Job) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in _state_by_owner(job))


def record_use(job: Job) -> None:
    """Record the bytes in weights, gradients and optimizer state, for each device type."""
    gradients = (t.grad for t in job.models.all_parameters().tensors() if t.grad is not None)
    sizes = [_by_device(kind) for kind in (weights(job), gradients, optimizer_state(job))]
    for device in sizes[0]:
        job.writer.emit(events.MemoryUse(device, *(size[device] for size in sizes)))


def record_largest(job: Job) -> None:
    """Record the largest live tensors, which are those on a GPU if there are any."""
    tensors = {address_of(tensor): tensor for tensor in referrers.live_tensors()}
    tensors.pop(None, None)
    on_device = [tensor for tensor in tensors.values() if tensor.is_cuda]
    for tensor in heapq.nlargest(_REPORTED_TENSORS, on_device or tensors.values(), key=_size):
        parameter = job.models.parameter_id(tensor)
        job.writer.emit(
            events.LargeTensor(
                safe_inspect.shape_of(tensor),
                safe_inspect.dtype_of(tensor),
                str(tensor.device),
                _size(tensor),
                parameter,
                has_graph=tensor.requires_grad and parameter is None,
            )
        )


def record_live_storages(job: Job, window: OpLog) -> None:
    """Record every storage that is alive as a window opens.

    The window then reports when they are freed, as it does for the storages that its ops touch.
    """
    parameter_id = job.models.parameter_id
    roles = {address_of(t): (events.STATE, parameter_id(p)) for p, t in _state_by_owner(job)}
    roles |= {address_of(t): (events.WEIGHT, parameter_id(t)) for t in weights(job)}
    tensors: dict[int, torch.Tensor] = {}
    for tensor in referrers.live_tensors():
        address = address_of(tensor)
        # A storage is best described by the tensor that covers most of it.
        if address is not None and tensor.numel() >= tensors.get(address, tensor).numel():
            tensors[address] = tensor
    unlisted = Counter(cpu=0)  # always written, so that finding nothing is on record too
    for position, address in enumerate(sorted(tensors, key=lambda a: -_size(tensors[a]))):
        tensor = tensors[address]
        size, device = _size(tensor), str(tensor.device)
        # Giving an id to a checkpoint's idle storage would count as a use of it.
        if position >= _MAX_LISTED_STORAGES or address in job.allocations.idle:
            unlisted[device] += size
        elif size:
            storage, shape = window.storage_id(tensor), safe_inspect.shape_of(tensor)
            role, parameter = roles.get(address, ("", None))
            job.writer.emit(events.LiveStorage(storage, size, device, shape, role, parameter))
    for device, size in unlisted.items():
        job.writer.emit(events.LiveStorage(None, size, device, (), "", None))


def _state_by_owner(job: Job) -> Iterator[tuple[Any, torch.Tensor]]:
    for optimizer, _ in job.models.optimizers.items():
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
