"""Turns one process's events into a sequence of calls that can be compared with another run's.

Ids, times, line numbers and file names are left out of the comparison, and so is anything that
depends on thread scheduling. All of these differ between two runs that train identically.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ...replayer.engine.observer import Observer
from ...replayer.engine.ranks import RankProcess
from ...replayer.locations import Locator
from ...replayer.state.calls import Call, Location
from ...replayer.state.definitions import Mask, members
from ...replayer.state.op_window import BackwardPass
from ...replayer.state.optimizers import Optimizer, Update
from ...replayer.state.schedulers import Schedule
from ...replayer.state.training_state import ModeChange
from ...replayer.timeline import labels
from ...replayer.timeline.labels import CallLabels
from ...traces.format.block import Timed
from ...traces.records import events
from .compared_call import ComparedCall, DifferenceKind, Digest, MeasurementKey

# A recorder that names no core read only some gradients after this many backward passes.
_FULLY_SCANNED_PASSES = 4

# These probes only add measurements. If one fails, the sequence of calls is still complete.
_SAMPLING_PROBES = ("indices", "workers", "memory", "lifetimes", "samples", "windows")


class CallSequence(Observer):
    """Replays one process, and yields a `ComparedCall` for each of its calls.

    The sequence stops at the first gap in the recorded calls, and `truncation_reason` then says
    why.
    """

    def __init__(self, rank_process: RankProcess, locator: Locator) -> None:
        self._rank_process = rank_process
        self.state = state = rank_process.new_state()
        self.call_labels = CallLabels(state, locator)
        self.truncation_reason: str | None = None
        self._pending = deque([ComparedCall((), "the start", Location((), 0, 0))])
        self._training_thread = 0
        self._object_numbers: dict[tuple[str, int], int] = {}
        self._object_counts: Counter[str] = Counter()
        self._in_eval: Mask = 0
        self._measured_modules: dict[int, Mask] = {}  # the parameters of each module
        self._names_computed_for: tuple[Mask, Mask] = (0, 0)
        self._names: dict[int, str] = {}

    def __iter__(self) -> Iterator[ComparedCall]:
        for _ in self._rank_process.play(self.state, self, self._measure_samples):
            while len(self._pending) > 1:  # the last call may still gain measurements
                yield self._pending.popleft()
            if self.truncation_reason:
                break
        yield from self._pending
        ending = self.state.ending
        has_end = ending.ended_at is not None or ending.has_known_cause
        if not self.truncation_reason and not (self._rank_process.stream.closed and has_end):
            self.truncation_reason = "its end is missing"
        if not self.truncation_reason:
            last = ending.failure or ending.exit_call or ending.last_seen
            at = Location(last.stack if last else (), self.state.step, self.state.order)
            label = f"the process {ending.describe()}"
            yield ComparedCall((label,), label, at, DifferenceKind.ENDING)

    def on_call(self, call: Call[Any]) -> None:
        event = call.event
        if call.parent is None and isinstance(event, events.Backward | events.Step):
            self._training_thread = self.state.calls.thread
        is_query = isinstance(event, events.ScalerCall) and event.method == "get_scale"
        if is_query or not self._is_training_thread():
            return
        name = self.call_labels.call(call)
        self._add(self._call_key(event, name), name, call, self._target(event))
        if isinstance(event, events.Forward):
            self._measure_module(event.module)
            layers = MeasurementKey(
                DifferenceKind.SETTING, "how many dropout and batch-norm layers are active"
            )
            self._measure(layers, event.active)
        elif isinstance(event, events.Step):
            self._measure_parameter_count(self.state.optimizers[event.optimizer])
        elif isinstance(event, events.Clip):
            self._measure(MeasurementKey(DifferenceKind.SETTING, "the clipping limit"), event.limit)
        elif isinstance(event, events.Collective):
            tensors = f"{event.dtype} {labels.shapes(event.shapes)}"
            self._measure(MeasurementKey(DifferenceKind.SHAPES, f"the tensors of {name}"), tensors)

    def on_call_end(self, call: Call[Any]) -> None:
        if self._is_training_thread() and (result := self.call_labels.result(call, numbers=False)):
            self._add((result,), self.call_labels.call(call) + result, call)

    def on_mode_change(self, change: ModeChange) -> None:
        before, parameters = self._in_eval, change.parameters
        self._in_eval = before & ~parameters if change.training else before | parameters
        if self._in_eval != before and self._is_training_thread():
            self._add(("mode", change.training), self.call_labels.mode_change(change), change)
            self._measure(
                MeasurementKey(DifferenceKind.PARAMETERS, "how many parameters change mode"),
                parameters.bit_count(),
            )

    def on_build(self, optimizer: Optimizer) -> None:
        if optimizer.built is not None and self._is_training_thread():
            label = self.call_labels.build(optimizer)
            self._add((label,), label, optimizer.built)
            self._number("optimizer", optimizer.id)
            self._measure_parameter_count(optimizer)

    def on_backward(self, backward: BackwardPass) -> None:
        if self._has_exact_gradients():
            key = MeasurementKey(DifferenceKind.GRADIENTS, "how many gradients backward wrote")
            self._measure(key, backward.written.bit_count(), backward.call)

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        self._measure_learning_rates(optimizer, update.call)
        if self._has_exact_gradients():
            key = MeasurementKey(
                DifferenceKind.GRADIENTS, f"how many gradients {optimizer.name} used"
            )
            self._measure(key, update.parameters.bit_count(), update.call)

    def _has_exact_gradients(self) -> bool:
        process = self.state.definitions.process
        return bool(process and process.core) or self.state.backward_passes <= _FULLY_SCANNED_PASSES

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._measure_learning_rates(schedule.optimizer, call)

    def on_input(self, shapes: events.InputShapes) -> None:
        key = MeasurementKey(DifferenceKind.SHAPES, "the shapes of the forward's inputs")
        self._measure(key, labels.shapes(shapes.shapes))

    def on_values(self, values: events.Values) -> None:
        digests = zip(values.keys, map(Digest, values.digests), strict=False)
        if values.subject == events.BATCH:
            for position, digest in digests:
                self._measure(
                    MeasurementKey(DifferenceKind.DATA, "the batch's values", f"tensor {position}"),
                    digest,
                )
        elif values.subject == events.WEIGHTS:
            names, is_initial = self._parameter_names(), self.state.last_backward is None
            title = f"the weights {'before any' if is_initial else 'after the'} update"
            for parameter, digest in digests:
                if parameter in names:
                    created = Location(self.state.parameters.made_at(parameter), 0, 0)
                    at = created if is_initial and created.stack else None
                    self._measure(
                        MeasurementKey(DifferenceKind.WEIGHTS, title, names[parameter]), digest, at
                    )

    def on_gap(self, probe: str | None) -> None:
        if probe not in _SAMPLING_PROBES:
            lost = "events are missing" if probe is None else f"the {probe} probe failed"
            self.truncation_reason = self.truncation_reason or f"{lost} in step {self.state.step}"

    def _measure_samples(self, chunk: Iterable[Timed]) -> Iterator[Timed]:
        """Pass events through, and measure the samples for which `Observer` has no callback."""
        for timed in chunk:
            yield timed
            event = timed[1]
            if type(event) is events.Scalar and event.subject in (
                events.LOSS,
                events.GRADIENT_NORM,
            ):
                kind = (
                    DifferenceKind.LOSS
                    if event.subject == events.LOSS
                    else DifferenceKind.GRADIENTS
                )
                at = self.state.calls.innermost
                self._measure(MeasurementKey(kind, f"the {event.subject}"), event.value, at)
            elif type(event) is events.BatchShapes:
                key = MeasurementKey(DifferenceKind.SHAPES, "the batch's shapes")
                self._measure(key, labels.shapes(event.shapes))
            elif type(event) is events.Indices:
                name = f"the indices of the first {event.batches:,} batches in epoch {event.number}"
                self._measure(MeasurementKey(DifferenceKind.DATA, name), Digest(event.order))
            elif type(event) is events.RandomState:
                self._pending[-1].rng_state = event

    def _is_training_thread(self) -> bool:
        """Return whether the current event is from the training thread, or part of a backward pass.

        Threads that prefetch or log run at unpredictable times, so their calls are not compared.
        Autograd's own threads are included, because they run on behalf of `backward`.
        """
        calls = self.state.calls
        if calls.thread == self._training_thread:
            return True
        return calls.innermost is not None and bool(calls.innermost.enclosing(events.Backward))

    def _add(self, key: tuple[object, ...], label: str, at: Location, target: str = "") -> None:
        if not self.truncation_reason:
            self._pending.append(ComparedCall((*key, target), label, at, target=target))

    def _measure(self, key: MeasurementKey, value: object, at: Location | None = None) -> None:
        """Attach a value to the latest call, unless that call already has one under `key`."""
        if not self.truncation_reason and self._is_training_thread():
            call = self._pending[-1]
            call.measurements.setdefault(key, (value, at or call.at))

    def _measure_parameter_count(self, optimizer: Optimizer) -> None:
        if optimizer.alive and optimizer.parameters:
            name = f"how many parameters {optimizer.name} holds"
            count = optimizer.parameters.bit_count()
            self._measure(MeasurementKey(DifferenceKind.PARAMETERS, name), count, optimizer.built)

    def _measure_learning_rates(self, optimizer: Optimizer, at: Location) -> None:
        for group, lr in enumerate(optimizer.learning_rates):
            if lr is not None:
                part = f"group {group}" if len(optimizer.learning_rates) > 1 else None
                name = f"{optimizer.name}'s learning rate"
                self._measure(MeasurementKey(DifferenceKind.LEARNING_RATE, name, part), lr, at)

    def _measure_module(self, module: int) -> None:
        contents = self.state.contents.get(module, 0)
        if self._measured_modules.get(module) == contents:
            return
        self._measured_modules[module] = contents
        self._measure(
            MeasurementKey(DifferenceKind.PARAMETERS, "how many parameters the model has"),
            contents.bit_count(),
        )
        names = self._parameter_names()
        for id in members(contents):
            if id in names and (definition := self.state.parameters.definition(id)):
                key = MeasurementKey(DifferenceKind.SHAPES, "the parameters' shapes", names[id])
                created = Location(self.state.parameters.made_at(id), 0, 0)
                self._measure(
                    key,
                    f"{definition.dtype} {list(definition.shape)}",
                    created if created.stack else None,
                )

    def _call_key(self, event: Any, name: str) -> tuple[object, ...]:
        """Return what must be equal for two calls to match.

        A model's class name is left out, because the class may only have been renamed.
        """
        match event:
            case events.Forward():
                return "forward", labels.forward_mode(event)
            case events.LoadWeights():
                return "load", event.assign
            case events.ZeroGrad() if event.module:
                return ("clear",)
            case events.Collective():
                group = self.state.collectives.key(event.group, self.state.definitions)
                return name, event.peer, group and group.ranks
        return (name,)

    def _target(self, event: Any) -> str:
        """Name the model or optimizer that a call acts on, numbered by first appearance."""
        if isinstance(event, events.Forward | events.ZeroGrad) and event.module:
            return f"model #{self._number('model', event.module)}"
        if isinstance(event, events.Step | events.ZeroGrad | events.SchedulerStep):
            return f"optimizer #{self._number('optimizer', event.optimizer)}"
        return ""

    def _number(self, kind: str, id: int) -> int:
        if (kind, id) not in self._object_numbers:
            self._object_counts[kind] += 1
            self._object_numbers[kind, id] = self._object_counts[kind]
        return self._object_numbers[kind, id]

    def _parameter_names(self) -> dict[int, str]:
        """Return the name of each live parameter. A name that two models share is numbered."""
        state = self.state
        if self._names_computed_for != (
            live := (state.parameters.in_modules, state.optimizers.held)
        ):
            self._names_computed_for, self._names = live, {}
            uses: Counter[str] = Counter()
            for id in members(live[0] | live[1]):
                name = state.parameters.name(id) if state.parameters.path(id) else "a bare tensor"
                uses[name] += 1
                self._names[id] = name if uses[name] == 1 else f"{name} (#{uses[name]})"
        return self._names
