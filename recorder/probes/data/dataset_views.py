"""Looks through `Subset` and `ConcatDataset`, to the datasets that hold the records.

Those are the *sources*. A record's number is its index in its source, plus an offset for the
source's position among those of the view. None of the job's own code is run.
"""

import bisect
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ...core import limits
from ...torch_compat import no_dispatch
from ...tracking import safe_inspect

_SOURCE_BITS = 40
_MAX_SOURCES = 4096
_MAX_DEPTH = 16

# So many evenly spaced records tell one view from another.
_RECORDS_IN_DIGEST = 16

# What an unusual view raises when it is resolved.
UNRESOLVED = (TypeError, LookupError, OverflowError, ValueError)


def _is(dataset: Any, cls: type[Any]) -> bool:
    return getattr(type(dataset), "__getitem__", None) is cls.__getitem__


def is_view(dataset: Any) -> bool:
    return _is(dataset, Subset) or _is(dataset, ConcatDataset)


def _parts(dataset: Any) -> list[Any]:
    fields = safe_inspect.attributes(dataset)
    return [fields["dataset"]] if _is(dataset, Subset) else list(fields["datasets"])


def _all_sources(dataset: Any, depth: int = 0) -> Iterator[Any]:
    if depth > _MAX_DEPTH:
        raise ValueError("the views are nested too deeply")
    if not is_view(dataset):
        yield dataset
        return
    for part in _parts(dataset):
        yield from _all_sources(part, depth + 1)


def source_addresses(dataset: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(id, islice(_all_sources(dataset), _MAX_SOURCES))))


def by_source(dataset: Any, indices: Sequence[int]) -> Iterator[tuple[Any, Sequence[int]]]:
    """Yield sources, each with its own indices for some of these."""
    if not is_view(dataset):
        yield dataset, indices
    elif _is(dataset, Subset):
        yield from by_source(dataset.dataset, _take(dataset.indices, indices))
    else:
        ends, in_part = dataset.cumulative_sizes, defaultdict(list)
        for index in indices:
            part = bisect.bisect_right(ends, index)
            in_part[part].append(index - ends[part - 1] if part else index)
        for part, own in in_part.items():
            yield from by_source(dataset.datasets[part], own)


def records(dataset: Any, indices: Sequence[int], sources: Sequence[int]) -> list[int]:
    """Return the numbers of these records, in any order. `sources` are the view's addresses."""
    found: list[int] = []
    for source, own in by_source(dataset, indices):
        offset = sources.index(id(source)) << _SOURCE_BITS
        found += map(offset.__add__, own) if offset else own
    return found


def _take(table: Any, indices: Sequence[int]) -> list[int]:
    taken: list[Any]
    if type(table) in (list, tuple, range):
        taken = list(map(table.__getitem__, indices))
    elif type(table).__name__ == "ndarray" or (type(table) is torch.Tensor and table.is_cpu):
        with no_dispatch():
            taken = table[list(indices)].tolist()
    else:
        raise TypeError("not a table of indices")
    kinds = set(map(type, taken))
    if not all(kind is int or kind.__module__ in ("numpy", "torch") for kind in kinds):
        raise TypeError("not an index")
    return taken if kinds == {int} else list(map(int, taken))


def length(dataset: Any) -> int | None:
    """Return what `len` would, if that needs only torch's or Python's own code."""
    method, fields = getattr(type(dataset), "__len__", None), safe_inspect.attributes(dataset)
    if type(dataset) in (list, tuple, range, torch.Tensor) or type(dataset).__name__ == "ndarray":
        return len(dataset) if getattr(dataset, "ndim", 1) else None
    if method is Subset.__len__:
        return length(fields.get("indices"))
    if method is ConcatDataset.__len__:
        return safe_inspect.integer(fields.get("cumulative_sizes", [None])[-1])
    if method is TensorDataset.__len__:
        return length(next(iter(fields.get("tensors", ())), None))
    return None


class ViewDescriber:
    """Gives the fields of `definitions.Loader` that describe its dataset."""

    def __init__(self) -> None:
        # An address is trusted for as long as an object that holds the source is alive.
        self._known: dict[tuple[int, ...], tuple[weakref.ref[Any], int]] = {}
        self._numbers = count(1)

    def describe(self, loader: Any) -> dict[str, Any]:
        dataset = loader.dataset
        fields: dict[str, Any] = {"length": length(dataset)}
        try:
            sources = source_addresses(dataset)
            if is_view(dataset) and (size := fields["length"]):
                spaced = range(0, size, size // _RECORDS_IN_DIGEST + 1)
                fields["view"] = zlib.crc32(repr(records(dataset, spaced, sources)).encode())
            if _is(dataset, Subset):
                fields["parent_length"] = length(dataset.dataset)
        except UNRESOLVED:
            return fields
        holder, number = self._known.get(sources, (None, 0))
        if holder is None or holder() is None:
            number = next(self._numbers)
            holder = weakref.ref(dataset if type(dataset).__weakrefoffset__ else loader)
            limits.put_bounded(self._known, sources, (holder, number), limits.MAX_LOADERS)
        return {**fields, "sources": number}
