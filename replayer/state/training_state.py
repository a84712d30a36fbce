"""The state of one process's training at one moment. Rules read it; only `Replay` writes it."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from ...traces.records import definitions, events
from .calls import Call, CallStacks, Failure, Location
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

# How many recent clears, clips and mode changes are kept as evidence.
_RECENT = 64


@dataclass(eq=False, slots=True)
class ModeChange(Location):
    module: int
    parameters: Mask
    training: bool


class State:
    def __init__(self, catalog: DefinitionTable) -> None:
        self.definitions = catalog
        self.step = 0
        self.order = 0
        self.time = 0
        self.time_of_last_call = 0
        self.calls = CallStacks()
        self.counts: Counter[type] = Counter()  # of calls, by their event's type
        self.parameters = Parameters(catalog)
        self.optimizers = Optimizers(catalog)
        self.schedules = Schedules(catalog)
        self.gradients = Gradients()
        self.data = DataLoaders(catalog)
        self.memory = Memory()
        self.collectives = Collectives()
        self.replicas = Replicas()
        self.ending = Ending()
        self.window: Window | None = None
        self.windows = 0

        self.rank, self.world_size = rank_from_environment(catalog)
        self.probes_off: dict[str, str] = {}
        self.compiled = False
        # Whether compiled code may hold forwards, clips or steps, and not just a model's insides.
        self.compiled_loop = False

        self.contents: dict[int, Mask] = {}  # the parameters under each module that is called
        self.functional_dropout: set[int] = set()  # modules with no such layer, whose forward does
        self.mode_changes: deque[ModeChange] = deque(maxlen=_RECENT)
        self.returns_to_training = 0  # steps before which `train` was called
        self.clears: deque[Call[events.ZeroGrad]] = deque(maxlen=_RECENT)
        self.clippings: deque[Clipping] = deque(maxlen=_RECENT)
        self.scaler_calls: deque[Call[events.ScalerCall]] = deque(maxlen=_RECENT)  # that returned
        self.last: dict[type, Call[Any]] = {}  # the latest call of each type
        self.last_backward: BackwardPass | None = None  # the latest that has ended
        self.backward_passes = 0
        self.loss_scale: float | None = None
        self.step_failures: dict[Failure, events.StepFailure] = {}
        self.gaps = 0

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
        """By the passes over a training loader or, with none, by the calls of `train`."""
        passes = (loader.passes for loader in self.data.loaders.values() if loader.trains)
        return max(passes, default=self.returns_to_training)

    def active_layers(self, forward: events.Forward) -> int:
        """Those that act otherwise in eval mode. Dropout that is only a function counts as one."""
        return forward.active + (forward.training and forward.module in self.functional_dropout)

    def module_name(self, module: int) -> str:
        return self.definitions.class_name(definitions.Module, module)

    def last_mode_change(self, parameters: Mask) -> ModeChange | None:
        return next((c for c in reversed(self.mode_changes) if c.parameters & parameters), None)


def rank_from_environment(table: DefinitionTable) -> tuple[int | None, int | None]:
    """Return the rank and world size that a launcher set. A `Rank` event overrides them."""
    environment = dict(table.process.environment) if table.process else {}
    rank = _integer(environment.get("RANK"))
    return rank, _integer(environment.get("WORLD_SIZE")) if rank is not None else None


def _integer(text: str | None) -> int | None:
    return int(text) if text is not None and text.isdecimal() and len(text) < 10 else None
