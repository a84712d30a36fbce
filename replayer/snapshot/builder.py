"""Copies the replayed state into a `Snapshot`."""

from collections.abc import Iterator
from typing import Any, Literal

from ...traces.records import events
from ..engine.observer import Observer
from ..state.calls import Call, Location
from ..state.collectives import GroupHistory
from ..state.definitions import Mask, mask_of, members
from ..state.gradients import Contribution
from ..state.memory import HOST
from ..state.op_window import BackwardPass
from ..state.optimizers import Optimizer, Update
from ..state.schedulers import Schedule
from ..state.training_state import State
from .types import (
    CollectiveCall,
    GradientSource,
    GroupState,
    LoaderState,
    MemoryState,
    ModelState,
    OptimizerState,
    ParameterState,
    Place,
    Snapshot,
)

# In a mixture of experts, each backward may write a different set of parameters.
_MAX_SETS = 256

# A job may build a loader for every epoch.
_MAX_LOADERS = 16


class _Occurrences:
    """Counts how often something happened to each parameter.

    The same sets recur in every step, so counts are kept by set, and spread over parameters on
    demand.
    """

    def __init__(self) -> None:
        self._by_set: dict[Mask, tuple[int, Location]] = {}  # oldest first
        self._by_parameter: dict[int, tuple[int, Location]] = {}

    def add(self, parameters: Mask, location: Location) -> None:
        count, _ = self._by_set.pop(parameters, (0, location))
        self._by_set[parameters] = (count + 1, location)
        if len(self._by_set) > _MAX_SETS:
            self._spread()

    def of(self, parameter: int) -> tuple[int, Location | None]:
        """Return a parameter's count, and the location of the last occurrence."""
        self._spread()
        return self._by_parameter.get(parameter, (0, None))

    def _spread(self) -> None:
        for parameters, (count, location) in self._by_set.items():
            for parameter in members(parameters):
                earlier, _ = self._by_parameter.get(parameter, (0, location))
                self._by_parameter[parameter] = (earlier + count, location)
        self._by_set.clear()


