"""Copies a few numbers from a device to the host, without waiting for it.

Calling `.item()` on a device's tensor would block the host until the device has caught up, which
slows the job and can hide or cause races. A copy into pinned memory is only enqueued, and an event
after it tells when it is done. Allocating pinned memory may itself wait for the device, so all
copies share one ring buffer, and their events are reused.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core import limits
from . import accelerator

_ALIGNMENT = 8  # the largest element's size
_POLL_SECONDS = 0.0005

OnArrival = Callable[[list[list[float]]], None]  # is given the elements of each part


class _Copy(NamedTuple):
    parts: list[torch.Tensor]  # views of the buffer
    end: int  # its end in the ring
    device: torch.device
    event: Any
    on_arrival: OnArrival


class DeviceCopies:
    """The copies that are under way, oldest first. Positions in the ring only grow."""

    def __init__(self) -> None:
        self.pending: deque[_Copy] = deque()
        self._buffer: dict[torch.dtype, torch.Tensor] = {}  # the same memory, as each dtype
        self._start = self._end = 0
        self._spare_events: dict[torch.device, list[Any]] = defaultdict(list)
        # Bound now, because a job may freeze or mock the time module.
        self._clock, self._sleep = time.monotonic, time.sleep

    def start(self, parts: Sequence[torch.Tensor], on_arrival: OnArrival) -> bool:
        """Enqueue a copy of some 1-D tensors on one device. Return False if there is no room."""
        sizes = [-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts]
        position, total, capacity = self._end, sum(sizes), limits.PINNED_BYTES
        if position % capacity + total > capacity:
            position += -position % capacity
        start = self._start if self.pending else position
        if position + total - start > capacity or len(self.pending) >= limits.MAX_PENDING_COPIES:
            return False
        device, views = parts[0].device, []
        module, spare = accelerator.module_of(device.type), self._spare_events[device]
        with module.device(device.index):
            for part, size in zip(parts, sizes, strict=True):
                views.append(self._view(position % capacity, part))
                views[-1].copy_(part, non_blocking=True)
                position += size
            event = spare.pop() if spare else module.Event()
            event.record()
        self._start, self._end = start, position
        self.pending.append(_Copy(views, position, device, event, on_arrival))
        return True

    def collect(self, patience: float = 0) -> None:
        """Hand over the copies that are done, in order. Wait `patience` seconds at most."""
        deadline = self._clock() + patience if patience else 0
        while self.pending:
            if self.pending[0].event.query():
                parts, self._start, device, event, on_arrival = self.pending.popleft()
                self._spare_events[device].append(event)
                on_arrival([part.tolist() for part in parts])
            elif patience and self._clock() < deadline:
                self._sleep(_POLL_SECONDS)  # a hung device would never end a real wait
            else:
                return

    def _view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        if like.dtype not in self._buffer:
            # A tensor from inference mode could not be written to outside it.
            with torch.inference_mode(False):
                if not self._buffer:
                    self._buffer[torch.uint8] = torch.empty(
                        limits.PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
                    )
                self._buffer[like.dtype] = self._buffer[torch.uint8].view(like.dtype)
        first = offset // like.element_size()
        return self._buffer[like.dtype][first : first + like.numel()]
