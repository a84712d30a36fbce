"""What the replay of a captured step found. None of it needs torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..reexecute.outcome import Result
from ..state.definitions import Stack


class Source(NamedTuple):
    """An op of the graph, or a saved value with its `role`."""

    name: str
    module: str = ""
    stack: Stack = ()
    role: str = ""


class Range(NamedTuple):
    """A tensor's lowest and highest finite elements, and how many are not finite."""

    shape: tuple[int, ...]
    dtype: str
    low: float | None
    high: float | None
    nans: int
    infinities: int


@dataclass
class Origin:
    """Where a non-finite value was made, or an exception raised.

    `rows` are the affected positions of the first dimension of the result, which has `shape`. If
    the inputs had infinities that the job put there itself, `mask` is the op that did.
    """

    source: Source
    inputs: list[Range]
    shape: tuple[int, ...] = ()
    rows: list[int] = field(default_factory=list)
    in_backward: bool = False
    mask: Source | None = None


class Row(NamedTuple):
    """A row of the batch, and its share of the loss."""

    position: int
    share: float


@dataclass
class Outcome:
    """`reason` says why a step did not reproduce. `script` is its source, if one was asked for."""

    rank: int
    result: Result = Result.NOT_REPRODUCED
    reason: str = ""
    ops: int = 0
    loss: float | None = None
    error: str = ""
    origin: Origin | None = None
    rows: list[Row] | None = None  # if the loss can be split by rows
    batch_size: int = 0
    largest_gradient: tuple[str, float] | None = None  # a weight, and its share
    notes: list[str] = field(default_factory=list)
    script: str = ""
