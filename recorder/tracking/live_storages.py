"""Tracks storages beyond the op window that saw them allocated, without keeping any alive."""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from . import safe_inspect

# Smaller allocations cannot fill a machine before a later search finds the larger ones.
_MIN_TRACKED_BYTES = 1024


class Allocation(NamedTuple):
    """A weak reference to a storage, with its address and its size in bytes."""

    storage: "weakref.ref[Any]"
    address: int
    size: int


class AllocationTracker:
    """Collects the allocations that op windows report while `watching` is set.

    `idle` holds the addresses of a loaded checkpoint's storages that no window has seen an op use.
    """

    def __init__(self) -> None:
        self.watching = False
        self.idle: set[int] = set()
        self._by_site: dict[tuple[int, str], list[Allocation]] = defaultdict(list)

    def record(self, stack: int, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if (
                allocation := allocation_of(tensor)
            ) is not None and allocation.size >= _MIN_TRACKED_BYTES:
                self._by_site[stack, tensor.device.type].append(allocation)

    def record_use(self, address: int) -> None:
        self.idle.discard(address)

    def pop_live_allocations(self) -> dict[tuple[int, str], list[Allocation]]:
        """Return the allocations still alive, by stack and device type, and start afresh."""
        by_site, self._by_site = self._by_site, defaultdict(list)
        alive = {
            site: [a for a in found if a.storage() is not None] for site, found in by_site.items()
        }
        return {site: found for site, found in alive.items() if found}


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    if not safe_inspect.has_own_storage(tensor) or tensor.is_meta:
        return None
    storage = tensor.untyped_storage()
    return Allocation(weakref.ref(storage), storage._cdata, storage.nbytes())


def address_of(tensor: torch.Tensor) -> int | None:
    """Return a number that identifies the tensor's storage, or None if it has none."""
    return tensor.untyped_storage()._cdata if safe_inspect.has_own_storage(tensor) else None
