"""Chooses a few elements of a tensor, and reduces them to digests.

Memory that torch did not allocate, such as a NumPy array's or a shared block's, may be unmapped
while a tensor still points into it. It is read only if the caller knows that the job is using it.
"""

import ctypes
import math
import zlib
from array import array
from typing import Any, NamedTuple

import torch

from ...traces.records.events import Values
from ..torch_compat import no_dispatch
from . import accelerator, safe_inspect

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
}
_READABLE_DTYPES = {*_C_TYPES, torch.float16, torch.bfloat16, torch.bool}


class Sample(NamedTuple):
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


def sample_of(tensor: torch.Tensor, elements: int, is_in_use: bool) -> Sample | str | None:
    """Choose evenly spaced elements of the local shard.

    Return the reason if such a tensor can never be read, and None if there is nothing to read now.
    """
    if safe_inspect.is_distributed(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if tensor.is_sparse:
        with no_dispatch():
            tensor = tensor._values()
    if not (tensor.is_cpu or accelerator.is_streamed(tensor.device.type)):
        return f"values on the {tensor.device.type} device cannot be read"
    if not safe_inspect.has_own_storage(tensor):
        return "the values of a tensor that has no plain storage cannot be read"
    if tensor.dtype not in _READABLE_DTYPES:
        return f"{safe_inspect.dtype_of(tensor)} values are not read"
    if not tensor.numel():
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
    return Sample(tensor, count, spacing * stride)


def digests(ticket: int, subject: str, lengths: dict[int, int], elements: list[float]) -> Values:
    """Return the event for some samples, given their lengths by key and all their elements."""
    hashes, zero, non_finite = [], [], []
    start = 0
    for key, length in lengths.items():
        part = elements[start : start + length]
        start += length
        hashes.append(zlib.crc32(array("d", part)))
        if not any(part):
            zero.append(key)
        if not all(map(math.isfinite, part)):
            non_finite.append(key)
    return Values(ticket, subject, tuple(lengths), tuple(hashes), tuple(zero), tuple(non_finite))
