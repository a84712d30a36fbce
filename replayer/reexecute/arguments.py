"""Converts a trace's arguments and tensors into values that are safe to write as code.

Only numbers pass through unchanged. A name is looked up in a fixed table, and the entry replaces
it, so no text from the trace reaches the generated code.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...traces.errors import TracerecError
from ...traces.records import ops

META = torch.device("meta")

# Far beyond any device's memory, and far from overflowing a count of bytes.
_MAX_ELEMENTS = 1 << 48
_MAX_DIMENSIONS = 64

# Each piece of a split is an object in real memory, even on meta.
_MAX_PIECES = 100_000

_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.memory_format) or value is torch.strided
}

# The options that allowed ops take as text.
_STRING_OPTIONS = frozenset(
    "none tanh trunc floor sum prod mean amax amin add multiply left right "  # noqa: SIM905
    "L U reduced complete r same valid".split()
)


class UnusableArguments(Exception):
    """The op cannot be called with its recorded arguments."""


class Layout(NamedTuple):
    """A tensor's shape, strides and dtype, checked and ready to pass to torch."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def layout_of(tensor: ops.Tensor) -> Layout:
    """Return a recorded tensor's layout, after checking it.

    A sparse tensor or a wrapper subclass becomes a dense tensor of the same shape.
    """
    shape, stride, dtype = tensor.shape, tensor.stride, _CONSTANTS.get(tensor.dtype)
    if not isinstance(dtype, torch.dtype):
        raise TracerecError(
            f"the window has a tensor of dtype {tensor.dtype[:40]!r}, which this torch lacks; "
            "install the version that `tracerec info` lists, or copy the trace again"
        )
    is_possible = len(shape) <= _MAX_DIMENSIONS and all(n >= 0 for n in (*shape, *stride))
    extent = sum(size * step for size, step in zip(shape, stride, strict=False))
    if not is_possible or max(extent, math.prod(n or 1 for n in shape)) > _MAX_ELEMENTS:
        raise TracerecError(
            "the window has a tensor of an impossible size, so the trace is damaged or forged; "
            "record it again"
        )
    if len(stride) != len(shape):
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, stride, dtype)


def bind(
    overload: Any, event: ops.Op, tensor: Callable[[int], Any], device: torch.device = META
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an op's positional and keyword arguments, with every device replaced by `device`.

    `tensor` gives the value for a tensor's id. Raises `UnusableArguments` if the recorded arguments
    do not fit the schema, or are not safe to pass.
    """
    parameters = overload._schema.arguments
    by_name = {parameter.name: parameter for parameter in parameters[len(event.arguments) :]}
    if len(event.arguments) > len(parameters) or any(k not in by_name for k, _ in event.keywords):
        raise UnusableArguments
    tensors: list[Any] = []

    def convert(value: Any, nested: bool = False) -> Any:
        match value:
            case None | bool() | int() | float():
                return value
            case str() if value in _STRING_OPTIONS:
                return value
            case ("tensor", int(number)):
                tensors.append(tensor(number))
                return tensors[-1]
            case ("list", *items) if not nested:
                return [convert(item, nested=True) for item in items]
            case ("complex", float(real), float(imaginary)) if math.isfinite(real + imaginary):
                return complex(real, imaginary)
            case ("torch", str(name)) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ("opaque", "Generator"):
                return None
        raise UnusableArguments

    def argument(parameter: Any, value: Any) -> Any:
        if parameter.name == "device":
            return device
        if parameter.name == "pin_memory":
            return False
        # torch takes a plain number for any of these, without checking its range.
        if parameter.name in ("dtype", "layout", "memory_format") and isinstance(value, int):
            raise UnusableArguments
        return convert(value)

    args = tuple(map(argument, parameters, event.arguments))
    kwargs = {by_name[k].name: argument(by_name[k], value) for k, value in event.keywords}
    # Not every foreach kernel checks that its lists are of one length before it indexes them.
    lengths = {len(value) for value in (*args, *kwargs.values()) if isinstance(value, list)}
    if overload.__name__.startswith("_foreach_") and len(lengths) > 1:
        raise UnusableArguments
    if "device" in by_name:
        kwargs["device"] = device
    elif not tensors:  # it would compute on the CPU, whatever the device
        raise UnusableArguments
    return args, kwargs


def check_pieces(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise `UnusableArguments` if an op would split a tensor into absurdly many views."""
    name = overload.overloadpacket.__name__
    if name not in ("split", "unsafe_split", "unbind"):
        return
    given = dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs
    whole, axis, size = given.get("self"), given.get("dim", 0), given.get("split_size", 1)
    if not isinstance(whole, torch.Tensor) or not isinstance(axis, int):
        raise UnusableArguments
    if isinstance(size, list) and len(size) == 1:
        size = size[0]
    is_counted = isinstance(size, int) and -whole.dim() <= axis < whole.dim()
    if is_counted and whole.shape[axis] > _MAX_PIECES * max(size, 1):
        raise UnusableArguments
