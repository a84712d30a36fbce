"""The state of one rank at one step, as frozen records. Public: fields are only ever added."""

from dataclasses import dataclass
from typing import Literal

from ...traces.records.definitions import Site


@dataclass(frozen=True)
class Place:
    """Where something happened and, if that is recorded, when. `stack` is innermost first."""

    step: int | None
    stack: tuple[Site, ...]

    @property
    def site(self) -> Site | None:
        """The innermost frame outside installed packages, if there is one."""
        return next((site for site in self.stack if not site.installed), None)


@dataclass(frozen=True)
class GradientSource:
    """What `passes` backward passes from one line added to a gradient, the last at `backward`.

    If `backward` is None, the job wrote the gradient itself. `used_at` is the last update that used
    it.
    """

    backward: Place | None
    passes: int
    clipped_at: Place | None
    used_at: Place | None


@dataclass(frozen=True)
class ParameterState:
    """One parameter, with its gradient and its history.

    `gradient` is oldest first, and empty if `.grad` is None or was zeroed. `optimizers` are
    positions in `Snapshot.optimizers`. `changed` says whether its sampled values ever differed, and
    is None before the second sample.
    """

    name: str
    model: str | None
    shape: tuple[int, ...]
    dtype: str
    device: str
    made_at: Place
    requires_grad: bool
    has_grad: bool
    gradient: tuple[GradientSource, ...]
    optimizers: tuple[int, ...]
    learning_rate: float | None
    backward_passes: int
    updates: int
    last_update: Place | None
    changed: bool | None
    non_finite: bool


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer that wraps no other.

    `learning_rates` has one entry for each parameter group, and is empty before the first step. A
    rate that is a tensor on a device is None.
    """

    name: str
    built_at: Place | None
    parameters: int
    learning_rates: tuple[float | None, ...]
    updates: int
    scheduler: str | None
    scheduler_steps: int


@dataclass(frozen=True)
class ModelState:
    """An outermost module. `set_at` is the last call of `train` or `eval` on any part of it."""

    name: str
    mode: Literal["train", "eval", "mixed"]
    set_at: Place | None


@dataclass(frozen=True)
class LoaderState:
    """A DataLoader that has given `position` batches in its latest pass, and `batches` in all."""

    dataset: str
    built_at: Place
    batch_size: int | None
    passes: int
    position: int
    batches: int
    exhausted: bool


@dataclass(frozen=True)
class CollectiveCall:
    operation: str
    shapes: tuple[tuple[int, ...], ...]
    at: Place


@dataclass(frozen=True)
class GroupState:
    """A process group. `issued` is the number of collectives that this rank has issued on it.

    The `pending` ones have not returned or, by the backend's own count in a stall, have not
    completed.
    """

    name: str
    ranks: tuple[int, ...]
    issued: int
    last: CollectiveCall | None
    pending: tuple[CollectiveCall, ...]


@dataclass(frozen=True)
class MemoryState:
    """The latest sample, in bytes: resident for `cpu`, and allocated for a CUDA device."""

    device: str
    used: int
    peak: int
    sampled_at_step: int


@dataclass(frozen=True)
class Snapshot:
    """A rank just after the update of `step` or, if that is not `finished`, as its events end."""

    rank: int
    step: int
    finished: bool
    loss: float | None
    loss_scale: float | None
    parameters: tuple[ParameterState, ...]
    optimizers: tuple[OptimizerState, ...]
    models: tuple[ModelState, ...]
    loaders: tuple[LoaderState, ...]
    groups: tuple[GroupState, ...]
    memory: tuple[MemoryState, ...]
