"""Searches the heap for what keeps some memory alive.

The search stalls the job, so it has a deadline. When time runs out, it reports only as much as it
has found.
"""

import gc
import itertools
import time
import types
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from ...tracking import safe_inspect
from ...tracking.live_storages import address_of

_SEARCH_SECONDS = 2.0
_MAX_HOPS = 6

# A shorter container is taken for one leaked record, and not for the collection of them.
_MIN_COLLECTION_ITEMS = 4

_CONTAINERS = frozenset({list, dict, deque, set})


class Referrer(NamedTuple):
    """What keeps memory alive, in words. `bounded` is true for a deque with a `maxlen`."""

    description: str = ""
    in_graph: bool = False
    bounded: bool = False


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


def of_storages(addresses: set[int]) -> Referrer:
    """Describe what refers to a tensor on one of these storages."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    tensors = live_tensors()
    found = [
        t
        for t in itertools.takewhile(lambda _: time.monotonic() < deadline, tensors)
        if address_of(t) in addresses
    ]
    del tensors
    if not found:
        return (
            Referrer("an autograd graph", in_graph=True)
            if time.monotonic() < deadline
            else Referrer()
        )
    in_graph = found[0].requires_grad and not found[0]._is_view() and not found[0].is_leaf
    del found[1:]
    return _follow_referrers(found, deadline)._replace(in_graph=in_graph)


def of_host_memory() -> Referrer:
    """Describe the container that holds the most bytes in arrays, byte strings or tensors."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    # A dictionary of numbers and arrays is not tracked, and shows only as a referent.
    tracked = _objects_of(_with_subclasses(object) - _with_subclasses(tuple))
    referents = itertools.chain.from_iterable(map(gc.get_referents, tracked))
    large = (r for r in referents if type(r) in _CONTAINERS and len(r) >= _MIN_COLLECTION_ITEMS)
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, large)
    collections = [r for r in tracked if type(r) in _CONTAINERS and len(r) >= _MIN_COLLECTION_ITEMS]
    found = [max(itertools.chain(collections, in_time), key=_estimated_bytes, default=None)]
    tracked.clear()  # it holds itself, and would keep everything until the next collection
    del tracked, referents, large, in_time, collections
    return (
        _follow_referrers(found, deadline)
        if found[0] and _estimated_bytes(found[0])
        else Referrer()
    )


def _estimated_bytes(container: Any) -> int:
    """Estimate a container's size as its length times the size of its newest item."""
    try:
        items = container.values() if type(container) is dict else container
        newest = next(iter(items) if type(container) is set else reversed(items))
    except (RuntimeError, StopIteration):  # another thread is changing it
        return 0
    parts = newest[:8] if type(newest) in (tuple, list) else [newest]
    return len(container) * sum(map(_bytes_in, parts))


def _bytes_in(value: Any) -> int:
    if type(value) in (bytes, bytearray):
        return len(value)
    is_array = type(value) is torch.Tensor or type(value).__name__ == "ndarray"
    return int(value.nbytes) if is_array and not getattr(value, "is_sparse", False) else 0


def _follow_referrers(chain: list[Any], deadline: float) -> Referrer:
    """Extend a chain of referrers until it has passed a collection and reached a name."""
    collection = chain[0] if _is_collection(chain[0]) else None
    while len(chain) <= _MAX_HOPS and time.monotonic() < deadline:
        referrers = [
            r
            for r in gc.get_referrers(chain[-1])
            if r is not chain and not safe_inspect.is_a(r, (types.FrameType, types.CellType))
        ]
        unvisited = [r for r in referrers if id(r) not in map(id, chain)]
        if not unvisited:
            if referrers and collection is None:
                off = "" if gc.isenabled() else ", and the garbage collector is disabled"
                return Referrer(f"a reference cycle through {_class_names(chain)}{off}")
            if not referrers and collection is not None:
                # The collector does not show running frames, so only a local can be holding it.
                return _describe(collection, "a local variable")
            break
        parent = next(filter(_is_collection, unvisited), unvisited[0])
        if collection is not None and (name := _name_in(parent, chain[-1])):
            return _describe(collection, name)
        collection = parent if collection is None and _is_collection(parent) else collection
        chain.append(parent)
        del referrers, unvisited
    if collection is None:
        return Referrer(f"objects of {_class_names(chain)}" if _class_names(chain) else "")
    return _describe(collection)


def _is_collection(value: Any) -> bool:
    if not safe_inspect.is_a(value, tuple(_CONTAINERS)) or len(value) < _MIN_COLLECTION_ITEMS:
        return False
    # A dictionary whose keys are identifiers is a namespace, and not a collection of leaked items.
    return not safe_inspect.is_a(value, dict) or not all(
        type(key) is str and key.isidentifier()
        for key in itertools.islice(value, _MIN_COLLECTION_ITEMS)
    )


def _describe(collection: Any, owner: str = "") -> Referrer:
    what = f"a {type(collection).__name__} of {len(collection):,} items"
    is_bounded = type(collection) is deque and collection.maxlen is not None
    return Referrer(f"{what} in {owner}" if owner else what, bounded=is_bounded)


def _name_in(parent: Any, child: Any) -> str:
    """Return in words the name under which `parent` holds `child`, or "" if it has none."""
    if type(parent) is itertools.cycle:
        return "itertools.cycle"
    fields = parent if type(parent) is dict else safe_inspect.attributes(parent)
    name = next((key for key, value in list(fields.items()) if value is child), None)
    if type(name) is not str:
        return ""
    if "__name__" in fields:
        return f"the global variable `{name}`"
    owners = gc.get_referrers(parent) if type(parent) is dict else [parent]
    classes = (type(o).__name__ for o in owners if getattr(type(o), "__dictoffset__", 0))
    owner = next((f" of {cls}" for cls in classes), "")
    return f"the attribute `{name}`{owner}"


def _class_names(chain: list[Any]) -> str:
    classes = (type(link) for link in chain[1:] if type(link).__module__ != "builtins")
    return " and ".join(dict.fromkeys(cls.__name__ for cls in classes))
