"""The public `graph_module`. Importing this module needs no torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace

if TYPE_CHECKING:
    from torch.fx import GraphModule


def graph_module(
    trace: Trace, *, rank: int | None = None, step: int | None = None
) -> "GraphModule":
    """Return an op window, by default the failing one, as a module that runs on meta tensors.

    The module takes no arguments, and raises where the recorded failure reproduces. This function
    raises `TracerecError` without torch, or if no window covers the step.
    """
    if find_spec("torch") is None:
        raise TracerecError(
            "a window's graph needs torch; `pip install torch` (a CPU build will do)"
        )
    from . import interpreter

    return interpreter.graph_module(trace, rank=rank, step=step)
