"""Lists the job's tensors and containers, and estimates the memory that a container keeps."""

import gc
import itertools
import time
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...tracking import safe_inspect

CONTAINERS = frozenset({list, dict, deque, set})

# A shorter container is taken for one leaked record, and not for the collection of them.
MIN_COLLECTION_ITEMS = 4

_MAX_ITEMS = 16  # the newest, which stand for all
_MAX_PARTS = 16  # of one item


class Contents(NamedTuple):
    """A container's length, and what its newest items keep alive, on average.

    `view_size` is the size of an item's own elements, if they are only part of that.
    """

    length: int
    item_size: int = 0
    view_size: int = 0
    device: str = "cpu"

    @property
    def size(self) -> int:
        return self.length * self.item_size


def _objects_of(classes: Container[type]) -> list[Any]:
    """Return all objects of exactly these classes that the garbage collector tracks.

    The list of the whole heap is built, filtered and cleared inside one call into C, so that no
    other thread runs meanwhile. A thread that is still building a tuple fails if anything else
    refers to that tuple.
    """
    heap: list[Any] = []
    fill: Iterable[Any] = filter(None, map(heap.extend, itertools.starmap(gc.get_objects, [()])))
    choose = itertools.compress(heap, map(classes.__contains__, map(type, heap)))
    return list(itertools.chain(fill, choose, iter(heap.clear, None)))


def _with_subclasses(base: type) -> set[type]:
    classes, pending = {base}, [base]
    while pending:
        new: set[type] = set(type.__subclasses__(pending.pop())) - classes
        classes |= new
        pending += new
    return classes


def live_tensors() -> list[torch.Tensor]:
    return _objects_of(_with_subclasses(torch.Tensor))


def collections(deadline: float) -> Iterator[tuple[Any, Contents]]:
    """Yield the containers that hold arrays, byte strings or tensors, some of them twice."""
    tracked = _objects_of(_with_subclasses(object) - _with_subclasses(tuple))
    # A dictionary of numbers and arrays is not tracked, and shows only as a referent.
    referents = itertools.chain.from_iterable(map(gc.get_referents, tracked))
    untracked = itertools.filterfalse(gc.is_tracked, (r for r in referents if type(r) is dict))
    try:
        for each in itertools.chain(tracked, untracked):
            if type(each) in CONTAINERS and len(each) >= MIN_COLLECTION_ITEMS:
                if time.monotonic() > deadline:
                    return
                if each is not tracked and (contents := _contents(each)).item_size:
                    yield each, contents
    finally:
        tracked.clear()  # it holds itself, and would keep everything until the next collection


def _contents(container: Any) -> Contents:
    items = container.items() if type(container) is dict else container
    try:
        newest = list(
            itertools.islice(items if type(items) is set else reversed(items), _MAX_ITEMS)
        )
    except RuntimeError:  # another thread is changing it
        return Contents(0)
    if not any(map(_array, _parts(newest[0]))):
        return Contents(0)
    by_item = [[array for array in map(_array, _parts(item)) if array] for item in newest]
    # The pieces of one tensor keep only themselves alive.
    users = Counter(owner for arrays in by_item for owner in {array.owner for array in arrays})
    own = size = 0
    for arrays in by_item:
        own += sum(array.size for array in arrays)
        size += sum({a.owner: a.size if users[a.owner] > 1 else a.whole for a in arrays}.values())
    device = max(by_item[0], key=lambda array: array.whole).device
    return Contents(len(container), size // len(newest), own // len(newest) * (own < size), device)


def _parts(item: Any, depth: int = 2) -> Iterator[Any]:
    yield item
    if depth and type(item) in (tuple, list, dict):
        for part in list(
            itertools.islice(item.values() if type(item) is dict else item, _MAX_PARTS)
        ):
            yield from _parts(part, depth - 1)


class _Array(NamedTuple):
    size: int
    whole: int  # the size of the memory that it is a view of
    owner: int  # identifies that memory
    device: str = "cpu"


def _array(value: Any) -> _Array | None:
    if type(value) in (bytes, bytearray):
        return _Array(len(value), len(value), id(value))
    if type(value) is torch.Tensor and safe_inspect.has_own_storage(value) and not value.is_meta:
        storage = value.untyped_storage()
        return _Array(value.nbytes, storage.nbytes(), storage._cdata, value.device.type)
    if type(value).__name__ == "ndarray":
        base = value.base if type(value.base) is type(value) else value
        whole = _array(base.base) if type(base.base) is torch.Tensor else None
        return (
            whole._replace(size=value.nbytes)
            if whole
            else _Array(value.nbytes, base.nbytes, id(base))
        )
    return None
