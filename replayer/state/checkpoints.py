"""The checkpoints that a process saved and read, and how training went on from them."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import events
from .calls import Call, Location
from .dataloaders import Loader, LoaderEpoch
from .definitions import Mask, Stack
from .optimizers import Optimizer
from .schedulers import Schedule

_MAX_CHECKPOINTS = 65

# One checkpoint is seldom spread over more files, or restored into more optimizers.
_MAX_PARTS = 16


class Setup(NamedTuple):
    """What makes an optimizer the same as one in an earlier run."""

    built_at: Stack
    settings: dict[str, Any]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Setup":
        """Only the line that built it counts, since a resumed run gets there another way."""
        stack = optimizer.built.stack if optimizer.built else ()
        line = [site._replace(id=0) for site in stack if not site.installed][:1]
        sizes = tuple(group.bit_count() for group in optimizer.groups)
        return cls(tuple(line), optimizer.settings, sizes)


@dataclass(eq=False)
class Checkpoint:
    """A file that was saved or read, with the states that it holds beside any weights."""

    at: Location
    file: int
    time: int
    optimizers: list[events.SavedOptimizer] = field(default_factory=list)
    schedule_position: int = 0


@dataclass(eq=False)
class Save(Checkpoint):
    """A checkpoint that was written `taken` batches into an epoch, while `setups` trained."""

    during: LoaderEpoch | None = None
    taken: int = 0
    setups: list[Setup] = field(default_factory=list)


@dataclass(eq=False)
class Resumption(Checkpoint):
    """A checkpoint that was read.

    `has_weights` says that weights were loaded afterwards, and `then` is the epoch in which
    training went on.
    """

    has_weights: bool = False
    then: tuple[Loader, LoaderEpoch] | None = None


@dataclass(eq=False)
class Restart:
    """Some files that were read with no update between them, and the optimizers that then began.

    `loads` has each later `load_state_dict` of weights, with the parameters that it wrote. `starts`
    has each of those optimizers' first step, and `schedules` their schedulers once the run is over.
    """

    trained_before: Mask = 0  # the parameters that had had gradients in this process
    files: list[Resumption] = field(default_factory=list)
    loads: list[tuple[Call[events.LoadWeights], Mask]] = field(default_factory=list)
    starts: dict[Optimizer, Call[Any]] = field(default_factory=dict)
    schedules: dict[Optimizer, Schedule | None] = field(default_factory=dict)
    has_trained: bool = False


class Checkpoints:
    """The most recent saves, reads and restarts."""

    def __init__(self) -> None:
        self.saves: deque[Save] = deque(maxlen=_MAX_CHECKPOINTS)
        self.resumptions: deque[Resumption] = deque(maxlen=_MAX_CHECKPOINTS)
        self.restarts: deque[Restart] = deque(maxlen=_MAX_CHECKPOINTS)
        self._last: Checkpoint | None = None

    def on_save(self, save: Save) -> None:
        self.saves.append(save)
        self._last = save

    def on_read(self, resumption: Resumption, trained: Mask) -> None:
        self.resumptions.append(resumption)
        self._last = resumption
        if not self.restarts or self.restarts[-1].has_trained:
            self.restarts.append(Restart(trained))
        self.restarts[-1].files[:] = [*self.restarts[-1].files[-_MAX_PARTS:], resumption]

    def on_saved_optimizer(self, saved: events.SavedOptimizer) -> None:
        if self._last is not None and len(self._last.optimizers) < _MAX_PARTS:
            self._last.optimizers.append(saved)

    def on_saved_schedule(self, saved: events.SavedSchedule) -> None:
        if self._last is not None:
            self._last.schedule_position = max(self._last.schedule_position, saved.position)

    def on_weights_loaded(self, call: Call[events.LoadWeights], parameters: Mask) -> None:
        if self.resumptions and self.resumptions[-1].then is None:
            self.resumptions[-1].has_weights = True
        if self.restarts and not (restart := self.restarts[-1]).has_trained:
            restart.loads[:] = [*restart.loads[-_MAX_PARTS:], (call, parameters)]

    def on_keys_missing(self, parameters: Mask) -> None:
        """The last load left these parameters as they were."""
        if self.restarts and (restart := self.restarts[-1]).loads and not restart.has_trained:
            call, loaded = restart.loads[-1]
            restart.loads[-1] = (call, loaded & ~parameters)

    def on_first_backward(self, loader: Loader, epoch: LoaderEpoch) -> None:
        """Training began in this epoch."""
        last = self.resumptions[-1] if self.resumptions else None
        if last is not None and last.then is None and last.at.order < epoch.began.order:
            last.then = (loader, epoch)

    def on_update(self, optimizer: Optimizer, call: Call[Any]) -> None:
        if not self.restarts:
            return
        restart = self.restarts[-1]
        # One that is built once training is under way begins a new phase.
        began = next(iter(restart.starts.values()), call)
        is_ready = optimizer.built is not None and optimizer.built.order < began.order
        is_first = bool(restart.starts) or not restart.has_trained
        if optimizer.updates == 1 and is_ready and is_first and len(restart.starts) < _MAX_PARTS:
            restart.starts[optimizer] = call
        restart.has_trained = True
