"""Events that change the state of training."""

from typing import NamedTuple

from ..kinds import kind


@kind(23)
class Trainable(NamedTuple):
    """The set of parameters that currently require a gradient."""

    parameters: int


@kind(24)
class StepEnd(NamedTuple):
    """An optimizer update finished. `step` is the number of the step that now begins."""

    step: int


@kind(25)
class OptimizerBuilt(NamedTuple):
    """An optimizer's constructor ran."""

    stack: int
    optimizer: int


@kind(26, released_as="Holds")
class ParamGroups(NamedTuple):
    """An optimizer's parameter groups, as parameter sets, and the optimizers that it wraps.

    An empty `groups` means that the optimizer no longer exists. `repeated` is the set of parameters
    that it was given more than once.
    """

    optimizer: int
    groups: tuple[int, ...]
    wraps: tuple[int, ...]
    repeated: int = 0


@kind(27, released_as="Census")
class ModelLayouts(NamedTuple):
    """The `Layout` ids of all top-level modules that currently exist."""

    layouts: tuple[int, ...]


@kind(28, released_as="Contains")
class ModuleParameters(NamedTuple):
    """The set of parameters in a called module and its submodules."""

    module: int
    parameters: int


@kind(29)
class Gradients(NamedTuple):
    """The changes to `.grad` since the recorder last checked.

    The parameters in `written` have a new or modified gradient, and those in `removed` no longer
    have one. With `by_call`, the current call made the changes and is about to end. Otherwise they
    happened between calls. Writes through `.data` are not detected here, but `Values` can show
    them.
    """

    written: int
    removed: int
    by_call: bool


@kind(30)
class Attachments(NamedTuple):
    """The extra tensor attributes on an optimizer's first trainable parameter.

    An example is Opacus's `grad_sample`.
    """

    optimizer: int
    names: tuple[str, ...]


@kind(31, released_as="Rates")
class LearningRates(NamedTuple):
    """The learning rate of each of an optimizer's parameter groups, after a possible change.

    `ticket` is as in `Scalar`.
    """

    optimizer: int
    rates: tuple[float | None, ...]
    ticket: int = 0


@kind(32)
class OptimizerState(NamedTuple):
    """The optimizer now keeps tensors for `entries` parameters, `size` bytes in all."""

    optimizer: int
    entries: int
    size: int


@kind(33)
class SetMode(NamedTuple):
    """`train` or `eval` was called on a module, other than recursively by its parent.

    After `eval`, `layers` counts its layers that would act differently in training mode.
    """

    stack: int
    module: int
    parameters: int
    training: bool
    layers: int = 0


@kind(34)
class Rank(NamedTuple):
    """The process joined the default process group."""

    rank: int
    world_size: int


@kind(35)
class GradientSync(NamedTuple):
    """Whether a DistributedDataParallel module now all-reduces its gradients (see `no_sync`)."""

    module: int
    enabled: bool


@kind(128)
class Replicated(NamedTuple):
    """A DistributedDataParallel module was built for these parameters and this process group.

    `finds_unused` is its `find_unused_parameters` argument.
    """

    stack: int
    module: int
    parameters: int
    group: int
    finds_unused: bool


@kind(150)
class LeftLocal(NamedTuple):
    """The job told DistributedDataParallel or `fully_shard` to ignore these parameters."""

    stack: int
    parameters: int


@kind(154)
class TensorParallel(NamedTuple):
    """`parallelize_module` applied a plan over this process group.

    For each of its entries, `input_dimensions` has the dimension along which the input is split,
    None if that is replicated, or -1 if the entry does not say.
    """

    stack: int
    group: int
    input_dimensions: tuple[int | None, ...]


@kind(129)
class Checkpoint(NamedTuple):
    """`torch.save` (`saved` is true) or `torch.load` returned. `file` hashes the path, or is 0."""

    stack: int
    file: int
    saved: bool
