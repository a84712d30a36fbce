"""Events: what happened, in order. They state facts and never judge.

A call is written before it runs, and a `Return` or `Raise` on the same thread closes it. Whatever
lies between happened inside the call. Fields named after a definition hold its id, and sets of
parameters are `ParameterSet` ids.
"""

from typing import Final, NamedTuple

from .kinds import kind

# The stream itself


@kind(0)
class Clock(NamedTuple):
    """The time, in microseconds since the Unix epoch. Other events store a difference."""

    time: int


@kind(1)
class Thread(NamedTuple):
    """The events that follow come from this thread. The main thread is 0."""

    id: int
    name: str


@kind(2)
class Gap(NamedTuple):
    """Events are missing here."""

    reason: str


@kind(3)
class ProbeOff(NamedTuple):
    """A probe saw nothing from here on."""

    probe: str
    reason: str


@kind(4)
class Placeholder(NamedTuple):
    """A device was asked for values here. The event with this ticket brings them later."""

    ticket: int


@kind(5)
class Compiled(NamedTuple):
    """torch.compile compiled something. Calls inside compiled code leave no events."""

    stack: int


# Calls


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
    as a rank of the group.
    """

    stack: int
    group: int
    operation: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    peer: int | None
    asynchronous: bool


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

# Training state


@kind(23)
class Trainable(NamedTuple):
    """The parameters that require a gradient now."""

    parameters: int


@kind(24)
class StepEnd(NamedTuple):
    """An update finished, and `step` is the number of the one that now begins."""

    step: int


@kind(25)
class OptimizerBuilt(NamedTuple):
    """An optimizer's constructor ran."""

    stack: int
    optimizer: int


@kind(26)
class Holds(NamedTuple):
    """An optimizer's parameter groups, and the optimizers it wraps. No groups: it is gone."""

    optimizer: int
    groups: tuple[int, ...]
    wraps: tuple[int, ...]


@kind(27)
class Census(NamedTuple):
    """The layouts of all living outermost modules."""

    layouts: tuple[int, ...]


@kind(28)
class Contains(NamedTuple):
    """The parameters under a module that is called."""

    module: int
    parameters: int


@kind(29)
class Gradients(NamedTuple):
    """Since the last look, the `written` gradients appeared or changed and the `removed` went.

    With `by_call`, the innermost open call did it and is about to end. Otherwise it happened
    between calls. Writes through `.data` are not seen here; `Values` can show them.
    """

    written: int
    removed: int
    by_call: bool


@kind(30)
class Attachments(NamedTuple):
    """The tensor attributes now on an optimizer's first trainable parameter (`grad_sample`)."""

    optimizer: int
    names: tuple[str, ...]


@kind(31)
class Rates(NamedTuple):
    """An optimizer's learning rates changed to these, one for each group."""

    optimizer: int
    rates: tuple[float | None, ...]


@kind(32)
class OptimizerState(NamedTuple):
    """The optimizer now keeps tensors for `entries` parameters, `size` bytes in all."""

    optimizer: int
    entries: int
    size: int


@kind(33)
class SetMode(NamedTuple):
    """`train` or `eval` was called on a module, other than by its parent's."""

    stack: int
    module: int
    parameters: int
    training: bool


@kind(34)
class Rank(NamedTuple):
    """The process joined the default process group."""

    rank: int
    world_size: int


@kind(35)
class GradientSync(NamedTuple):
    """Whether a DistributedDataParallel's forwards now lead to a reduction (see `no_sync`)."""

    module: int
    enabled: bool


# Data


@kind(36)
class LoaderEnd(NamedTuple):
    """The open `Batch` found its loader exhausted."""


@kind(37)
class SamplerPass(NamedTuple):
    """Something other than a loader began to iterate over a sampler. `id` names this pass."""

    stack: int
    sampler: int
    id: int


@kind(38)
class SamplerProgress(NamedTuple):
    """At least `items` were drawn in a pass. With 0 and not `done`, the first is being drawn."""

    id: int
    items: int
    resident: int
    done: bool


@kind(39)
class BatchShapes(NamedTuple):
    """The shapes of the first few tensors in the open `Batch`."""

    shapes: tuple[tuple[int, ...], ...]


# Samples

LOSS: Final = "loss"
GRADIENT_NORM: Final = "gradient norm"
LOSS_SCALE: Final = "loss scale"


@kind(40)
class Scalar(NamedTuple):
    """The loss of the open backward, the norm of the open clip, or a scaler's scale."""

    ticket: int
    subject: str
    value: float


WEIGHTS: Final = "weights"
GRADIENTS: Final = "gradients"
USED_GRADIENTS: Final = "used gradients"  # as a step left them
CARRIED_GRADIENTS: Final = "carried gradients"  # used by a step, and to all appearances still there
BATCH: Final = "batch"
BEFORE_WRITE: Final = "before write"
AFTER_WRITE: Final = "after write"


@kind(41)
class Values(NamedTuple):
    """Digests of a few evenly spaced elements of some tensors.

    `keys` are parameter ids, positions in a batch, or the index of the op that wrote. `zero` and
    `non_finite` list the keys whose elements were all zero, or held a NaN or an infinity.
    """

    ticket: int
    subject: str
    keys: tuple[int, ...]
    digests: tuple[int, ...]
    zero: tuple[int, ...]
    non_finite: tuple[int, ...]


@kind(42)
class RandomState(NamedTuple):
    """Digests of torch's CPU generator and of Python's."""

    torch: int
    python: int


@kind(43)
class HostMemory(NamedTuple):
    """The process's resident bytes."""

    resident: int


@kind(44)
class DeviceMemory(NamedTuple):
    """The CUDA allocator's counters for one device, in bytes. `peak` is the job's own."""

    device: int
    allocated: int
    reserved: int
    peak: int
    retries: int
    out_of_memory: int


# The graph of the open backward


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


# Failures and endings


@kind(48)
class Failure(NamedTuple):
    """An exception. `stack` is where it was raised, and `cause` the failure it arose from."""

    id: int
    stack: int
    type_name: str
    message: str
    cause: int = 0


@kind(49)
class StepFailure(NamedTuple):
    """What the frames of the open, failing step were working on."""

    in_closure: bool
    parameters: tuple[int, ...]


@kind(50)
class ThreadStack(NamedTuple):
    """Where another thread stood when the process failed."""

    name: str
    stack: int


@kind(51)
class Uncaught(NamedTuple):
    """This failure ended the program."""

    failure: int


@kind(52)
class ExitCall(NamedTuple):
    """`sys.exit` was called with a failing status, while handling `failure` if that is not 0."""

    stack: int
    status: int
    failure: int


@kind(53)
class Exit(NamedTuple):
    """The program is over, and the interpreter is shutting down."""


# The supervisor's stream. A `status` is an exit code, or minus the number of a fatal signal.


@kind(56)
class Resident(NamedTuple):
    """The resident bytes of a stream's process, seen from outside."""

    stream: int
    resident: int


@kind(57)
class ProcessEnd(NamedTuple):
    """A stream's process ended. `status` is None if its parent kept that to itself."""

    stream: int
    status: int | None


@kind(58)
class Signal(NamedTuple):
    """The job was sent a signal from outside."""

    number: int


@kind(59)
class RecordingEnd(NamedTuple):
    """The command ended, after `streams` processes wrote events.

    `started_python` and `imported_torch` say how far into the command the recorder got.
    """

    status: int
    streams: int
    started_python: bool
    imported_torch: bool
