"""The calls that order training."""

from typing import NamedTuple

from ..kinds import kind


@kind(8)
class Return(NamedTuple):
    """The innermost open call returned."""


@kind(9)
class Raise(NamedTuple):
    """The innermost open call raised the `Failure` with this id."""

    failure: int


@kind(10)
class Forward(NamedTuple):
    """A module with parameters was called from outside any other.

    `active` counts its dropout and batch-norm layers that are in training mode.
    """

    stack: int
    module: int
    grad_enabled: bool
    training: bool
    active: int


@kind(11)
class Backward(NamedTuple):
    """`backward`, which accumulates, or `autograd.grad`. `limited` means `inputs` was given."""

    stack: int
    accumulates: bool
    retain_graph: bool
    create_graph: bool
    limited: bool
    requires_grad: bool


@kind(12)
class Step(NamedTuple):
    """`optimizer.step`."""

    stack: int
    optimizer: int
    closure: bool


@kind(13)
class ZeroGrad(NamedTuple):
    """`zero_grad` on an optimizer or on a module; the other id is 0."""

    stack: int
    optimizer: int
    module: int


@kind(14)
class Clip(NamedTuple):
    """Gradient clipping, by norm or by value, of this many `tensors`."""

    stack: int
    parameters: int
    tensors: int
    limit: float
    by_value: bool


@kind(15)
class ScalerCall(NamedTuple):
    """A method of an enabled GradScaler: scale, unscale_, step, update or get_scale."""

    stack: int
    scaler: int
    method: str
    optimizer: int


@kind(16)
class SchedulerStep(NamedTuple):
    """`scheduler.step`, other than from its constructor. `explicit` if given an epoch."""

    stack: int
    scheduler: int
    optimizer: int
    explicit: bool


@kind(17)
class LoadWeights(NamedTuple):
    """`Module.load_state_dict`."""

    stack: int
    module: int
    parameters: int
    assign: bool


@kind(18)
class LoadOptimizerState(NamedTuple):
    """`Optimizer.load_state_dict`, with state for `entries` parameters."""

    stack: int
    optimizer: int
    entries: int


@kind(19)
class LoaderPass(NamedTuple):
    """`iter(loader)`. `epoch` is what its sampler was last told, if it keeps one."""

    stack: int
    loader: int
    epoch: int | None


@kind(20)
class Batch(NamedTuple):
    """`next` on a loader's iterator."""

    stack: int
    loader: int


@kind(21)
class InitProcessGroup(NamedTuple):
    """`init_process_group`."""

    stack: int


@kind(22)
class Collective(NamedTuple):
    """A collective or point-to-point operation was issued. Its return is not its completion.

    `shapes` and `dtype` describe this rank's tensors; `peer` is the root, source or destination,
    as a rank of the group. `handling` is the failure that was being handled, if any.
    """

    stack: int
    group: int
    operation: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    peer: int | None
    asynchronous: bool
    handling: int = 0


CallEvent = (
    Forward
    | Backward
    | Step
    | ZeroGrad
    | Clip
    | ScalerCall
    | SchedulerStep
    | LoadWeights
    | LoadOptimizerState
    | LoaderPass
    | Batch
    | InitProcessGroup
    | Collective
)
