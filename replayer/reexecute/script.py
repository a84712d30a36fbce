"""Writes a graph as a script that needs neither the job's code nor tracerec.

It is written from the graph alone. A window's holds no text from the trace, and a capture's only
the names of its files and tensors, which are written as string literals.
"""

import inspect
import math
import operator
from types import ModuleType
from typing import Any

import torch
from torch import fx

from . import runtime
from .outcome import SCRIPT_START

_HEAD = f'''{SCRIPT_START}

It runs on {{needs}}. With torch {{version}} it {{result}}.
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

_FAILS = "fails as the job did,\nat the marked line"


def render(module: fx.GraphModule, fails: bool) -> str:
    """Return a window's script. If `fails` is true, its last statement is marked as failing."""
    calls = _calls(module.graph)
    needs = "meta tensors, so it needs no GPU and no data"
    return _source(calls, runtime, needs, calls[-1] if fails else None)


def render_captured(graph: fx.Graph, support: ModuleType, failing: fx.Node | None) -> str:
    """Return a captured step's script, which calls the functions of `support`."""
    return _source(_calls(graph), support, "a CPU, with a capture's values", failing)


def _calls(graph: fx.Graph) -> list[fx.Node]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    while calls and calls[-1].target is torch._C._set_grad_enabled:
        calls.pop()
    return calls


def _source(calls: list[fx.Node], support: ModuleType, needs: str, failing: fx.Node | None) -> str:
    lines = [f"    {_statement(node)}{'  # fails here' * (node is failing)}\n" for node in calls]
    result = "runs clean" if failing is None else _FAILS
    head = _HEAD.format(needs=needs, version=torch.__version__, result=result)
    return "".join([head, inspect.getsource(support).partition("\n")[2], _MAIN, *lines, _FOOT])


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
    if target is torch.set_rng_state:
        return "torch.set_rng_state"
    return str(target if isinstance(target, torch._ops.OpOverload) else target.__name__)


def _literal(value: Any) -> str:
    if isinstance(value, fx.Node):
        # fx numbers a name from its second use, and the first would hide `tensor` or the like.
        return value.name if value.name.rpartition("_")[2].isdecimal() else f"{value.name}_0"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return f'"{value.type}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)
