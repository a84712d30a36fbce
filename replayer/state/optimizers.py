"""The state of each optimizer, and what went into one of its updates."""

from dataclasses import dataclass, field
from typing import Any

from ...traces.records import definitions, events
from .. import frameworks
from .calls import Call, Location
from .clipping import Clipping
from .definitions import DefinitionTable, Mask, union
from .gradients import Contribution, parameters_of
from .op_window import BackwardPass


@dataclass(eq=False)
class Optimizer:
    """An optimizer, or a wrapper around the optimizers whose ids are in `wraps`.

    `per_sample` names the parameter attributes that now hold per-sample gradients.
    `used_per_sample` are those among them that the last update used, and that have not been cleared
    since.
    """

    id: int
    name: str
    settings: dict[str, Any]
    is_builtin: bool = False  # its step is torch's, and so known to do no more than it says
    built: Location | None = None
    groups: list[Mask] = field(default_factory=list)
    parameters: Mask = 0
    repeated: Mask = 0  # the parameters that it was given more than once
    wraps: tuple[int, ...] = ()
    alive: bool = True
    learning_rates: tuple[float | None, ...] = ()
    rate: float | None = None  # the highest of them, if any is known
    lr_changes: int = 0
    state_entries: int = 0
    state_at_start: int = 0  # state entries when its first step began
    state_before_step: int = 0  # likewise, for its first step after weights were last loaded
    loaded: Call[events.LoadOptimizerState] | None = None  # the last load of any entries
    restored: Call[events.LoadOptimizerState] | None = None  # the last before its first step
    updates: int = 0
    skipped_at_start: int = 0  # by a GradScaler, before any update went through
    last_step: Call[Any] | None = None
    passes_at_last_step: int = 0  # the backward passes up to then, or up to its construction
    last_updated: Mask = 0  # the parameters that its last step wrote
    per_sample: frozenset[str] = frozenset()
    used_per_sample: frozenset[str] = frozenset()
    is_dp_optimizer: bool = False  # whether it has ever had per-sample gradients

    def set_rates(self, rates: tuple[float | None, ...]) -> None:
        self.learning_rates = rates
        self.rate = max([rate for rate in rates if rate is not None], default=None)

    def is_like(self, other: "Optimizer") -> bool:
        """Whether both are the same algorithm, as far as the names of their settings show."""
        return self.settings.keys() == other.settings.keys()

    def group_of(self, parameter: int) -> int | None:
        """Return the index of the parameter group that holds this parameter."""
        return next((n for n, group in enumerate(self.groups) if group >> parameter & 1), None)


@dataclass(eq=False)
class Update:
    """A step of an optimizer that wraps no other, or a step that a GradScaler `skipped`.

    `call` is the outermost `step` call that led to it. `contributions` are copies from just before
    the step. `clears` and `clippings` came since this optimizer's `previous` step, and so did
    `recent_passes`, of which only the last few hundred are kept.
    """

    optimizer: Optimizer
    call: Call[Any]
    previous: Call[Any] | None
    contributions: list[Contribution]
    clears: list[Call[events.ZeroGrad]]
    clippings: list[Clipping]
    recent_passes: list[BackwardPass]
    backward_passes: int  # in the process, since the previous step
    through_scaler: bool
    skipped: bool = False

    def __post_init__(self) -> None:
        # The contributions that this optimizer has not used before, and their passes, oldest first.
        self.fresh = [c for c in self.contributions if self.optimizer.id not in c.used]
        self.sources = list({c.source: None for c in self.fresh if c.source is not None})
        self.parameters = parameters_of(self.contributions)

    @property
    def passes(self) -> list[BackwardPass]:
        """The micro-batches that it stepped on. `sources` has only the last from each line."""
        end = max((source.call.order for source in self.sources), default=0)
        earlier = (p for p in self.recent_passes if p.call.order < end < p.cleared_at)
        found = {*self.sources, *(p for p in earlier if p.written & self.parameters)}
        return sorted(found, key=lambda backward: backward.call.order)

    def unreduced(self, replicated: Mask) -> BackwardPass | None:
        """Return the last backward into these gradients, if it was not reduced across ranks."""
        last = next((c for c in reversed(self.fresh) if c.parameters & replicated), None)
        source = last.source if last is not None and not self.skipped else None
        return source if source is not None and not source.reduced else None


@dataclass(eq=False)
class PerSampleReuse:
    """A differentially private step, or attempt, on gradients that the `previous` step had used."""

    optimizer: Optimizer
    call: Call[events.Step]
    previous: Call[Any]
    names: frozenset[str]


class Optimizers:
    """All of a process's optimizers, by id. `held` is the parameters of those still alive."""

    def __init__(self, table: DefinitionTable) -> None:
        self._definitions = table
        self._by_id: dict[int, Optimizer] = {}
        self._alive: dict[int, Optimizer] = {}
        self.held: Mask = 0
        self.ever_held: Mask = 0
        self.updates = 0

    def __getitem__(self, id: int) -> Optimizer:
        if id not in self._by_id:
            found = self._definitions.get(definitions.Optimizer, id)
            name = self._definitions.class_name(definitions.Optimizer, id)
            is_builtin = found is not None and (
                found.inherits_step or found.type_name.startswith("torch.optim.")
            )
            self._by_id[id] = Optimizer(id, name, dict(found.settings) if found else {}, is_builtin)
        return self._by_id[id]

    def all(self) -> list[Optimizer]:
        return list(self._by_id.values())

    def inner(self) -> list[Optimizer]:
        """Return the optimizers that wrap no other, alive or not."""
        return [optimizer for optimizer in self._by_id.values() if not optimizer.wraps]

    def innermost(self, id: int) -> Optimizer:
        """Return the optimizer that does the work, by following wrappers inwards from this one."""
        seen = {id}
        while self[id].wraps and self[id].wraps[0] not in seen:
            seen.add(id := self[id].wraps[0])
        return self[id]

    def holding(self, parameters: Mask) -> list[Optimizer]:
        """Return the live inner optimizers that hold any of these parameters."""
        return [o for o in self._alive.values() if o.parameters & parameters and not o.wraps]

    def on_param_groups(self, event: events.ParamGroups) -> None:
        """Update what an optimizer holds. An event with nothing in it means that it was freed."""
        optimizer = self[event.optimizer]
        optimizer.alive = bool(event.groups or event.wraps)
        if optimizer.alive:
            self._alive[optimizer.id] = optimizer
            optimizer.groups = [self._definitions.mask(group) for group in event.groups]
            optimizer.parameters = union(optimizer.groups)
            optimizer.wraps = event.wraps
            optimizer.repeated = self._definitions.mask(event.repeated)
        else:
            self._alive.pop(optimizer.id, None)
        self.held = union([other.parameters for other in self._alive.values()])
        self.ever_held |= self.held

    def on_attachments(self, attachments: events.Attachments) -> None:
        optimizer = self[attachments.optimizer]
        optimizer.per_sample = frameworks.PER_SAMPLE_ATTRIBUTES.intersection(attachments.names)
        optimizer.used_per_sample &= optimizer.per_sample
        optimizer.is_dp_optimizer |= bool(optimizer.per_sample)
        self.innermost(optimizer.id).is_dp_optimizer |= optimizer.is_dp_optimizer
