"""Has a forward pass inspected when its input is unusually large."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ..core.plans import Reader, argument
from ..core.python_core import Call
from . import safe_inspect
from .planner import Description

# The input is the first few tensors among the arguments, and in the containers that they are.
_MAX_INPUTS = 4
_MAX_DEPTH = 2
_MAX_DICT_LENGTH = 64


class InputSizes:
    """`threshold` is the number of elements above which an input is large. It only rises."""

    def __init__(self) -> None:
        self.threshold = math.inf

    def guard(self, description: Description) -> None:
        """Keep a plan from applying to a large input, by limiting each tensor to its share."""
        if self.threshold == math.inf:
            return
        found = _inputs(description.call, description.read)
        elements = sum(tensor.numel() for _, tensor in found)
        description.is_cacheable &= elements <= self.threshold
        for reader, tensor in found:
            share = int(self.threshold * tensor.numel() / max(elements, 1))
            description.read(reader.then(torch.Tensor.numel, share.__ge__))


def inputs_of(call: Call) -> list[torch.Tensor]:
    return [tensor for _, tensor in input_readers(call)]


def input_readers(call: Call) -> list[tuple[Reader, torch.Tensor]]:
    return _inputs(call, lambda reader: None)


def _inputs(call: Call, guard: Callable[[Reader], Any]) -> list[tuple[Reader, torch.Tensor]]:
    """Return the input tensors with a reader for each, and pass `guard` what those rely on."""
    readers = [argument(position) for position in range(1, len(call.args))][:_MAX_INPUTS]
    readers += [argument(len(call.args), name) for name in call.kwargs][:_MAX_INPUTS]
    found = (pair for reader in readers for pair in _search(call, guard, reader, _MAX_DEPTH))
    return list(islice(found, _MAX_INPUTS))


def _search(
    call: Call, guard: Callable[[Reader], Any], reader: Reader, depth: int
) -> Iterator[tuple[Reader, torch.Tensor]]:
    value = call.read(reader)
    if safe_inspect.is_a(value, torch.Tensor):
        yield reader, value
    elif depth and (members := _members(reader, value)):
        guard(reader.then(type))
        for member in members:
            yield from _search(call, guard, member, depth - 1)


def _members(reader: Reader, value: Any) -> list[Reader]:
    """Return readers for the first items of a container, which run none of the job's code."""
    # A UserDict, such as a tokenizer's output, keeps its items in `data`.
    if safe_inspect.is_a(value, Mapping) and "data" in (fields := safe_inspect.attributes(value)):
        reader, value = reader.then(vars, operator.itemgetter("data")), fields["data"]
    if safe_inspect.is_a(value, dict) and dict.__len__(value) <= _MAX_DICT_LENGTH:
        reader, length = reader.then(dict.values, tuple), dict.__len__(value)
    elif getattr(type(value), "__getitem__", None) in (list.__getitem__, tuple.__getitem__):
        length = len(value)
    else:
        return []
    return [reader.then(n) for n in range(min(length, _MAX_INPUTS))]
