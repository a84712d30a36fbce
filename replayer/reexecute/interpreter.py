"""Builds a window's GraphModule, and runs it."""

from typing import Any

import torch
from torch import fx

from ...traces.sources.trace import Trace
from ..state.op_window import BackwardPass
from ..state.ops import Op
from . import allowed_ops
from .builder import BuiltGraph, build, isolated
from .outcome import Outcome, Result, beyond_meta, overwriter
from .select_window import SelectedWindow, select_window


class WindowModule(fx.GraphModule):
    """A window's graph as a module that restores grad mode.

    The graph switches grad mode as the job did, which must not outlast a call that raises.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return super().__call__(*args, **kwargs)


def graph_module(
    trace: Trace, *, rank: int | None = None, step: int | None = None
) -> fx.GraphModule:
    """Return an op window as a module that raises where the failure reproduces."""
    return _module(build(select_window(trace, rank, step)))


def re_execute(selected: SelectedWindow) -> tuple[fx.GraphModule, Outcome]:
    """Build a window's module and run it, and return the module and the outcome."""
    built = build(selected)
    module = _module(built)
    interpreter = _Interpreter(module)
    outcome = Outcome(selected, Result.NOT_REPRODUCED, built.counts)
    try:
        with isolated():
            interpreter.run()
    except Exception as error:
        outcome.error = error
    if outcome.error is not None and interpreter.node is built.failing:
        outcome.result, outcome.node_op = Result.REPRODUCED, built.node_op
        if isinstance(selected.failing, BackwardPass):
            outcome.writer = overwriter(selected.failing, built.node_op)
    elif reason := _why_undecided(outcome):
        outcome.reason = reason
    else:
        outcome.result = Result.CLEAN
    return module, outcome


class _Interpreter(fx.Interpreter):
    """An interpreter that records the current node, to tell which one raised."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.node: fx.Node | None = None

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        return super().run_node(n)


def _module(built: BuiltGraph) -> fx.GraphModule:
    return WindowModule(torch.nn.Module(), built.graph, "OpWindow")


def _why_undecided(outcome: Outcome) -> str | None:
    """Explain why the window neither ran clean nor reproduced its failure. None if it ran clean."""
    selected, counts = outcome.selected, outcome.counts
    failure, failing = selected.failure, selected.failing
    if outcome.error is not None:
        return f"the replay raised {type(outcome.error).__name__} where the job did not"
    if failure is None:
        if counts.skipped_passes:
            return f"{counts.skipped_passes} of its backward passes cannot run on meta tensors"
        return None if counts.executed else "none of its ops can run on meta tensors"
    if reason := beyond_meta(failure):
        return reason
    if failing is None:
        return "it was raised between ops, by Python code or by a check that precedes an op"
    if isinstance(failing, Op):
        if allowed_ops.resolve(selected.operator(failing)) is None:
            return "that op is not one that a replay calls"
        return "meta tensors have no values, and their kernels check less than real ones"
    start = max(0, failure.step - 1)
    advice = f"; `tracerec run --ops {start}:{failure.step + 1}` records more"
    cause = "its cause lies before the window, in values, or in a hook or custom Function"
    return cause if selected.window.full and selected.steps[0] <= start else cause + advice
