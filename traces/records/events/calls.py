"""Events for the calls that make up a training loop."""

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
    """A top-level forward: a module with parameters was called from outside any other module.

    `active` counts its dropout and batch-norm layers that are in training mode.
    """

    stack: int
    module: int
    grad_enabled: bool
    training: bool
    active: int


@kind(11)
class Backward(NamedTuple):
    """A call of `backward` (`accumulates` is true) or of `autograd.grad`.

    `limited` means that the `inputs` argument was given.
    """

    stack: int
    accumulates: bool
    retain_graph: bool
    create_graph: bool
    limited: bool
    requires_grad: bool


@kind(12)
class Step(NamedTuple):
    """A call of `optimizer.step`. `closure` means that a closure was passed."""

    stack: int
    optimizer: int
    closure: bool


@kind(13)
class ZeroGrad(NamedTuple):
    """A call of `zero_grad` on an optimizer or on a module. The other id is 0."""

    stack: int
    optimizer: int
    module: int


@kind(14)
class Clip(NamedTuple):
    """A call that clips gradients to `limit`, by norm or by value.

    `tensors` is the number of tensors passed, and `parameters` the set of parameters among them.
    `limit` is NaN if it was not a Python number.
    """

    stack: int
    parameters: int
    tensors: int
    limit: float
    by_value: bool


@kind(15)
class ScalerCall(NamedTuple):
    """A call on an enabled GradScaler: `scale`, `unscale_`, `step`, `update` or `get_scale`."""

    stack: int
    scaler: int
    method: str
    optimizer: int


@kind(16)
class SchedulerStep(NamedTuple):
    """A call of `scheduler.step`, except from the scheduler's constructor.

    `explicit` means that an epoch was passed.
    """

    stack: int
    scheduler: int
    optimizer: int
    explicit: bool


@kind(17)
class LoadWeights(NamedTuple):
    """A call of `Module.load_state_dict`."""

    stack: int
    module: int
    parameters: int
    assign: bool


@kind(18)
class LoadOptimizerState(NamedTuple):
    """A call of `Optimizer.load_state_dict`, with state for `entries` parameters."""

    stack: int
    optimizer: int
    entries: int


@kind(19)
class LoaderPass(NamedTuple):
    """A call of `iter(loader)`, which starts an epoch.

    `epoch` is the value last given to the sampler's `set_epoch`, or None if it keeps no epoch.
    """

    stack: int
    loader: int
    epoch: int | None


@kind(20)
class Batch(NamedTuple):
    """A call of `next` on a DataLoader's iterator."""

    stack: int
    loader: int


@kind(21)
class InitProcessGroup(NamedTuple):
    """A call of `init_process_group`."""

    stack: int


@kind(22)
class Collective(NamedTuple):
    """A collective or point-to-point operation was issued. It may complete after it returns.

    `shapes` and `dtype` describe this rank's tensors; `peer` is the root, source or destination,
    as a rank of the group. `handling` is the failure that was being handled, if any. `tag` is that
    of a send or a receive.
    """

    stack: int
    group: int
    operation: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    peer: int | None
    asynchronous: bool
    handling: int = 0
    tag: int | None = None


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
