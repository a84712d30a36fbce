"""Capture records describe a step that `tracerec run --capture` saved with its values.

A trace holds only `Captured`. The others are the rows of the graph in a capture's own file, along
with `Tensor`, `Op`, `OpResult`, `OpFailure` and `Roots`. Their stacks and operators are defined in
the trace. There an `inferred` op is one that ran inside a custom autograd Function.
"""

from typing import Final, NamedTuple

from .kinds import kind

# Why a step was captured. A replay prefers them in this order.
NON_FINITE_LOSS: Final = "a non-finite loss"
NON_FINITE_GRADIENT: Final = "a non-finite gradient"
EXCEPTION: Final = "the job's failure"
LOSS_SPIKE: Final = "a spike in the loss"
NORM_SPIKE: Final = "a spike in the gradient norm"
REQUESTED: Final = "--capture-step"
REASONS: Final = (
    NON_FINITE_LOSS,
    NON_FINITE_GRADIENT,
    EXCEPTION,
    LOSS_SPIKE,
    NORM_SPIKE,
    REQUESTED,
)

SPIKES: Final = (LOSS_SPIKE, NORM_SPIKE)

# These count as one kind. A process captures only the first step of each kind.
KINDS: Final = {NON_FINITE_GRADIENT: NON_FINITE_LOSS, NORM_SPIKE: LOSS_SPIKE}

# What a value is.
WEIGHT: Final = "weight"
BUFFER: Final = "buffer"  # or any other tensor that a module holds
INPUT: Final = "input"
GENERATOR: Final = "generator"  # the state of the host's, from this row on
DEVICE_GENERATOR: Final = "device generator"

# The name of the tensor of bytes that holds the graph's rows.
GRAPH: Final = "tracerec.graph"


@kind(158)
class Captured(NamedTuple):
    """The current step was saved, in a file with this CRC-32 and this `size` in bytes.

    If there is a `problem`, it was not. `loss` is the value that backward ran on. `is_reused` means
    that a forward's ops are those of an earlier step, since its calls had kept repeating them.
    """

    reason: str
    loss: float | None
    checksum: int
    size: int
    is_reused: bool
    problem: str = ""


@kind(159)
class CapturedValue(NamedTuple):
    """The contents of a `Tensor` are in the file, under `name`.

    For a weight that is sharded along `dimension`, the files of `ranks` have its parts.
    """

    tensor: int
    name: str
    role: str
    requires_grad: bool = False
    ranks: tuple[int, ...] = ()
    dimension: int = 0


@kind(160)
class CapturedAlias(NamedTuple):
    """From here on, the id `tensor` stands for the same as `source`."""

    tensor: int
    source: int


def file_name(step: int, rank: int, checksum: int) -> str:
    return f"step-{step}.rank-{rank}.{checksum:08x}.safetensors"
