"""Searches the heap for what keeps some memory alive.

The search stalls the job, so it has a deadline. When time runs out, it reports only as much as it
has found.
"""

import gc
import itertools
import sys
import time
import types
from collections import deque
from typing import Any, NamedTuple

from ...core.interrupts import OWN_FILES
from ...tracking import safe_inspect
from ...tracking.live_storages import address_of
from . import heap
from .keeping_lines import Name

SEARCH_SECONDS = 2.0
_MAX_HOPS = 6

# Code that uses one of these may hold the dictionary of its own local variables.
_READS_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})


class Referrer(NamedTuple):
    """What keeps memory alive, in words. `bounded` is true for a deque with a `maxlen`.

    `names` lead outwards from the collection or, unless it `has_collection`, from the tensor.
    `view_size` is as in `heap.Contents`.
    """

    description: str = ""
    in_graph: bool = False
    bounded: bool = False
    names: tuple[Name, ...] = ()
    has_collection: bool = False
    view_size: int = 0


def of_storages(addresses: set[int]) -> Referrer:
    """Describe what refers to a tensor on one of these storages."""
    deadline = time.monotonic() + SEARCH_SECONDS
    tensors = heap.live_tensors()
    found = [
        t
        for t in itertools.takewhile(lambda _: time.monotonic() < deadline, tensors)
        if address_of(t) in addresses
    ]
    del tensors
    if not found:
        is_complete = time.monotonic() < deadline
        return Referrer("an autograd graph", in_graph=True) if is_complete else Referrer()
    found = [min(found, key=lambda tensor: tensor.nbytes)]  # a view keeps its base alive
    in_graph = found[0].requires_grad and not found[0]._is_view() and not found[0].is_leaf
    size = found[0].nbytes * (found[0].nbytes < found[0].untyped_storage().nbytes())
    return follow(found, deadline)._replace(in_graph=in_graph, view_size=size)


def follow(chain: list[Any], deadline: float) -> Referrer:
    """Extend a chain of referrers until it has passed a collection and reached a name."""
    start = 0 if _is_collection(chain[0]) else None  # the position of the collection
    names: list[Name] = []
    while len(chain) <= _MAX_HOPS and time.monotonic() < deadline:
        referrers = _referrers_of_last(chain)
        unvisited = [r for r in referrers if id(r) not in map(id, chain)]
        if not unvisited:
            if referrers and start is None:
                off = "" if gc.isenabled() else ", and the garbage collector is disabled"
                description = f"a reference cycle through {_class_names(chain)}{off}"
                return Referrer(description, names=tuple(names[:1]))
            if not referrers and start is not None:
                # The collector does not show running frames, so only a local can be holding it.
                names = _local_names(chain[-1])
                named = f"the local variable `{names[0].text}`" if names else "a local variable"
                return _describe(chain[start], named, names)
            break
        chain.append(next(filter(_is_collection, unvisited), unvisited[0]))
        del referrers, unvisited
        if start is not None and type(chain[-1]) is itertools.cycle:
            return _describe(chain[start], "itertools.cycle", [])
        # Reading an instance's attributes gives it a dictionary, which is one more hop.
        if (start is not None or len(chain) == 2) and (name := _name_of_previous(chain)):
            if start is not None:
                return _describe(chain[start], _in_words(name), [name, *_owners_names(chain, name)])
            names.append(name)
        if start is None and _is_collection(chain[-1]):
            start = len(chain) - 1
    if start is None:
        description = f"objects of {_class_names(chain)}" if _class_names(chain) else ""
        return Referrer(description, names=tuple(names[:1]))
    return _describe(chain[start], "", [])


def _referrers_of_last(chain: list[Any]) -> list[Any]:
    hidden = (types.FrameType, types.CellType)
    found = gc.get_referrers(chain[-1])
    return [r for r in found if r is not chain and not safe_inspect.is_a(r, hidden)]


def _is_collection(value: Any) -> bool:
    is_container = safe_inspect.is_a(value, tuple(heap.CONTAINERS))
    if not is_container or len(value) < heap.MIN_COLLECTION_ITEMS:
        return False
    # A dictionary whose keys are identifiers is a namespace, and not a collection of leaked items.
    return not safe_inspect.is_a(value, dict) or not all(
        type(key) is str and key.isidentifier()
        for key in itertools.islice(value, heap.MIN_COLLECTION_ITEMS)
    )


def _describe(collection: Any, owner: str, names: list[Name]) -> Referrer:
    what = f"a {type(collection).__name__} of {len(collection):,} items"
    return Referrer(
        f"{what} in {owner}" if owner else what,
        bounded=type(collection) is deque and collection.maxlen is not None,
        names=tuple(names),
        has_collection=True,
    )


def _in_words(name: Name) -> str:
    if name.is_attribute:
        return f"the attribute `{name.text}` of {name.scope}"
    return f"the global variable `{name.text}`"


def _name_of_previous(chain: list[Any]) -> Name | None:
    """Return the name under which the chain's last object holds the one before it.

    If the last is an instance's dictionary, the instance is appended.
    """
    fields = chain[-1] if type(chain[-1]) is dict else safe_inspect.attributes(chain[-1])
    text = next((key for key, value in list(fields.items()) if value is chain[-2]), None)
    if type(text) is not str:
        return None
    if "__name__" in fields:
        return Name(text, str(fields.get("__file__")))
    if fields is chain[-1]:
        owners = [r for r in _referrers_of_last(chain) if safe_inspect.attributes(r) is fields]
        if not owners:
            return None
        chain.append(owners[0])
    return Name(text, "", type(chain[-1]).__name__, is_attribute=True)


def _owners_names(chain: list[Any], name: Name) -> list[Name]:
    """Return a name of the object that has this attribute, since a library may store into it."""
    if not name.is_attribute:
        return []
    found = _local_names(chain[-1])
    for referrer in () if found else _referrers_of_last(chain):
        if outer := _name_of_previous([chain[-1], referrer]):
            found.append(outer)
    return [each._replace(holds_container=False) for each in found[:1]]


def _local_names(value: Any) -> list[Name]:
    """Return the local variables of this thread's functions that hold a value, innermost first."""
    found: list[Name] = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and sys.gettrace() is None:
        code = frame.f_code
        is_function = bool(code.co_flags & 1)  # CO_OPTIMIZED
        is_safe = is_function and _READS_LOCALS.isdisjoint(code.co_names)
        if is_safe and not code.co_filename.startswith(OWN_FILES):
            variables = frame.f_locals
            texts = [text for text, held in variables.items() if held is value]
            found += [Name(text, code.co_filename, code.co_name) for text in texts]
            if type(variables) is dict:  # before Python 3.13, a copy that the frame would keep
                variables.clear()
        frame = frame.f_back
    return found


def _class_names(chain: list[Any]) -> str:
    classes = (type(link) for link in chain[1:] if type(link).__module__ != "builtins")
    return " and ".join(dict.fromkeys(cls.__name__ for cls in classes))
