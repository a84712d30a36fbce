"""The way from Python to a window's graph. Importing it needs no torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace

if TYPE_CHECKING:
    from torch.fx import GraphModule


def graph_module(
    trace: Trace, *, rank: int | None = None, step: int | None = None
) -> "GraphModule":
    """An op window, by default the failing one, as a module that runs on meta tensors.

    It takes no arguments, and raises where the recorded failure reproduces. Raises `TracerecError`
    without torch, or if no window covers the step.
    """
    if find_spec("torch") is None:
        raise TracerecError(
            "a window's graph needs torch; `pip install torch` (a CPU build will do)"
        )
    from . import interpreter

    return interpreter.graph_module(trace, rank=rank, step=step)
