"""What memory is spent on."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...traces import events
from . import holders, objects
from .allocations import address_of
from .job import Job

_LARGEST = 5
_STATE_TENSORS = 8  # for one parameter


def weights(job: Job) -> Iterator[torch.Tensor]:
    """Frozen parameters and buffers too."""
    for module, _ in job.census.modules.items():
        fields = objects.attributes(module)
        for table in (fields.get("_parameters"), fields.get("_buffers")):
            yield from objects.tensors_in(table, len(table)) if isinstance(table, dict) else ()
    yield from job.census.everything().tensors()


def optimizer_state(job: Job) -> Iterator[torch.Tensor]:
    for optimizer, _ in job.census.optimizers.items():
        state = objects.attributes(optimizer).get("state")
        for entry in list(state.values()) if isinstance(state, dict) else ():
            yield from objects.tensors_in(entry, _STATE_TENSORS)


def record_use(job: Job) -> None:
    gradients = (t.grad for t in job.census.everything().tensors() if t.grad is not None)
    sizes = [_by_device(kind) for kind in (weights(job), gradients, optimizer_state(job))]
    for device in sizes[0]:
        job.ledger.emit(events.MemoryUse(device, *(size[device] for size in sizes)))


def record_largest(job: Job) -> None:
    tensors = {address_of(tensor): tensor for tensor in holders.live_tensors()}
    tensors.pop(None, None)
    on_device = [tensor for tensor in tensors.values() if tensor.is_cuda]
    for tensor in heapq.nlargest(_LARGEST, on_device or tensors.values(), key=_size):
        parameter = job.census.parameter_id(tensor)
        job.ledger.emit(
            events.LargeTensor(
                objects.shape_of(tensor),
                objects.dtype_of(tensor),
                str(tensor.device),
                _size(tensor),
                parameter,
                has_graph=tensor.requires_grad and parameter is None,
            )
        )


def _size(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_meta else tensor.untyped_storage().nbytes()


def _by_device(tensors: Iterable[Any]) -> Counter[str]:
    """Each storage counts once, and a sharded tensor for its local part."""
    local = (t._local_tensor if type(t).__name__ == "DTensor" else t for t in tensors)
    sizes: Counter[str] = Counter()
    for address, tensor in {address_of(tensor): tensor for tensor in local}.items():
        if address is not None:
            sizes[tensor.device.type] += _size(tensor)
    return sizes
