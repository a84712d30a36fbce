"""Reads a few elements of a tensor, without ever waiting for a device.

Calling `.item()` on a CUDA tensor would block the host until the GPU has caught up, which slows the
job and can hide or cause races. So the elements are copied asynchronously into pinned memory, a
CUDA event is recorded after the copy, and a `Placeholder` with a ticket number marks the place in
the stream. A later `collect` polls the events and writes each value that has arrived under its
ticket, perhaps several steps late. Values on the host are written at once, with ticket 0.

Memory that torch did not allocate, such as a NumPy array's or a shared block's, may be unmapped
while a tensor still points into it. It is read only if the caller knows that the job is using it.

A read that could disturb the job is left out, and a failure here switches off only the samples
probe, whichever probe asked.
"""

import ctypes
import functools
import math
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...traces.records.events import Placeholder, Scalar, Values
from ...traces.records.kinds import Record
from ..core import limits, notices
from ..core.guard import Recorder
from ..core.plans import Reader, ReadScalar, row_start
from ..schedule import Schedule
from ..torch_compat import in_functorch_transform, is_jit_tracing, is_profiling, no_dispatch
from . import safe_inspect

PROBE = "samples"

# Enough to tell whether a tensor has changed, and far too few to rebuild it.
_SAMPLED_ELEMENTS = 32

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
}
_READABLE_DTYPES = {*_C_TYPES, torch.float16, torch.bfloat16}

_MakeEvent = Callable[[int, list[float]], Record]  # from a ticket and the elements


class _PendingRead(NamedTuple):
    ticket: int
    host: torch.Tensor
    copied: Any  # a CUDA event
    make_event: _MakeEvent


class _Sample(NamedTuple):
    """`length` elements of a tensor's storage, `step` apart, from its first on."""

    tensor: torch.Tensor
    length: int
    step: int

    def view(self) -> torch.Tensor:
        return self.tensor.detach().as_strided((self.length,), (self.step,))

    def read_on_host(self) -> list[float]:
        """Return the elements, straight from memory if possible, which is quicker than ops."""
        tensor, c_type = self.tensor, _C_TYPES.get(self.tensor.dtype)
        if c_type is None or not self.step or tensor.is_neg() or not tensor.data_ptr():
            with no_dispatch():
                return self.view().tolist()
        memory: Any = ctypes.POINTER(c_type)(c_type.from_address(tensor.data_ptr()))
        return list(memory[0 : self.length * self.step : self.step])


