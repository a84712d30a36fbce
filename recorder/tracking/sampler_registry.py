"""Describes samplers, for the loader and sampler probes."""

from collections.abc import Callable
from typing import Any

from torch.utils import data

from ...traces.records import definitions
from .. import libraries
from ..core.event_writer import EventWriter
from ..core.exceptions import type_name
from . import safe_inspect
from .safe_inspect import IdentityMap

# The `__len__` of these samplers only does arithmetic on the dataset's length. A job's own may take
# time or draw random numbers, so it is never called.
_SAFE_LENGTHS = {
    cls.__len__
    for cls in (
        data.BatchSampler,
        data.DistributedSampler,
        data.RandomSampler,
        data.SequentialSampler,
        data.SubsetRandomSampler,
        data.WeightedRandomSampler,
    )
}


class SamplerRegistry:
    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._ids: IdentityMap[int] = IdentityMap()
        self.built_at: IdentityMap[int] = IdentityMap()
        # Set by the sampler probe.
        self.patch_class: Callable[[type], None] = lambda cls: None

    def adopt(self, sampler: Any) -> None:
        """Patch the class of a loader's sampler, which may be any iterable and no `Sampler`."""
        if hasattr(sampler, "__dict__") and not safe_inspect.is_a(sampler, data.Sampler):
            self.patch_class(type(sampler))

    def id(self, sampler: Any) -> int:
        """Return a sampler's id, defining it and the samplers inside it if it is new."""
        if (known := self._ids.get(sampler)) is not None:
            return known
        known = self._ids.add(sampler, self._writer.new_id())
        inner = inner_sampler(sampler)
        self._writer.define(
            definitions.Sampler(
                known,
                self.built_at.get(sampler) or 0,
                type_name(type(sampler)),
                _length(sampler),
                self.id(inner) if inner is not None else 0,
                safe_inspect.settings(safe_inspect.attributes(sampler)),
            )
        )
        return known


def inner_sampler(sampler: Any) -> Any:
    """Return the sampler that this one wraps, or None."""
    if path := libraries.path_to_wrapped_sampler(sampler):
        for name in path:
            sampler = safe_inspect.attributes(sampler).get(name)
        return sampler
    fields = safe_inspect.attributes(sampler)
    return next((fields[name] for name in ("batch_sampler", "sampler") if name in fields), None)


def _length(sampler: Any) -> int | None:
    if type(sampler) in (list, tuple, range):
        return len(sampler)
    inner = inner_sampler(sampler)
    if getattr(type(sampler), "__len__", None) not in _SAFE_LENGTHS:
        return None
    if inner is not None and _length(inner) is None:
        return None
    try:
        return len(sampler)
    except Exception:  # the dataset has no length, which the job will find out for itself
        return None
