"""Autograd graphs."""

from typing import NamedTuple

from ..kinds import kind


@kind(45)
class Graph(NamedTuple):
    """The graph was walked. Of its leaves, `weights` are parameters and `others` are not."""

    nodes: int
    parameters: int
    weights: int
    others: int


@kind(46)
class SavedTensor(NamedTuple):
    """A tensor that a node saved, and that something has since happened to.

    `stack` is the op that made the node if a window saw it, and otherwise the nearest forward.
    `stepped` lists the optimizers that hold `parameter` and stepped after the node was made.
    `op` and `tensor` place it in the open window. `outdated` is torch's own version check.
    """

    node: str
    stack: int
    shape: tuple[int, ...]
    parameter: int | None = None
    stepped: tuple[int, ...] = ()
    op: int | None = None
    tensor: int | None = None
    outdated: bool = False
    non_finite: bool = False


@kind(47)
class CarriedNode(NamedTuple):
    """The graph of a failed backward enters that of an earlier one at this node.

    `forwards` counts the forwards that began between that earlier backward and this one.
    """

    node: str
    stack: int
    step: int
    forwards: int


@kind(134)
class GraphsAlive(NamedTuple):
    """Of the graphs that `marked` earlier calls from this line built, so many still exist.

    With `across_steps` each was built in another step, and otherwise no backward came between.
    """

    stack: int
    marked: int
    alive: int
    across_steps: bool
