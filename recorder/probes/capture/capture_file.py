"""Writes a tape and its values as one safetensors file.

The format is written here because the job's environment need not have that library, and so that
only one tensor at a time is copied to the host.
"""

import ctypes
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ....traces.format.codec import Encoder
from ....traces.records import captures
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from .tape import Tape, Value

_DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class CannotCapture(Exception):
    """The message says why, and what to do."""


class CaptureFile:
    """What a tape's file will hold. `size` is about that of the file, in bytes."""

    def __init__(self, tape: Tape, models: ModelRegistry) -> None:
        self._models = models
        self._tensors: dict[str, torch.Tensor] = {}
        self._names: dict[object, str] = {}
        rows = [each for row in tape.rows for each in self._rows(row)]
        graph = bytearray(b"".join(map(Encoder().encode, rows)))
        self._tensors[captures.GRAPH] = torch.frombuffer(graph, dtype=torch.uint8)
        self.size = sum(tensor.nbytes for tensor in self._tensors.values())

    def write(self, folder: str, step: int, rank: int) -> tuple[str, int]:
        """Return the file's path and its checksum. Only its owner can read it."""
        os.makedirs(folder, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
        checksum = 0
        try:
            with open(descriptor, "wb") as file:
                for part in self._parts():
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
            path = os.path.join(folder, captures.file_name(step, rank, checksum))
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise
        return path, checksum

    def _parts(self) -> Iterator[Any]:
        # Wide elements come first, so that each tensor is aligned.
        tensors = sorted(self._tensors.items(), key=lambda item: -item[1].element_size())
        header, end = {}, 0
        for name, tensor in tensors:
            offsets = [end, end := end + tensor.nbytes]
            dtype = _DTYPES[safe_inspect.dtype_of(tensor)]
            header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        for tensor in (tensor for _, tensor in tensors if tensor.numel()):
            on_host = tensor.cpu().contiguous()
            yield (ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr())

    def _rows(self, row: Any) -> tuple[Any, ...]:
        if type(row) is not Value:
            return (row,)
        tensor, ranks, dimension = _local_part(row.tensor())
        if safe_inspect.dtype_of(tensor) not in _DTYPES:
            raise CannotCapture(f"safetensors has no {safe_inspect.dtype_of(tensor)} tensors")
        # A weight that several modules share, or that several forwards read, is saved once.
        key = id(row.tensor()) if row.held is None else id(row)
        if key not in self._names:
            self._names[key] = name = self._new_name(row)
            self._tensors[name] = tensor.detach()
        place = (row.described.id, self._names[key], row.role)
        return row.described, captures.CapturedValue(*place, row.requires_grad, ranks, dimension)

    def _new_name(self, value: Value) -> str:
        name = value.role.replace(" ", "_")
        if value.attribute is not None:
            owner = self._models.modules.get(value.attribute.module())
            name = ".".join(filter(None, (owner.path if owner else "", value.attribute.name)))
        names = (f"{name}#{number}" if number else name for number in range(len(self._tensors) + 1))
        return next(each for each in names if each not in self._tensors)


def _local_part(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...], int]:
    """Return what this rank holds of a tensor and, for a shard, the ranks and the dimension."""
    ranks: list[int] = []
    dimension = 0
    if safe_inspect.is_a(tensor, torch.Tensor) and safe_inspect.is_distributed(tensor):
        sharded = [(n, p) for n, p in enumerate(tensor.placements) if not p.is_replicate()]
        if len(sharded) > 1 or not all(placement.is_shard() for _, placement in sharded):
            raise CannotCapture("a weight is sharded over more than one dimension of its mesh")
        for number, placement in sharded:
            ranks = dist.get_process_group_ranks(tensor.device_mesh.get_group(number))
            dimension = placement.dim
        tensor = tensor._local_tensor
    is_whole = safe_inspect.is_a(tensor, torch.Tensor) and safe_inspect.has_own_storage(tensor)
    if not is_whole or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise CannotCapture("a weight had been freed by then, as FSDP1 and DeepSpeed do")
    return tensor, tuple(ranks), dimension
