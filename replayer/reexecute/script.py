"""Writes a window's graph as a script that needs only torch.

It is written from the graph alone, which holds no text from the trace.
"""

import inspect
import math
import operator
from typing import Any

import torch
from torch import fx

from . import runtime

FIRST_LINE = '"""An op window of a PyTorch job, exported by tracerec.'

_HEAD = f'''{FIRST_LINE}

It runs on meta tensors, so it needs no GPU and no data. With torch {{version}} it {{result}}.
"""
'''
_MAIN = """

def main() -> None:
    aten = torch.ops.aten
"""
_FOOT = """

if __name__ == "__main__":
    main()
    print("ran clean")
"""


def render(module: fx.GraphModule, fails: bool) -> str:
    """Return the script's source. If `fails` is true, its last statement is marked as failing."""
    result = "fails as the job did,\nat the marked line" if fails else "runs clean"
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    while calls and calls[-1].target is torch._C._set_grad_enabled:
        calls.pop()
    lines = [f"    {_statement(node)}\n" for node in calls]
    if fails:
        lines[-1] = f"{lines[-1].rstrip()}  # fails here\n"
    support = inspect.getsource(runtime).partition("\n")[2]
    head = _HEAD.format(version=torch.__version__, result=result)
    return "".join([head, support, _MAIN, *lines, _FOOT])


def _statement(node: fx.Node) -> str:
    if node.target is operator.getitem:
        call = f"{_literal(node.args[0])}[{_literal(node.args[1])}]"
    else:
        keywords = (f"{name}={_literal(value)}" for name, value in node.kwargs.items())
        call = f"{_callee(node.target)}({', '.join([*map(_literal, node.args), *keywords])})"
    return f"{_literal(node)} = {call}" if node.users else call


def _callee(target: Any) -> str:
    if target is torch._C._set_grad_enabled:
        return "torch.set_grad_enabled"
    return str(target if isinstance(target, torch._ops.OpOverload) else target.__name__)


def _literal(value: Any) -> str:
    if isinstance(value, fx.Node):
        # fx numbers a name from its second use, and the first would hide `tensor` or the like.
        return value.name if value.name.rpartition("_")[2].isdecimal() else f"{value.name}_0"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return '"meta"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)
