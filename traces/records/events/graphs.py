"""Events about autograd graphs."""

from typing import Final, NamedTuple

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
    """A tensor that was saved for backward and has since been modified.

    `node` names the autograd node that saved it. `stack` is the op that created the node if an op
    window recorded it, and otherwise the nearest forward. `stepped` lists the optimizers that hold
    `parameter` and stepped after the node was created. `op` and `tensor` identify it in the current
    op window. `outdated` means that it fails torch's version check. `NonFiniteTensor` has replaced
    `non_finite`.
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


MAX_NON_FINITE_ROWS: Final = 16


@kind(156)
class NonFiniteTensor(NamedTuple):
    """The earliest tensor of the graph that has a NaN or an infinity, and leads on to the loss.

    If an op of the graph made it, the `GraphNode` events that follow are that op and those before
    it, back to the last tensors that are known to be finite. Otherwise the one that follows read
    it, and it is a weight (`parameter`), or `is_input`. `rows` are the first affected positions of
    its first dimension. `finite_inputs` says whether the tensors that the step's forwards were
    given are all finite, or is None if they could not be read.
    """

    shape: tuple[int, ...]
    rows: tuple[int, ...]
    has_nan: bool
    is_input: bool
    parameter: int | None
    finite_inputs: bool | None


@kind(157)
class GraphNode(NamedTuple):
    """An autograd node. `parameter` is the last that the graph used up to it.

    `stack` and `module` are those of the op that made the same node, from the same operations on
    the same parameters, in an op window. They are empty if no window had one.
    """

    name: str
    stack: int
    module: str
    parameter: int | None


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
