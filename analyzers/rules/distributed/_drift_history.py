"""Replays one rank again, for the samples of some weights and for what was done to them."""

from typing import Any, NamedTuple

from ....replayer.engine.observer import Observer
from ....replayer.foldable import is_within
from ....replayer.state import reductions
from ....replayer.state.calls import Call, Location
from ....replayer.state.clipping import Clipping
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op, ancestors
from ....replayer.state.optimizers import Update
from ....replayer.state.schedulers import Schedule
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine import randomness

# Samples of all weights are at most 1,024 steps apart.
_MAX_UPDATES = 2048
_MAX_LOADS = 64


class Samples(Observer):
    """Collects the first digest of these parameters in each step."""

    def __init__(self, state: State, parameters: Mask) -> None:
        self.state, self._parameters = state, parameters
        self.digests: dict[int, dict[int, int]] = {}  # by parameter and step

    def on_values(self, values: events.Values) -> None:
        if values.subject in (events.WEIGHTS, events.FROZEN_WEIGHTS):
            for parameter, digest in zip(values.keys, values.digests, strict=False):
                if parameter >= 0 and self._parameters >> parameter & 1:
                    self.digests.setdefault(parameter, {}).setdefault(self.state.step, digest)


class UpdateFacts(NamedTuple):
    """What went into one update. `scheduler` is the step that set its rates, if one did."""

    call: Call[Any]
    lrs: tuple[float | None, ...]
    scheduler: Call[Any] | None
    backward: BackwardPass | None
    clipping: Clipping | None
    skipped: bool
    is_rate_overwritten: bool


class Scheduled(NamedTuple):
    """A scheduler's step, and the rates that it left."""

    call: Call[Any]
    lrs: tuple[float | None, ...]


def scheduled(state: State, call: Call[Any]) -> Scheduled:
    return Scheduled(call, state.optimizers.innermost(call.event.optimizer).learning_rates)


def facts_of(update: Update, last: Scheduled | None) -> UpdateFacts:
    backward = update.sources[-1] if update.sources else None
    clipping = update.clippings[-1] if update.clippings else None
    lrs = update.optimizer.learning_rates
    scheduler = last.call if last and last.lrs == lrs else None
    is_overwritten = bool(
        last and not scheduler and last.call.event.optimizer == update.optimizer.id
    )
    return UpdateFacts(
        update.call, lrs, scheduler, backward, clipping, update.skipped, is_overwritten
    )


class History(Observer):
    """What happened to some parameters in some steps, and to their optimizer before that too."""

    call_types = (events.LoadWeights, events.LoadOptimizerState)
    event_types = (events.GeneratorState,)

    def __init__(self, state: State, parameters: Mask, steps: range) -> None:
        self.state, self.parameters, self._steps = state, parameters, steps
        self.updates: list[UpdateFacts] = []
        self.weight_loads: list[Call[Any]] = []
        self.state_loads: list[Call[Any]] = []
        self.seeding: tuple[Location, int] | None = None  # the last, with its seed
        # Any op window may show how the loop treats them.
        self.early_use: reductions.EarlyUse | None = None
        self.lost_reduction: Op | None = None
        self.own_write: Op | None = None
        self.random_write: Op | None = None  # the op that drew what went into them
        self.step_call: Call[Any] | None = None  # the last in those steps, or else any
        self._scheduler: Scheduled | None = None

    def on_call(self, call: Call[Any]) -> None:
        state, event = self.state, call.event
        if call.step > self._steps.stop or call.enclosing(type(event)) is not call:
            return
        if isinstance(event, events.LoadOptimizerState):
            if event.entries and state.optimizers[event.optimizer].parameters & self.parameters:
                self.state_loads = [*self.state_loads[-_MAX_LOADS:], call]
        elif state.definitions.mask(event.parameters) & self.parameters:
            self.weight_loads = [*self.weight_loads[-_MAX_LOADS:], call]

    def on_event(self, event: Any) -> None:
        if event.seed is not None and self.state.step <= self._steps.stop:
            at = Location(self.state.definitions.stack(event.stack), self.state.step, 0)
            self.seeding = (at, event.seed)

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._scheduler = scheduled(self.state, call)

    def on_update(self, update: Update) -> None:
        if update.optimizer.parameters & self.parameters:
            if is_within(update.call.step, self._steps) and len(self.updates) < _MAX_UPDATES:
                self.updates.append(facts_of(update, self._scheduler))
            if is_within(update.call.step, self._steps) or self.step_call is None:
                self.step_call = update.call

    def on_window(self, window: Window) -> None:
        if not window.ops or window.ops[0].step >= max(1, self._steps.stop):
            return
        own = [
            each for each in reductions.of_gradients(window) if each.parameters & self.parameters
        ]
        uses = (
            use for use in reductions.early_uses(window) if use.collective in {r.op for r in own}
        )
        self.early_use = self.early_use or next(uses, None)
        self.lost_reduction = self.lost_reduction or next((r.op for r in own if r.is_lost), None)
        # A step's first sample may come after its forward.
        earlier = (
            op
            for op in window.ops
            if op.step in self._steps
            or (op.step == self._steps.stop == 0 and op.within(events.Forward))
        )
        writes = list(filter(self._writes, earlier))
        outside_steps = (op for op in writes if not op.within(events.Step) and not op.collective)
        self.own_write = self.own_write or next(outside_steps, None)
        # Dropout in the forward is meant to differ between ranks. Its result is reduced.
        drawn = (op for op in ancestors(writes) if randomness.draws(op) and not op.reads_attached)
        direct = [op for op in drawn if not op.within(events.Forward)]
        self.random_write = self.random_write or min(direct, key=lambda op: op.order, default=None)

    def _writes(self, op: Op) -> bool:
        written = (use for use in op.inputs if use.tensor.id in op.event.writes)
        return any(self._is_own(use) for use in written)

    def _is_own(self, use: Any) -> bool:
        """Whether a tensor is one of the parameters, or its `.data`."""
        aliased = (s.parameters for s in use.sources if s.name == "detach")
        direct = 0 if use.tensor.parameter is None else 1 << max(0, use.tensor.parameter)
        return any(mask & self.parameters for mask in (direct, *aliased))
