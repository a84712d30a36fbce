"""Finds the ops on the way to a loss whose derivative is zero for any input."""

import math

from ..state.op_window import Window
from ..state.ops import Op

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide"})
_SOFTMAXES = ("_softmax", "_log_softmax")


def find(window: Window) -> list[Op]:
    """Return them in order. Only the paths along which a gradient flows are searched."""
    pending = [use for backward in window.passes for use in backward.roots]
    reached: set[Op] = set()
    while pending:
        if (use := pending.pop()).attached:
            new = [op for op in use.sources if op not in reached]
            reached.update(new)
            # A custom Function runs its ops without a graph, and has a backward of its own.
            pending += [each for op in new for each in op.inputs]
    flat = (op for op in reached if op.reads_attached and op.event.grad_enabled and describe(op))
    return sorted(flat, key=lambda op: op.number)


def describe(op: Op) -> str:
    """Say why no gradient passes this op, or return "" if one may."""
    name, arguments = op.name.removesuffix("_"), op.event.arguments
    shape = op.inputs[0].tensor.shape if op.inputs else ()
    if name in _STEP_FUNCTIONS:
        return f"{name} has a derivative of zero"
    if name in _SOFTMAXES and len(arguments) > 1 and type(axis := arguments[1]) is int:
        is_single = -len(shape) <= axis < len(shape) and shape[axis] == 1
        return "a softmax over one element is constant" if is_single else ""
    if name == "native_layer_norm" and len(arguments) > 1 and arguments[1] == ("list", 1):
        return "a layer norm over one element is constant"
    return "the value is multiplied by 0" if is_weight_of_zero(op) else ""


def is_weight_of_zero(op: Op) -> bool:
    numbers = [each for each in op.event.arguments if type(each) in (int, float)]
    return op.name.removesuffix("_") == "mul" and math.prod(numbers) == 0
