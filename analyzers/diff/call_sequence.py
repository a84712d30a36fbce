"""A process as a sequence of acts that can be compared with another run's.

No id, time, line number or file name takes part, nor anything that depends on when a thread ran.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ...replayer.engine.observer import Observer
from ...replayer.engine.ranks import RankProcess, Timed
from ...replayer.locations import Locator
from ...replayer.state.calls import Call, Location
from ...replayer.state.definitions import Mask, members
from ...replayer.state.op_window import BackwardPass
from ...replayer.state.optimizers import Optimizer, Update
from ...replayer.state.schedulers import Schedule
from ...replayer.state.training_state import ModeChange
from ...replayer.timeline import labels
from ...replayer.timeline.labels import CallLabels
from ...traces.records import events
from .compared_call import ComparedCall, DifferenceKind, Digest, Subject

# Later on the recorder goes by witnesses, and when it notices a change may depend on timing.
_PASSES_SEEN_IN_FULL = 4

# Without these, every call is still on record.
_PROBES_THAT_ONLY_SAMPLE = ("indices", "workers", "memory", "lifetimes", "samples", "windows")


class CallSequence(Observer):
    """They stop short if the recorder lost sight of the calls, and `blind` then says why."""

    def __init__(self, trainer: RankProcess, locator: Locator) -> None:
        self._trainer = trainer
        self.state = state = trainer.new_state()
        self.words = CallLabels(state, locator)
        self.blind: str | None = None
        self._acts = deque([ComparedCall((), "the start", Location((), 0, 0))])
        self._thread = 0  # the one that trains
        self._numbers: dict[tuple[str, int], int] = {}
        self._met: Counter[str] = Counter()
        self._in_eval: Mask = 0
        self._described: dict[int, Mask] = {}  # each module's parameters, as last read
        self._named: tuple[Mask, Mask] = (0, 0)
        self._names: dict[int, str] = {}

    def __iter__(self) -> Iterator[ComparedCall]:
        for _ in self._trainer.play(self.state, self, self._tap):
            while len(self._acts) > 1:  # the last may yet gain readings
                yield self._acts.popleft()
            if self.blind:
                break
        yield from self._acts
        ending = self.state.ending
        has_end = ending.ended_at is not None or ending.has_known_cause
        if not self.blind and not (self._trainer.stream.closed and has_end):
            self.blind = "its end is missing"
        if not self.blind:
            last = ending.failure or ending.exit_call or ending.last_seen
            at = Location(last.stack if last else (), self.state.step, self.state.order)
            what = f"the process {ending.describe()}"
            yield ComparedCall((what,), what, at, DifferenceKind.ENDING)

    def on_call(self, call: Call[Any]) -> None:
        event = call.event
        if call.parent is None and isinstance(event, events.Backward | events.Step):
            self._thread = self.state.calls.thread
        only_asks = isinstance(event, events.ScalerCall) and event.method == "get_scale"
        if only_asks or not self._is_followed():
            return
        name = self.words.call(call)
        self._add(self._key(event, name), name, call, self._target(event))
        if isinstance(event, events.Forward):
            self._read_module(event.module)
            layers = Subject(
                DifferenceKind.SETTING, "how many dropout and batch-norm layers are active"
            )
            self._read(layers, event.active)
        elif isinstance(event, events.Step):
            self._read_holdings(self.state.optimizers[event.optimizer])
        elif isinstance(event, events.Clip):
            self._read(Subject(DifferenceKind.SETTING, "the clipping limit"), event.limit)
        elif isinstance(event, events.Collective):
            sent = f"{event.dtype} {labels.shapes(event.shapes)}"
            self._read(Subject(DifferenceKind.SHAPES, f"the tensors of {name}"), sent)

    def on_call_end(self, call: Call[Any]) -> None:
        if self._is_followed() and (result := self.words.result(call, numbers=False)):
            self._add((result,), self.words.call(call) + result, call)

    def on_mode_change(self, change: ModeChange) -> None:
        before, parameters = self._in_eval, change.parameters
        self._in_eval = before & ~parameters if change.training else before | parameters
        if self._in_eval != before and self._is_followed():
            self._add(("mode", change.training), self.words.mode_change(change), change)
            self._read(
                Subject(DifferenceKind.PARAMETERS, "how many parameters change mode"),
                parameters.bit_count(),
            )

    def on_build(self, optimizer: Optimizer) -> None:
        if optimizer.built is not None and self._is_followed():
            what = self.words.build(optimizer)
            self._add((what,), what, optimizer.built)
            self._number("optimizer", optimizer.id)
            self._read_holdings(optimizer)

    def on_backward(self, backward: BackwardPass) -> None:
        if self.state.backward_passes <= _PASSES_SEEN_IN_FULL:
            subject = Subject(DifferenceKind.GRADIENTS, "how many gradients backward wrote")
            self._read(subject, backward.written.bit_count(), backward.call)

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        self._read_rates(optimizer, update.call)
        if self.state.backward_passes <= _PASSES_SEEN_IN_FULL:
            subject = Subject(
                DifferenceKind.GRADIENTS, f"how many gradients {optimizer.name} found"
            )
            self._read(subject, update.parameters.bit_count(), update.call)

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._read_rates(schedule.optimizer, call)

    def on_input(self, shapes: events.InputShapes) -> None:
        subject = Subject(DifferenceKind.SHAPES, "the shapes of the forward's inputs")
        self._read(subject, labels.shapes(shapes.shapes))

    def on_values(self, values: events.Values) -> None:
        digests = zip(values.keys, map(Digest, values.digests), strict=False)
        if values.subject == events.BATCH:
            for position, digest in digests:
                self._read(
                    Subject(DifferenceKind.DATA, "the batch's values", f"tensor {position}"), digest
                )
        elif values.subject == events.WEIGHTS:
            names, is_initial = self._parameter_names(), self.state.last_backward is None
            title = f"the weights {'before any' if is_initial else 'after the'} update"
            for parameter, digest in digests:
                if parameter in names:
                    made = Location(self.state.parameters.made_at(parameter), 0, 0)
                    at = made if is_initial and made.stack else None
                    self._read(Subject(DifferenceKind.WEIGHTS, title, names[parameter]), digest, at)

    def on_gap(self, probe: str | None) -> None:
        if probe not in _PROBES_THAT_ONLY_SAMPLE:
            lost = "events are missing" if probe is None else f"the {probe} probe went off"
            self.blind = self.blind or f"{lost} in step {self.state.step}"

    def _tap(self, stretch: Iterable[Timed]) -> Iterator[Timed]:
        """Reads the samples that no observer is told of."""
        for timed in stretch:
            yield timed
            event = timed[1]
            if type(event) is events.Scalar and event.subject != events.LOSS_SCALE:
                kind = (
                    DifferenceKind.LOSS
                    if event.subject == events.LOSS
                    else DifferenceKind.GRADIENTS
                )
                at = self.state.calls.innermost
                self._read(Subject(kind, f"the {event.subject}"), event.value, at)
            elif type(event) is events.BatchShapes:
                subject = Subject(DifferenceKind.SHAPES, "the batch's shapes")
                self._read(subject, labels.shapes(event.shapes))
            elif type(event) is events.Indices:
                name = f"the indices of the first {event.batches:,} batches in pass {event.number}"
                self._read(Subject(DifferenceKind.DATA, name), Digest(event.order))
            elif type(event) is events.RandomState:
                self._acts[-1].generator = event.torch

    def _is_followed(self) -> bool:
        """A thread that prefetches or logs runs when it pleases. Autograd's work for a backward."""
        calls = self.state.calls
        if calls.thread == self._thread:
            return True
        return calls.innermost is not None and bool(calls.innermost.enclosing(events.Backward))

    def _add(self, key: tuple[object, ...], what: str, at: Location, target: str = "") -> None:
        if not self.blind:
            self._acts.append(ComparedCall((*key, target), what, at, target=target))

    def _read(self, subject: Subject, value: object, at: Location | None = None) -> None:
        if not self.blind and self._is_followed():
            act = self._acts[-1]
            act.readings.setdefault(subject, (value, at or act.at))

    def _read_holdings(self, optimizer: Optimizer) -> None:
        if optimizer.alive and optimizer.parameters:
            name = f"how many parameters {optimizer.name} holds"
            count = optimizer.parameters.bit_count()
            self._read(Subject(DifferenceKind.PARAMETERS, name), count, optimizer.built)

    def _read_rates(self, optimizer: Optimizer, at: Location) -> None:
        for group, rate in enumerate(optimizer.learning_rates):
            if rate is not None:
                part = f"group {group}" if len(optimizer.learning_rates) > 1 else None
                name = f"{optimizer.name}'s learning rate"
                self._read(Subject(DifferenceKind.LEARNING_RATE, name, part), rate, at)

    def _read_module(self, module: int) -> None:
        contents = self.state.contents.get(module, 0)
        if self._described.get(module) == contents:
            return
        self._described[module] = contents
        self._read(
            Subject(DifferenceKind.PARAMETERS, "how many parameters the model has"),
            contents.bit_count(),
        )
        names = self._parameter_names()
        for id in members(contents):
            if id in names and (found := self.state.parameters.definition(id)):
                subject = Subject(DifferenceKind.SHAPES, "the parameters' shapes", names[id])
                made = Location(self.state.parameters.made_at(id), 0, 0)
                self._read(
                    subject, f"{found.dtype} {list(found.shape)}", made if made.stack else None
                )

    def _key(self, event: Any, name: str) -> tuple[object, ...]:
        """Without the name of a model's class, which may only have been renamed."""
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
        """Objects go by the order in which the run met them."""
        if isinstance(event, events.Forward | events.ZeroGrad) and event.module:
            return f"model #{self._number('model', event.module)}"
        if isinstance(event, events.Step | events.ZeroGrad | events.SchedulerStep):
            return f"optimizer #{self._number('optimizer', event.optimizer)}"
        return ""

    def _number(self, kind: str, id: int) -> int:
        if (kind, id) not in self._numbers:
            self._met[kind] += 1
            self._numbers[kind, id] = self._met[kind]
        return self._numbers[kind, id]

    def _parameter_names(self) -> dict[int, str]:
        """Of the living. Two models may use the same names, which are then numbered."""
        state = self.state
        if self._named != (living := (state.parameters.in_modules, state.optimizers.held)):
            self._named, self._names = living, {}
            uses: Counter[str] = Counter()
            for id in members(living[0] | living[1]):
                name = state.parameters.name(id) if state.parameters.path(id) else "a bare tensor"
                uses[name] += 1
                self._names[id] = name if uses[name] == 1 else f"{name} (#{uses[name]})"
        return self._names
