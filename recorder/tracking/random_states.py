"""Digests of the states of random generators. Reading one draws nothing from it."""

import random
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from ..torch_compat import no_dispatch
from . import accelerator


def of_torch() -> int:
    return of(torch.default_generator) or 0


def of_python() -> int:
    return zlib.crc32(repr(random.getstate()).encode())


def of_numpy() -> int:
    module = sys.modules.get("numpy.random")
    return (of(module.mtrand._rand) or 0) if module else 0


def of_devices(tensors: Iterable[torch.Tensor]) -> int:
    """A device's generator is a seed and an offset, which are kept on the host."""
    if (device_type := accelerator.started_type()) is None:
        return 0
    devices, digest = {tensor.device for tensor in tensors}, 0
    with no_dispatch():
        for index in sorted(device.index for device in devices if device.type == device_type):
            state = accelerator.module_of(device_type).get_rng_state(index)
            digest = zlib.crc32(bytes(state.tolist()), digest)
    return digest


def of(value: Any) -> int | None:
    """Return a digest of a generator's state, or None if the value is not a generator."""
    if type(value) is torch.Generator and value.device.type == "cpu":
        with no_dispatch():
            return zlib.crc32(bytes(value.get_state().tolist()))
    if type(value) is random.Random:
        return zlib.crc32(repr(value.getstate()).encode())
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and type(value) in (numpy.Generator, numpy.RandomState):
        state = (
            value.bit_generator.state if type(value) is numpy.Generator else value.get_state(False)
        )
        parts = (getattr(part, "tolist", lambda p=part: p)() for part in state["state"].values())
        return zlib.crc32(repr(list(parts)).encode())
    return None
