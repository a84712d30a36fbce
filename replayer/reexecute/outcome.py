"""The outcome of re-executing a window, and the tests of whether an error is the recorded one."""

import enum
import re
from collections import Counter
from dataclasses import dataclass, field

from ..state.calls import Failure
from ..state.op_window import BackwardPass
from ..state.ops import Op
from ..torch_errors import Phrase
from .select_window import SelectedWindow, involves_peers

# The first line of an exported script, by which a later export knows that it may overwrite it.
SCRIPT_START = '"""An op window of a PyTorch job, exported by tracerec.'

_AUTOGRAD_CHECKS = (Phrase.OVERWRITTEN, Phrase.FREED_GRAPH, Phrase.NO_GRAPH)


# The failures that cannot happen on meta tensors, by torch's message, and why not.
_BEYOND_META = {
    Phrase.OUT_OF_MEMORY: "meta tensors take no memory",
    Phrase.DEVICE_FAILED: "meta tensors have no real device",
    Phrase.DEVICE_MISUSED: "meta tensors have no real device",
    Phrase.BAD_VALUE: "it depends on values, which a trace does not hold",
}
_NO_META_KERNEL = re.compile(r"\bmeta\b|data-dependent|data-independent", re.IGNORECASE)


class Result(enum.Enum):
    """Whether a window ran without error, raised the recorded failure, or did neither."""

    CLEAN = "clean"
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not_reproduced"


@dataclass
class OpCounts:
    """How many ops and backward passes could run. `substituted` and `adjusted` count by operator.

    An op is substituted if it did not run, and took its recorded outputs. It is adjusted if it ran,
    but some output had to be given its recorded shape or dtype.
    """

    executed: int = 0
    substituted: Counter[str] = field(default_factory=Counter)
    adjusted: Counter[str] = field(default_factory=Counter)
    backward_passes: int = 0
    skipped_passes: int = 0
    caught: int = 0  # actions left out, since they raised and the job went on


@dataclass
class Outcome:
    """The result of re-executing a window.

    `error` is what the replay raised, and `reason` says why a failure did not reproduce. When a
    backward fails, `node_op` made the autograd node that raised, and `writer` had overwritten what
    that node saved.
    """

    selected: SelectedWindow
    result: Result
    counts: OpCounts
    error: Exception | None = None
    reason: str = ""
    node_op: Op | None = None
    writer: Op | None = None


def is_autograd_check(error: Exception) -> bool:
    """Whether an error comes from one of autograd's own checks, and not from a kernel."""
    return any(check.search(str(error)) for check in _AUTOGRAD_CHECKS)


def is_about_freed_graph(failure: Failure | None) -> bool:
    return failure is not None and Phrase.FREED_GRAPH.is_in(failure)


def beyond_meta(failure: Failure) -> str | None:
    """Explain why no replay can show this failure, if its message tells."""
    if involves_peers(failure):
        return "it came of communicating with other ranks, which a replay never does"
    return next(
        (why for phrase, why in _BEYOND_META.items() if phrase.search(failure.message)), None
    )


def is_same_op_failure(failure: Failure, error: Exception) -> bool:
    """Whether an error on meta reproduces the failure that the job had at the same op.

    Meta kernels word their checks differently, so messages are not compared. Any error counts,
    unless it only says that meta is unsupported.
    """
    lacks_meta_kernel = isinstance(error, NotImplementedError) or _NO_META_KERNEL.search(str(error))
    return not lacks_meta_kernel and beyond_meta(failure) is None


def is_same_backward_failure(backward: BackwardPass, error: Exception, node_op: Op | None) -> bool:
    """Whether an error on meta reproduces the failure of this backward."""
    if backward.call.failure is None:
        return False
    recorded, replayed = backward.call.failure.message, str(error)
    if Phrase.OVERWRITTEN.search(recorded) and Phrase.OVERWRITTEN.search(replayed):
        recorded_tensor, replayed_tensor = map(
            Phrase.OVERWRITTEN_TENSOR.search, (recorded, replayed)
        )
        if recorded_tensor is None or replayed_tensor is None:
            return False
        same_shape = recorded_tensor[1] == replayed_tensor[1]
        same_producer = recorded_tensor[2] == replayed_tensor[2]
        savers = {saved.op for saved in backward.saved if saved.outdated}
        same_saver = node_op is not None and node_op.number in savers
        return same_shape and (same_producer or same_saver)
    if any(check.search(recorded) and check.search(replayed) for check in _AUTOGRAD_CHECKS):
        return True
    return bool(replayed) and recorded.partition("\n")[0] == replayed.partition("\n")[0]


def overwriter(backward: BackwardPass, node_op: Op | None) -> Op | None:
    """Return the first op that wrote to a tensor which `node_op` had saved for backward."""
    window = backward.window
    if window is None or node_op is None:
        return None
    for saved in backward.saved:
        if saved.outdated and saved.op == node_op.number and saved.tensor in window.tensors:
            writers = window.writers(window.tensors[saved.tensor])
            return next((op for op in writers if op.number > node_op.number), None)
    return None
