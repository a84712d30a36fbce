"""The state of one process's training at the current event. Only `Replay` writes it."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from ...traces.records import definitions, events
from ...traces.records.captures import Captured
from .batches import Batches, BatchUse
from .calls import Call, CallStacks, Failure, Location
from .checkpoints import Checkpoints
from .clipping import Clipping
from .collectives import Collectives
from .dataloaders import DataLoaders
from .definitions import DefinitionTable, Mask
from .exit_status import Ending
from .gradients import Gradients
from .memory import Memory
from .op_window import BackwardPass, Window
from .optimizers import Optimizers
from .parameters import Parameters
from .replicas import Replicas
from .schedulers import Schedules
from .timing import Timing

# How many recent clears, clips, scaler calls and mode changes are kept as evidence.
_MAX_RECENT = 64
MAX_RECENT_PASSES = 256
_MAX_CAPTURES = 1024


@dataclass(eq=False, slots=True)
class ModeChange(Location):
    """A call of `train` or `eval` on a module that has these parameters.

    After `eval`, `layers` counts those that would act differently in training mode.
    """

    module: int
    parameters: Mask
    training: bool
    layers: int = 0

    def is_like(self, other: "ModeChange") -> bool:
        is_same_call = (self.module, self.training) == (other.module, other.training)
        return is_same_call and self.stack == other.stack and self.parameters == other.parameters


class State:
    """Everything that is known about a process at the current event.

    `step` is the number of steps that have ended. `order` counts events, and `time` is in
    microseconds since the Unix epoch.
    """

    def __init__(self, table: DefinitionTable) -> None:
        self.definitions = table
        self.step = 0
        self.order = 0
        self.time = 0
        self.time_of_last_call = 0
        self.calls = CallStacks()
        self.counts: Counter[type] = Counter()  # of calls, by their event's type
        self.parameters = Parameters(table)
        self.optimizers = Optimizers(table)
        self.schedules = Schedules(table)
        self.gradients = Gradients()
        self.data = DataLoaders(table)
        self.batches = Batches()
        self.checkpoints = Checkpoints()
        self.memory = Memory()
        self.collectives = Collectives()
        self.replicas = Replicas(table, self.parameters)
        self.timing = Timing()
        self.ending = Ending()
        self.window: Window | None = None
        self.windows = 0

        self.rank, self.world_size = rank_from_environment(table)
        self.probes_off: dict[str, str] = {}
        self.compiled = False
        # Whether compiled code may hide whole forwards, clips or steps, and not just layers.
        self.compiled_loop = False
        self.has_replayed = False  # any CUDA graph
        # The replays that the job made itself, outside any recorded call: whether one only ran a
        # forward, and the latest that may have trained.
        self.has_replayed_forward = False
        self.training_replay: Location | None = None
        self.unseen: dict[str, str] = {}  # for each subject of `Unseen`, the first reason

        self.contents: dict[int, Mask] = {}  # the parameters under each module that is called
        # Modules that have no dropout layer, but whose forward calls `F.dropout`.
        self.functional_dropout: set[int] = set()
        self.mode_changes: deque[ModeChange] = deque(maxlen=_MAX_RECENT)
        self.returns_to_training = 0  # the number of steps in which `train` was called
        self.clears: deque[Call[events.ZeroGrad]] = deque(maxlen=_MAX_RECENT)
        self.clippings: deque[Clipping] = deque(maxlen=_MAX_RECENT)
        # Only the outermost calls that returned.
        self.scaler_calls: deque[Call[events.ScalerCall]] = deque(maxlen=_MAX_RECENT)
        self.last: dict[type, Call[Any]] = {}  # the latest call of each type
        self.last_backward: BackwardPass | None = None  # the latest that has ended
        self.recent_passes: deque[BackwardPass] = deque(maxlen=MAX_RECENT_PASSES)
        self.backward_passes = 0
        self.loss_scale: float | None = None
        self.step_failures: dict[Failure, events.StepFailure] = {}
        self.gaps = 0
        # Each with its step, and the batches of the backward that it is of.
        self.captures: deque[tuple[Captured, int, list[BatchUse]]] = deque(maxlen=_MAX_CAPTURES)
        # The first step whose loss, gradient norm or updated weights were not finite.
        self.non_finite_step: int | None = None

    @property
    def trains(self) -> bool:
        """Whether the process did more than launch others or set up."""
        calls = self.counts.total() - self.counts[events.LoadWeights]
        return calls > 0 or self.data.sampler_passes > 0

    @property
    def iteration(self) -> int:
        """The step or, in a loader's worker, the batch."""
        return self.data.fetches if self.data.worker else self.step

    @property
    def finished(self) -> bool:
        """Once the replay is over: whether the program ran to its end, and was not cut short."""
        return self.ending.script_ended and not self.ending.failed

    @property
    def epochs(self) -> int:
        """The number of passes over a training loader or, with no loader, of returns to `train`."""
        passes = (loader.passes for loader in self.data.loaders.values() if loader.trains)
        return max(passes, default=self.returns_to_training)

    def record_non_finite(self, step: int) -> None:
        self.non_finite_step = min(
            step, step if self.non_finite_step is None else self.non_finite_step
        )

    def active_layers(self, forward: events.Forward) -> int:
        """Count the layers that would act differently in eval mode. `F.dropout` counts as one."""
        calls_dropout = forward.training and forward.module in self.functional_dropout
        return forward.active + 1 if calls_dropout else forward.active

    def module_name(self, module: int) -> str:
        return self.definitions.class_name(definitions.Module, module)

    def record_mode_change(self, change: ModeChange) -> None:
        """Keep the last two of each kind, so that the history is alike after every evaluation."""
        alike = [each for each in self.mode_changes if each.is_like(change)]
        if len(alike) > 1:
            self.mode_changes.remove(alike[0])
        self.mode_changes.append(change)

    def last_mode_change(self, parameters: Mask) -> ModeChange | None:
        return next((c for c in reversed(self.mode_changes) if c.parameters & parameters), None)


def rank_from_environment(table: DefinitionTable) -> tuple[int | None, int | None]:
    """Return the rank and world size that a launcher set. A `Rank` event overrides them."""
    environment = dict(table.process.environment) if table.process else {}
    rank = _integer(environment.get("RANK"))
    return rank, _integer(environment.get("WORLD_SIZE")) if rank is not None else None


def _integer(text: str | None) -> int | None:
    return int(text) if text is not None and text.isdecimal() and len(text) < 10 else None
