"""Inspects the job's objects without keeping them alive or running their code."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

import torch

from ...traces.records.kinds import Settings
from ..torch_compat import has_storage, is_functorch_wrapper

_Entry = TypeVar("_Entry")

_MAX_INTEGER = 2**63 - 1
_MAX_SETTINGS = 24

# A search for tensors ends after this many other items in a row, however large the value is.
_MAX_OTHER_ITEMS = 1024

# A longer list that starts with a number is data, such as a sentence's tokens.
_MAX_MIXED_LENGTH = 8


class IdentityMap(Generic[_Entry]):
    """A weak-key dictionary that compares by identity, since the job may redefine equality."""

    def __init__(self, on_death: Callable[[_Entry], None] | None = None) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _Entry]] = {}
        self._on_death = on_death

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, obj: object) -> _Entry | None:
        found = self._entries.get(id(obj))
        return found[1] if found is not None else None

    def add(self, obj: object, entry: _Entry) -> _Entry:
        key, entries, on_death = id(obj), self._entries, self._on_death

        def on_collected(_: object) -> None:
            entries.pop(key, None)
            assert on_death is not None
            on_death(entry)

        if type(obj).__weakrefoffset__:
            # Prefer a C callback: a signal handler's exception would be lost inside a Python one.
            callback = on_collected if on_death else functools.partial(entries.pop, key)
            entries[key] = (weakref.ref(obj, callback), entry)
        return entry

    def items(self) -> list[tuple[Any, _Entry]]:
        entries = self._entries.copy().values()
        return [(living, entry) for ref, entry in entries if (living := ref()) is not None]


def is_a(value: object, cls: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, but never asks a proxy or a lazy object for its `__class__`."""
    return issubclass(type(value), cls)


def attributes(obj: object) -> dict[str, Any]:
    return getattr(obj, "__dict__", {})


def comes_from_torch(obj: object, method: str) -> bool:
    """Return whether an object has this method from `torch.optim`, through any subclass."""
    function = inspect.getattr_static(type(obj), method, None)
    return inspect.isfunction(function) and str(function.__module__).startswith("torch.optim.")


def settings(values: Mapping[str, Any]) -> Settings:
    """Return the public numbers and flags among some attributes or hyperparameters."""
    plain = [
        (name, value)
        for name, value in values.items()
        if type(name) is str and not name.startswith("_") and is_plain_number(value)
    ]
    return tuple(plain[:_MAX_SETTINGS])


def is_plain_number(value: object) -> bool:
    if type(value) is int:
        return abs(value) <= _MAX_INTEGER
    return type(value) in (bool, float)


def integer(value: Any) -> int | None:
    return value if type(value) is int and is_plain_number(value) else None


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape, with -1 for a ragged or symbolic dimension."""
    try:
        return tuple([size if type(size) is int else -1 for size in tensor.shape])
    except RuntimeError:  # nested, or not yet initialised
        return ()


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_distributed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a `DTensor`, without importing that class."""
    return type(tensor).__name__ == "DTensor"


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Return False for sparse and nested tensors, and those that wrap other tensors."""
    return (
        has_storage(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not is_functorch_wrapper(tensor)
    )


def tensors_in(value: Any, limit: int, depth: int = 3) -> list[torch.Tensor]:
    """Return the first `limit` tensors in nested lists, tuples and dictionaries."""
    found: list[torch.Tensor] = []
    others = 0
    for item in nested_items(value, limit, depth):
        if issubclass(type(item), torch.Tensor):
            found.append(item)
            others = 0
        else:
            others += 1
        if len(found) >= limit or others >= _MAX_OTHER_ITEMS:
            break
    return found


def nested_items(value: Any, limit: int, depth: int) -> Iterator[Any]:
    """Yield a value and, if it is a container, its first `limit` items and theirs."""
    yield value
    if not depth or is_a(value, torch.Tensor):
        return
    if is_a(value, dict):
        items: Any = dict.values(value)
    elif is_a(value, (list, tuple)):
        sequence: Any = list if is_a(value, list) else tuple
        is_data = sequence.__len__(value) > _MAX_MIXED_LENGTH and is_plain_number(
            sequence.__getitem__(value, 0)
        )
        items = () if is_data else sequence.__iter__(value)
    else:
        # A UserDict, such as a tokenizer's output, keeps its items in `data`.
        data = attributes(value).get("data") if is_a(value, Mapping) else None
        items = [] if data is None else [data]
    for item in islice(items, limit):
        yield from nested_items(item, limit, depth - 1)
