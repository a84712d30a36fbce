"""Where each optimizer stands, and what one of its updates consisted of."""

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
    """`spent` names the per-sample state that the last update used and that is still there."""

    id: int
    name: str
    settings: dict[str, Any]
    is_builtin: bool = False  # of a class in torch.optim, and so known to do no more than it says
    built: Location | None = None
    groups: list[Mask] = field(default_factory=list)
    parameters: Mask = 0
    wraps: tuple[int, ...] = ()
    alive: bool = True
    learning_rates: tuple[float | None, ...] = ()
    lr_changes: int = 0
    state_entries: int = 0
    state_at_start: int = 0  # entries, as its first step began
    loaded: Call[events.LoadOptimizerState] | None = None
    updates: int = 0
    last_step: Call[Any] | None = None
    last_updated: Mask = 0  # the parameters that its last step wrote
    per_sample: frozenset[str] = frozenset()
    used_per_sample: frozenset[str] = frozenset()
    is_dp_optimizer: bool = False  # it has had per-sample state

    def group_of(self, parameter: int) -> int | None:
        return next((n for n, group in enumerate(self.groups) if group >> parameter & 1), None)


@dataclass(eq=False)
class Update:
    """A step of an optimizer that wraps no other, or one that a scaler `skipped`.

    `call` is the outermost call that it passed through, and `contributions` are as it found them.
    `clears` and `clippings` came since this optimizer's `previous` step.
    """

    optimizer: Optimizer
    call: Call[Any]
    previous: Call[Any] | None
    contributions: list[Contribution]
    clears: list[Call[events.ZeroGrad]]
    clippings: list[Clipping]
    backward_passes: int  # in the process, since the previous step
    through_scaler: bool
    skipped: bool = False

    def __post_init__(self) -> None:
        # Those that this optimizer has not stepped on before, and their passes, oldest first.
        self.fresh = [c for c in self.contributions if self.optimizer.id not in c.used]
        self.sources = list({c.source: None for c in self.fresh if c.source is not None})
        self.parameters = parameters_of(self.contributions)

    def unreduced(self, replicated: Mask) -> BackwardPass | None:
        """The last pass into these gradients, if nothing reduced them over the ranks."""
        last = next((c for c in reversed(self.fresh) if c.parameters & replicated), None)
        source = last.source if last is not None and not self.skipped else None
        return source if source is not None and not source.reduced else None


@dataclass(eq=False)
class PerSampleReuse:
    """A private optimizer stepped, or tried to, on state that its `previous` step had used."""

    optimizer: Optimizer
    call: Call[events.Step]
    previous: Call[Any]
    names: frozenset[str]


class Optimizers:
    """`held` are the parameters of those that are alive."""

    def __init__(self, catalog: DefinitionTable) -> None:
        self._catalog = catalog
        self._by_id: dict[int, Optimizer] = {}
        self._living: dict[int, Optimizer] = {}
        self.held: Mask = 0
        self.ever_held: Mask = 0
        self.updates = 0

    def __getitem__(self, id: int) -> Optimizer:
        if id not in self._by_id:
            found = self._catalog.get(definitions.Optimizer, id)
            name = self._catalog.class_name(definitions.Optimizer, id)
            is_torchs = found is not None and found.type_name.startswith("torch.optim.")
            self._by_id[id] = Optimizer(id, name, dict(found.settings) if found else {}, is_torchs)
        return self._by_id[id]

    def all(self) -> list[Optimizer]:
        return list(self._by_id.values())

    def inner(self) -> list[Optimizer]:
        """Those that wrap no other, living or not."""
        return [optimizer for optimizer in self._by_id.values() if not optimizer.wraps]

    def innermost(self, id: int) -> Optimizer:
        seen = {id}
        while self[id].wraps and self[id].wraps[0] not in seen:
            seen.add(id := self[id].wraps[0])
        return self[id]

    def holding(self, parameters: Mask) -> list[Optimizer]:
        return [o for o in self._living.values() if o.parameters & parameters and not o.wraps]

    def on_param_groups(self, holds: events.ParamGroups) -> None:
        optimizer = self[holds.optimizer]
        optimizer.alive = bool(holds.groups or holds.wraps)
        if optimizer.alive:
            self._living[optimizer.id] = optimizer
            optimizer.groups = [self._catalog.mask(group) for group in holds.groups]
            optimizer.parameters = union(optimizer.groups)
            optimizer.wraps = holds.wraps
        else:
            self._living.pop(optimizer.id, None)
        self.held = union([living.parameters for living in self._living.values()])
        self.ever_held |= self.held

    def take_attachments(self, attachments: events.Attachments) -> None:
        optimizer = self[attachments.optimizer]
        optimizer.per_sample = frameworks.PER_SAMPLE_ATTRIBUTES.intersection(attachments.names)
        optimizer.used_per_sample &= optimizer.per_sample
        optimizer.is_dp_optimizer |= bool(optimizer.per_sample)
        self.innermost(optimizer.id).is_dp_optimizer |= optimizer.is_dp_optimizer