class SnapshotBuilder(Observer):
    """Collects what a snapshot needs beyond the state. `snapshot` is set once `step` has ended."""

    def __init__(self, state: State, rank: int, step: int | None) -> None:
        self._state = state
        self._rank = rank
        self._step = step
        self._written, self._updated = _Occurrences(), _Occurrences()
        self._memory_step = 0
        self.snapshot: Snapshot | None = None

    def on_backward(self, backward: BackwardPass) -> None:
        self._written.add(backward.written, backward.call)

    def on_update(self, update: Update) -> None:
        self._updated.add(update.optimizer.last_updated, update.call)

    def on_memory(self) -> None:
        self._memory_step = self._state.step

    def on_step_end(self, step: int) -> None:
        # After a gap, the end that follows may be a later step's.
        if step == self._step and self._state.step == step + 1:
            self.snapshot = self.build(step, finished=True)

    def build(self, step: int, finished: bool) -> Snapshot:
        """Return a snapshot of the state as it is now."""
        state, backward = self._state, self._state.last_backward
        optimizers = [optimizer for optimizer in state.optimizers.inner() if optimizer.alive]
        known = state.parameters.in_modules | state.optimizers.held
        return Snapshot(
            self._rank,
            step,
            finished,
            loss=backward.loss if backward is not None and backward.call.step == step else None,
            loss_scale=state.loss_scale,
            parameters=tuple(self._parameter(p, optimizers) for p in members(known)),
            optimizers=tuple(_optimizer(o, state.schedules.driving(o)) for o in optimizers),
            models=tuple(self._models()),
            loaders=tuple(self._loaders()),
            groups=tuple(self._groups()),
            memory=tuple(self._memory()),
        )

    def _parameter(self, id: int, optimizers: list[Optimizer]) -> ParameterState:
        state, parameters, bit = self._state, self._state.parameters, 1 << id
        definition = parameters.definition(id)
        layout = parameters.layout(id) if parameters.in_modules & bit else None
        holders = [n for n, optimizer in enumerate(optimizers) if optimizer.parameters & bit]
        updates, last_update = self._updated.of(id)
        return ParameterState(
            parameters.name(id),
            model=state.module_name(layout.module) if layout else None,
            shape=parameters.shape(id),
            dtype=definition.dtype if definition else "",
            device=definition.device if definition else "",
            made_at=Place(None, parameters.made_at(id)),
            requires_grad=bool(parameters.trainable & bit),
            has_grad=bool(state.gradients.present & bit),
            gradient=tuple(map(_source, state.gradients.on(bit))),
            optimizers=tuple(holders),
            learning_rate=_learning_rate(optimizers[holders[0]], id) if holders else None,
            backward_passes=self._written.of(id)[0],
            updates=updates,
            last_update=_place(last_update),
            changed=bool(parameters.changed & bit) if parameters.compared & bit else None,
            non_finite=bool(parameters.non_finite & bit),
        )

    def _models(self) -> Iterator[ModelState]:
        state, parameters = self._state, self._state.parameters
        layouts = filter(None, map(parameters.layout, members(parameters.in_modules)))
        for layout in {layout.module: layout for layout in layouts}.values():
            contents = mask_of(layout.parameters)
            in_eval = contents & parameters.in_eval
            mode: Literal["train", "eval", "mixed"]
            mode = "eval" if in_eval == contents else "mixed" if in_eval else "train"
            set_at = _place(state.last_mode_change(contents))
            yield ModelState(state.module_name(layout.module), mode, set_at)

    def _loaders(self) -> Iterator[LoaderState]:
        used = [(it.current, it) for it in self._state.data.loaders.values() if it.current]
        latest = sorted(used, key=lambda pair: pair[0].began.order)[-_MAX_LOADERS:]
        for current, loader in sorted(latest, key=lambda pair: pair[1].id):
            definition = loader.definition
            yield LoaderState(
                dataset=definition.dataset_type.rpartition(".")[2] if definition else "dataset",
                built_at=Place(None, loader.built.stack),
                batch_size=definition.batch_size if definition else None,
                passes=loader.passes,
                position=loader.position,
                batches=loader.batches,
                exhausted=current.ended,
            )

    def _groups(self) -> Iterator[GroupState]:
        state, collectives = self._state, self._state.collectives
        open_calls = [c for c in state.calls.still_open() if isinstance(c.event, events.Collective)]
        keys = {call: collectives.key(call.event.group, state.definitions) for call in open_calls}
        for key in dict.fromkeys([*collectives.groups, *filter(None, keys.values())]):
            if key.generation != collectives.generation:
                continue
            group = collectives.groups.get(key) or GroupHistory()
            pending = [call for call in open_calls if keys[call] == key]
            progress = collectives.progress.get(key.name) if state.ending.stall else None
            if progress is not None and (behind := progress.enqueued - progress.completed) > 0:
                pending = list(dict.fromkeys([*list(group.recent)[-behind:], *pending]))
            last = _collective(group.recent[-1]) if group.recent else None
            yield GroupState(
                key.name, key.ranks, group.history.count, last, tuple(map(_collective, pending))
            )

    def _memory(self) -> Iterator[MemoryState]:
        memory = self._state.memory
        if memory.resident:
            peak = max(memory.peaks.get(HOST, 0), memory.resident)
            yield MemoryState(HOST, memory.resident, peak, self._memory_step)
        for number, device in sorted(memory.devices.items()):
            yield MemoryState(
                f"{device.device_type}:{number}", device.allocated, device.peak, self._memory_step
            )


def _place(location: Location | None) -> Place | None:
    return Place(location.step, location.stack) if location is not None else None


def _source(contribution: Contribution) -> GradientSource:
    source, clipping = contribution.source, contribution.clipping
    return GradientSource(
        backward=_place(source.call if source else None),
        passes=contribution.count,
        clipped_at=_place(clipping.call if clipping and not clipping.only_measures else None),
        used_at=_place(max(contribution.used.values(), key=lambda c: c.order, default=None)),
    )


def _learning_rate(optimizer: Optimizer, parameter: int) -> float | None:
    group = optimizer.group_of(parameter)
    return (
        optimizer.learning_rates[group]
        if group is not None and group < len(optimizer.learning_rates)
        else None
    )


def _optimizer(optimizer: Optimizer, schedule: Schedule | None) -> OptimizerState:
    return OptimizerState(
        optimizer.name,
        built_at=_place(optimizer.built),
        parameters=optimizer.parameters.bit_count(),
        learning_rates=optimizer.learning_rates,
        updates=optimizer.updates,
        scheduler=schedule.name if schedule else None,
        scheduler_steps=schedule.steps if schedule else 0,
    )


def _collective(call: Call[Any]) -> CollectiveCall:
    return CollectiveCall(call.event.operation, call.event.shapes, Place(call.step, call.stack))
