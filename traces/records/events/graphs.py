"""Events about autograd graphs."""

from typing import NamedTuple

from ..kinds import kind


@kind(45)
class Graph(NamedTuple):
    """A summary of the autograd graph of a backward pass.

    `parameters` is the set of parameters that it reaches. `weights` counts its leaves that are
    parameters, and `others` the remaining leaves.
    """

    nodes: int
    parameters: int
    weights: int
    others: int


@kind(46)
class SavedTensor(NamedTuple):
    """A tensor that was saved for backward and has since been modified, or is not finite.

    `node` names the autograd node that saved it. `stack` is the op that created the node if an op
    window recorded it, and otherwise the nearest forward. `stepped` lists the optimizers that hold
    `parameter` and stepped after the node was created. `op` and `tensor` identify it in the current
    op window. `outdated` means that it fails torch's version check.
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
    """The node at which the graph of a failed backward pass joins the graph of an earlier pass.

    `stack` and `step` say where the node came from. `forwards` counts the forwards that began
    between the two backward passes.
    """

    node: str
    stack: int
    step: int
    forwards: int


@kind(134)
class GraphsAlive(NamedTuple):
    """Of `marked` autograd graphs that earlier calls at `stack` built, `alive` still exist.

    With `across_steps`, each was built in a different step. Otherwise no backward pass ran between
    them.
    """

    stack: int
    marked: int
    alive: int
    across_steps: bool
