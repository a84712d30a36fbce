"""Reads the attributes of a dataset, and of the objects in it, such as its transforms."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from ...tracking import safe_inspect

_MAX_DEPTH = 4
_MAX_OBJECTS = 256
_MAX_MEMBERS = 16

_PLAIN_TYPES = (bool, int, float, str)

# The methods through which a loader's fetch enters a dataset or a transform.
_FETCH_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


def walk(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dataset and the objects in it, each with its path."""
    pending = [("dataset", dataset, 0)]
    for path, value, depth in pending:
        yield path, value
        if depth < _MAX_DEPTH and len(pending) < _MAX_OBJECTS:
            pending += [(path + step, member, depth + 1) for step, member in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    """Return the items or attributes of a value, each with the suffix that its path gets."""
    if type(value) in (list, tuple):
        return (
            [(f"[{n}]", item) for n, item in enumerate(value)] if len(value) <= _MAX_MEMBERS else []
        )
    return [(f".{name}", member) for name, member in _fields(value)]


def _fields(value: Any) -> list[tuple[str, Any]]:
    is_instance = not safe_inspect.is_a(value, (type, type(dis), torch.Tensor))
    return list(safe_inspect.attributes(value).items())[: 4 * _MAX_MEMBERS] if is_instance else []


def settings(dataset: Any) -> dict[str, Any]:
    """Return the numbers, flags and strings that a fetch reads and does not write, by path."""
    found = {}
    for path, value in walk(dataset):
        plain = {name: each for name, each in _fields(value) if type(each) in _PLAIN_TYPES}
        for name in sorted(plain.keys() & _only_read_by_fetch(type(value))) if plain else ():
            found[f"{path}.{name}"] = plain[name]
    return found


def _only_read_by_fetch(cls: type) -> set[str]:
    names, written = list(_FETCH_METHODS), set()
    for name in names:  # it grows by the attributes that these read, which may be methods
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None)):
            own = method.__code__.co_varnames[:1]
            for load, use in pairwise(dis.get_instructions(method)):
                # One instruction may load two variables.
                loaded = load.argval[-1:] if type(load.argval) is tuple else (load.argval,)
                if not load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) or loaded != own:
                    continue
                if use.opname in ("LOAD_ATTR", "LOAD_METHOD") and use.argval not in names:
                    names.append(use.argval)
            written |= {i.argval for i in dis.get_instructions(method) if i.opname == "STORE_ATTR"}
    return set(names) - written