class TensorReader:
    """Writes `Scalar` and `Values` events."""

    def __init__(self, recorder: Recorder, schedule: Schedule) -> None:
        self._recorder = recorder
        self._schedule = schedule
        self._pending: deque[_PendingRead] = deque()
        self._tickets = 0
        # Probes watch this count, and take more samples when it rises.
        self.non_finite_count = 0
        # The number of CUDA graphs being captured. Querying an event on any thread would break a
        # capture.
        self.captures = 0
        recorder.subscribe(PROBE, notices.Forked, self._after_fork)

    def _after_fork(self, notice: notices.Forked) -> None:
        """Abandon the pending reads in a forked child.

        They are leaked on purpose: freeing an event or pinned memory calls CUDA, which aborts
        there.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pending))
        self._pending = deque()

    def read_scalar(
        self, reader: Reader, subject: str, fallback: Callable[[Any], Any] | None = None
    ) -> tuple[ReadScalar, ...]:
        """Return the actions that record a scalar which the call is using, such as the loss.

        The core reads the usual case. For any other it calls `fallback`, by default `scalar`.
        """
        if not self._recorder.is_on(PROBE):
            return ()
        fallback = fallback or self._recorder.callback(
            PROBE, functools.partial(self._scalar, subject)
        )
        return (ReadScalar(reader, row_start(Scalar, 0, subject), fallback),)

    def scalar(self, subject: str, tensor: torch.Tensor) -> None:
        self._recorder.attempt(PROBE, self._scalar, subject, tensor)

    def values(
        self, subject: str, tensors: Iterable[tuple[int, torch.Tensor]], in_use: Container[int] = ()
    ) -> None:
        """Record a digest of a few elements of each tensor, under the key that comes with it.

        `in_use` has the keys of the tensors that the job's current call reads or writes.
        """
        self._recorder.attempt(PROBE, self._values, subject, tensors, in_use)

    def is_non_finite(self, tensor: torch.Tensor, elements: int) -> bool:
        """Return whether a host tensor in use has a NaN or an infinity in a sample."""
        sample = _sample_of(tensor, elements, True) if tensor.is_cpu else None
        return sample is not None and not all(map(math.isfinite, sample.read_on_host()))

    def collect(self) -> None:
        """Record the pending reads that have arrived, in order."""
        if self._pending:
            self._recorder.attempt(PROBE, self._collect)

    def _collect(self) -> None:
        while self._pending and self.may_read() and self._has_arrived(self._pending[0]):
            ticket, host, _, make_event = self._pending.popleft()
            with no_dispatch():
                self._recorder.writer.emit(make_event(ticket, host.tolist()))

    def _has_arrived(self, read: _PendingRead) -> bool:
        try:
            return bool(read.copied.query())
        except RuntimeError:  # an earlier kernel failed, as the job's own next use will tell it
            self._recorder.failures.device_failed = True
            return False

    def may_read(self) -> bool:
        """Return False while our ops would end up in a CUDA graph, trace, transform or profile."""
        return not (
            self._recorder.failures.device_failed
            or self.captures
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
            or is_profiling()
            or is_jit_tracing()
            or in_functorch_transform()
        )

    def _scalar(self, subject: str, tensor: Any) -> None:
        self.collect()
        is_scalar = safe_inspect.is_a(tensor, torch.Tensor) and tensor.numel() == 1
        if is_scalar and self.may_read() and (sample := _sample_of(tensor, 1, True)) is not None:
            self._read([sample], functools.partial(self._scalar_event, subject))

    def _scalar_event(self, subject: str, ticket: int, elements: Sequence[Any]) -> Record:
        if not math.isfinite(elements[0]):
            self.non_finite_count += 1
            self._schedule.inspect(1)
        return Scalar(ticket, subject, float(elements[0]))

    def _values(
        self, subject: str, tensors: Iterable[tuple[int, torch.Tensor]], in_use: Container[int]
    ) -> None:
        if not self.may_read():
            return
        by_device_and_dtype: dict[tuple[torch.device, torch.dtype], dict[int, _Sample]] = {}
        for key, tensor in tensors:
            if (sample := _sample_of(tensor, _SAMPLED_ELEMENTS, key in in_use)) is not None:
                kind = (sample.tensor.device, sample.tensor.dtype)
                by_device_and_dtype.setdefault(kind, {})[key] = sample
        for samples in by_device_and_dtype.values():
            lengths = {key: sample.length for key, sample in samples.items()}
            self._read(list(samples.values()), _digests(subject, lengths))

    def _read(self, samples: list[_Sample], make_event: _MakeEvent) -> None:
        """Record samples of one device and dtype, in one event."""
        if not on_device(samples[0].tensor):
            elements = [element for sample in samples for element in sample.read_on_host()]
            self._recorder.writer.emit(make_event(0, elements))
        elif len(self._pending) < limits.MAX_PENDING_READS:
            with no_dispatch():
                views = [sample.view() for sample in samples]
                copy = copy_to_host(torch.cat(views) if len(views) > 1 else views[0])
            self._tickets += 1
            self._pending.append(_PendingRead(self._tickets, *copy, make_event))
            self._recorder.writer.emit(Placeholder(self._tickets))


def on_device(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def copy_to_host(flat: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Start a copy to the host. Return it, and the CUDA event that marks its completion."""
    with torch.cuda.device(flat.device):
        # Only a copy into pinned memory returns before the device has reached it.
        host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True)
        host.copy_(flat, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
    return host, copied


def _sample_of(tensor: torch.Tensor, elements: int, is_in_use: bool) -> _Sample | None:
    """Choose evenly spaced elements of the local shard, or None if unreadable."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if tensor.is_sparse:
        with no_dispatch():
            tensor = tensor._values()
    if not safe_inspect.has_own_storage(tensor) or tensor.dtype not in _READABLE_DTYPES:
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return None
    if tensor.is_contiguous():
        length, stride = tensor.numel(), 1
    else:
        length, stride = max(zip(tensor.shape, tensor.stride(), strict=True))
    # An odd spacing visits different columns of a matrix, whose width is nearly always even.
    spacing = (length // elements) | 1
    count = min(elements, (length - 1) // spacing + 1)
    last = int(tensor.storage_offset()) + (count - 1) * spacing * stride
    storage = tensor.untyped_storage()
    # Sharding engines free a parameter's storage and leave its shape.
    if (last + 1) * tensor.element_size() > storage.nbytes():
        return None
    # Only memory from torch's allocator is resizable. torch also owns what it has shared.
    if not (is_in_use or storage.resizable() or (tensor.is_cpu and storage.is_shared())):
        return None
    return _Sample(tensor, count, spacing * stride)


def _digests(subject: str, lengths: dict[int, int]) -> _MakeEvent:
    """Return a function that makes a `Values` event from the concatenated samples."""

    def make_event(ticket: int, elements: list[float]) -> Record:
        digests, zero, non_finite = [], [], []
        start = 0
        for key, length in lengths.items():
            part = elements[start : start + length]
            start += length
            digests.append(zlib.crc32(array("d", part)))
            if not any(part):
                zero.append(key)
            if not all(map(math.isfinite, part)):
                non_finite.append(key)
        return Values(
            ticket, subject, tuple(lengths), tuple(digests), tuple(zero), tuple(non_finite)
        )

    return make_event
