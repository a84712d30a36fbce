"""Builds a window's GraphModule, and runs it."""

from typing import Any

import torch
from torch import fx

from ...traces.sources.trace import Trace
from ..state.op_window import BackwardPass
from ..state.ops import Op
from . import allowed_ops
from .builder import Built, build, isolated
from .outcome import Outcome, Result, beyond_meta, overwriter
from .select_window import SelectedWindow, select_window


class WindowModule(fx.GraphModule):
    """Its graph switches grad mode, which must not outlast a call that raises."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return super().__call__(*args, **kwargs)


def graph_module(
    trace: Trace, *, rank: int | None = None, step: int | None = None
) -> fx.GraphModule:
    """An op window as a module that takes no arguments, and raises where the failure reproduces."""
    return _module(build(select_window(trace, rank, step)))


def re_execute(excerpt: SelectedWindow) -> tuple[fx.GraphModule, Outcome]:
    built = build(excerpt)
    module = _module(built)
    interpreter = _Interpreter(module)
    outcome = Outcome(excerpt, Result.NOT_REPRODUCED, built.counts)
    try:
        with isolated():
            interpreter.run()
    except Exception as error:
        outcome.error = error
    if outcome.error is not None and interpreter.node is built.failing:
        outcome.result, outcome.node_op = Result.REPRODUCED, built.node_op
        if isinstance(excerpt.failing, BackwardPass):
            outcome.writer = overwriter(excerpt.failing, built.node_op)
    elif reason := _why_undecided(outcome):
        outcome.reason = reason
    else:
        outcome.result = Result.CLEAN
    return module, outcome


class _Interpreter(fx.Interpreter):
    """Remembers the node that it has come to."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.node: fx.Node | None = None

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        return super().run_node(n)


def _module(built: Built) -> fx.GraphModule:
    return WindowModule(torch.nn.Module(), built.graph, "OpWindow")


def _why_undecided(outcome: Outcome) -> str | None:
    excerpt, tally = outcome.selected, outcome.counts
    failure, failing = excerpt.failure, excerpt.failing
    if outcome.error is not None:
        return f"the replay raised {type(outcome.error).__name__} where the job did not"
    if failure is None:
        if tally.skipped_passes:
            return f"{tally.skipped_passes} of its backward passes cannot run on meta tensors"
        return None if tally.executed else "none of its ops can run on meta tensors"
    if reason := beyond_meta(failure):
        return reason
    if failing is None:
        return "it was raised between ops, by Python code or by a check that precedes an op"
    if isinstance(failing, Op):
        if allowed_ops.resolve(excerpt.operator(failing)) is None:
            return "that op is not one that a replay calls"
        return "meta tensors have no values, and their kernels check less than real ones"
    start = max(0, failure.step - 1)
    advice = f"; `tracerec run --ops {start}:{failure.step + 1}` records more"
    cause = "its cause lies before the window, in values, or in a hook or custom Function"
    return cause if excerpt.window.full and excerpt.steps[0] <= start else cause + advice
