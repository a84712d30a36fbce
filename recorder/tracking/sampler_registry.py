"""Describes samplers, for the loader and sampler probes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from ...traces.records import definitions
from .. import libraries
from ..core.event_writer import EventWriter
from ..core.exceptions import type_name
from . import safe_inspect
from .safe_inspect import IdentityMap

_SEQUENCES = (list, tuple, range, torch.Tensor)


class SamplerRegistry:
    """Defines samplers. It never calls `len` on one, since that would run the dataset's `__len__`.

    `loader_ids` has the id of each DataLoader iterator's loader.
    """

    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._ids: IdentityMap[int] = IdentityMap()
        self._lengths: IdentityMap[int] = IdentityMap()
        self._outer: IdentityMap[weakref.ref[Any]] = IdentityMap()
        self.built_at: IdentityMap[int] = IdentityMap()
        self.loader_ids: IdentityMap[int] = IdentityMap()
        # Set by the sampler probe.
        self.patch_class: Callable[[type], None] = lambda cls: None

    def adopt(self, sampler: Any) -> None:
        """Patch the class of a loader's sampler, which may be any iterable and no `Sampler`.

        A container of indices is left alone, since its class has other uses.
        """
        is_container = hasattr(type(sampler), "__getitem__")
        if hasattr(sampler, "__dict__") and not is_container:
            self.patch_class(type(sampler))

    def id(self, sampler: Any) -> int:
        """Return a sampler's id, defining it and the samplers inside it if it is new."""
        if (known := self._ids.get(sampler)) is None:
            known = self._writer.new_id()
            # Even a weak reference to a tensor would make `swap_tensors` raise.
            if not safe_inspect.is_a(sampler, torch.Tensor):
                self._ids.add(sampler, known)
            self._define(sampler, known)
        return known

    def record_length(self, sampler: Any, length: int) -> None:
        """Take note of a length that torch has worked out for its own use."""
        if self._lengths.get(sampler) == length:
            return
        self._lengths.add(sampler, length)
        while (known := self._ids.get(sampler)) is not None:
            self._define(sampler, known)
            sampler = outer() if (outer := self._outer.get(sampler)) else None

    def _define(self, sampler: Any, id: int) -> None:
        inner = inner_sampler(sampler)
        if safe_inspect.is_a(inner, data.Sampler) and safe_inspect.is_a(sampler, data.BatchSampler):
            self._outer.add(inner, weakref.ref(sampler))
        self._writer.define(
            definitions.Sampler(
                id,
                self.built_at.get(sampler) or 0,
                type_name(type(sampler)),
                self._length(sampler),
                self.id(inner) if inner is not None else 0,
                safe_inspect.settings(safe_inspect.attributes(sampler)),
            )
        )

    def _length(self, sampler: Any) -> int | None:
        """Return what `len` would, if the sampler has one of torch's own `__len__` methods."""
        if type(sampler) in _SEQUENCES:
            return len(sampler) if getattr(sampler, "ndim", 1) else None
        method, fields = getattr(type(sampler), "__len__", None), safe_inspect.attributes(sampler)
        if method in (data.RandomSampler.__len__, data.SequentialSampler.__len__):
            return self._lengths.get(sampler)
        if method in (data.DistributedSampler.__len__, data.WeightedRandomSampler.__len__):
            return safe_inspect.integer(fields.get("num_samples"))
        if method is data.SubsetRandomSampler.__len__:
            return self._length(fields.get("indices"))
        if method is data.BatchSampler.__len__:
            items, size = self._length(fields.get("sampler")), fields.get("batch_size")
            if items is not None and type(size) is int and size > 0:
                return (items if fields.get("drop_last") else items + size - 1) // size
        return None


def inner_sampler(sampler: Any) -> Any:
    """Return the sampler that this one wraps, or None."""
    if path := libraries.path_to_wrapped_sampler(sampler):
        for name in path:
            sampler = safe_inspect.attributes(sampler).get(name)
        return sampler
    fields = safe_inspect.attributes(sampler)
    return next((fields[name] for name in ("batch_sampler", "sampler") if name in fields), None)
