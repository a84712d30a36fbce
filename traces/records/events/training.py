"""Changes to the state of training."""

from typing import NamedTuple

from ..kinds import kind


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


@kind(26, released_as="Holds")
class ParamGroups(NamedTuple):
    """An optimizer's parameter groups, and the optimizers it wraps. No groups: it is gone."""

    optimizer: int
    groups: tuple[int, ...]
    wraps: tuple[int, ...]


@kind(27, released_as="Census")
class ModelLayouts(NamedTuple):
    """The layouts of all living outermost modules."""

    layouts: tuple[int, ...]


@kind(28, released_as="Contains")
class ModuleParameters(NamedTuple):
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


@kind(31, released_as="Rates")
class LearningRates(NamedTuple):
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


@kind(128)
class Replicated(NamedTuple):
    """A DistributedDataParallel was built, to keep these parameters equal across a group."""

    stack: int
    module: int
    parameters: int
    group: int
    finds_unused: bool


@kind(129)
class Checkpoint(NamedTuple):
    """`torch.save` or `torch.load` returned. `file` is a digest of the path, or 0."""

    stack: int
    file: int
    saved: bool
