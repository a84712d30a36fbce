"""One process as a trace viewer draws it: slices that nest on each track, marks and counters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...traces.records import definitions, events, ops
from ...traces.records.kinds import Record
from .. import torch_errors
from ..engine import reorder_async
from ..engine.observer import Observer
from ..engine.replay import Replay
from ..engine.run import Process
from ..engine.selection import Selection
from ..locations import Locator
from ..state.calls import Call, Location
from ..state.definitions import DefinitionTable
from ..state.optimizers import Optimizer
from ..state.training_state import ModeChange, State
from .labels import CallLabels, shapes

Details = dict[str, str | int | float]

_MEBIBYTE = 1 << 20
_OP = "op"


class Track(NamedTuple):
    """A row in the viewer: a thread or, with a negative id, the steps or the op windows."""

    id: int
    name: str


_STEPS = Track(-2, "steps")
_WINDOWS = Track(-1, "op windows")
_MAIN = Track(0, "MainThread")


class Begin(NamedTuple):
    """The start of a slice."""

    time: int
    track: Track
    name: str
    category: str
    details: Details


class End(NamedTuple):
    """The end of the innermost slice on a track."""

    time: int
    track: Track
    details: Details


class Mark(NamedTuple):
    """Something that happened at one instant."""

    time: int
    track: Track
    name: str
    details: Details


class CounterValue(NamedTuple):
    """A new value of a counter, such as the loss."""

    time: int
    counter: str
    value: float


TrackEvent = Begin | End | Mark | CounterValue


class _Slice(NamedTuple):
    """An open slice. It is shown only if it began in a chosen step."""

    category: str
    is_shown: bool


def track_events(process: Process, selection: Selection, locator: Locator) -> Iterator[TrackEvent]:
    """Yield a process's track events in order of time.

    Every slice ends, and one that begins in a chosen step is shown whole.
    """
    state = State(DefinitionTable(process.stream.definitions()))
    builder = _TrackBuilder(state, process, selection, locator)
    replay = Replay(state, builder)
    for time, event in reorder_async.in_order(process.stream):
        builder.advance_clock(time)
        replay.advance(((time, event),))
        builder.draw(event)
        yield from builder.pending
        builder.pending.clear()
        if selection.is_past(state.step) and not builder.has_unfinished():
            return
    builder.finish()
    yield from builder.pending


class _TrackBuilder(Observer):
    """Turns a replay into track events, which collect in `pending` until the caller takes them."""

    def __init__(
        self, state: State, process: Process, selection: Selection, locator: Locator
    ) -> None:
        self.pending: list[TrackEvent] = []
        self._state = state
        self._process = process
        self._selection = selection
        self._labels = CallLabels(state, locator)
        self._time = process.definition.started if process.definition else 0
        self._threads = {_MAIN.id: _MAIN}
        self._thread = _MAIN
        self._open: dict[Track, list[_Slice]] = defaultdict(list)
        self._held: dict[str, float] = {}  # counters as they stood before the chosen steps
        self._unfinished = {call.order for call in process.ending.open_calls}
        self._why_unfinished = "never returned" if process.stream.closed else "end not recorded"

    def advance_clock(self, time: int) -> None:
        # Times go back after a lost frame, and a viewer would then nest the slices wrongly.
        self._time = max(self._time, time)
        if self._process.rank is not None and not self._open[_STEPS]:
            self._begin_step()

    def has_unfinished(self) -> bool:
        return any(slice.is_shown for slices in self._open.values() for slice in slices)

    def finish(self) -> None:
        ending = self._process.ending
        self._time = max(self._time, ending.ended_at or 0)
        self._end_all({"outcome": self._why_unfinished})
        self._end(_STEPS, {})
        self._thread = _MAIN
        self._mark(f"the process {ending.describe()}")

    def on_call(self, call: Call[Any]) -> None:
        name = self._labels.call(call)
        if call.order in self._unfinished:
            name += f" ({self._why_unfinished})"
        details = self._place(call)
        if isinstance(call.event, events.Collective) and call.event.shapes:
            details["tensors"] = f"{call.event.dtype} {shapes(call.event.shapes)}"
        self._begin(self._thread, name, type(call.event).__name__, details)

    def on_call_end(self, call: Call[Any]) -> None:
        self._end_op({})
        failure = call.failure
        self._end(self._thread, {"raised": self._labels.failure(failure)} if failure else {})

    def on_step_end(self, step: int) -> None:
        self._end(_STEPS, {})
        self._begin_step()

    def on_mode_change(self, change: ModeChange) -> None:
        self._mark(self._labels.mode_change(change), self._place(change))

    def on_build(self, optimizer: Optimizer) -> None:
        self._mark(self._labels.build(optimizer), self._place(optimizer.built))

    def draw(self, event: Record) -> None:
        """Draw an event that has no callback of its own, after the replay has applied it."""
        match event:
            case events.Thread():
                track = Track(event.id, event.name or f"thread {event.id}")
                self._thread = self._threads.setdefault(event.id, track)
            case events.Gap():
                self._end_all({"outcome": "end not recorded"})
                self._mark("events are missing", {"reason": event.reason})
            case ops.WindowOpen():
                self._end(_WINDOWS, {})
                self._begin(_WINDOWS, "op window", "window", {"opened by": event.reason})
            case ops.WindowClose():
                self._end_op({})
                self._end(_WINDOWS, {"closed by": event.reason})
            case ops.Op():
                self._begin_op(event)
            case ops.OpResult():
                self._end_op(self._tensors("outputs", event.outputs))
            case ops.OpFailure():
                self._end_op({"outcome": "raised"})
            case _:
                self._draw_counter(event)
                self._draw_mark(event)

    def _draw_counter(self, event: Record) -> None:
        match event:
            case events.Scalar():
                self._count(event.subject, event.value)
            case events.LearningRates():
                owner = f"{self._state.optimizers[event.optimizer].name} #{event.optimizer}"
                for group, lr in enumerate(event.rates):
                    if lr is not None:
                        self._count(f"learning rate, {owner}, group {group}", lr)
            case events.HostMemory():
                self._count("resident MiB", event.resident / _MEBIBYTE)
            case events.DeviceMemory():
                device = f"{event.device_type}:{event.device}"
                self._count(f"{device} allocated MiB", event.allocated / _MEBIBYTE)
                self._count(f"{device} reserved MiB", event.reserved / _MEBIBYTE)

    def _draw_mark(self, event: Record) -> None:
        match event:
            case events.Failure() if not torch_errors.is_control_flow(event.type_name):
                details = {**self._place_of(event.stack), "message": event.message}
                self._mark(event.type_name, details)
            case events.Checkpoint():
                self._mark(
                    "torch.save" if event.saved else "torch.load", self._place_of(event.stack)
                )
            case events.Compiled():
                self._mark("torch.compile", self._place_of(event.stack))
            case events.GraphReplay():
                self._mark("CUDA graph replay", self._place_of(event.stack))
            case events.Stall():
                self._mark("stalled", self._place_of(event.stack))
            case events.ProbeOff():
                self._mark(f"the {event.probe} probe went off", {"reason": event.reason})

    def _begin_step(self) -> None:
        self._begin(_STEPS, f"step {self._state.step}", "step", {"step": self._state.step})
        held, self._held = self._held, {}
        for counter, value in held.items():
            self._count(counter, value)

    def _begin_op(self, op: ops.Op) -> None:
        self._end_op({})
        operator = self._state.definitions.get(definitions.Operator, op.operator)
        details = self._place_of(op.stack) | self._tensors("inputs", [id for id, _ in op.inputs])
        if op.module:
            details["module"] = op.module
        self._begin(self._thread, operator.name if operator else "unknown op", _OP, details)

    def _end_op(self, details: Details) -> None:
        """End the innermost slice if it is an op.

        An op gets no result if its window closes first.
        """
        slices = self._open[self._thread]
        if slices and slices[-1].category == _OP:
            self._end(self._thread, details)

    def _begin(self, track: Track, name: str, category: str, details: Details) -> None:
        is_shown = self._selection.covers(self._state.step)
        self._open[track].append(_Slice(category, is_shown))
        if is_shown:
            self.pending.append(Begin(self._time, track, name, category, details))

    def _end(self, track: Track, details: Details) -> None:
        if self._open[track] and self._open[track].pop().is_shown:
            self.pending.append(End(self._time, track, details))

    def _end_all(self, details: Details) -> None:
        for track, slices in self._open.items():
            while slices and track != _STEPS:
                self._end(track, {} if track == _WINDOWS else details)

    def _mark(self, name: str, details: Details | None = None) -> None:
        if self._selection.covers(self._state.step):
            self.pending.append(Mark(self._time, self._thread, name, details or {}))

    def _count(self, counter: str, value: float) -> None:
        """Set a counter or, before the chosen steps, hold its value back until they begin."""
        if not math.isfinite(value):  # a counter cannot draw it
            self._mark(f"{counter} is {value}")
        elif self._selection.covers(self._state.step):
            self.pending.append(CounterValue(self._time, counter, value))
        else:
            self._held[counter] = value

    def _place_of(self, stack: int) -> Details:
        state = self._state
        frames = state.calls.full_stack(state.definitions.stack(stack))
        return self._place(Location(frames, state.step, state.order))

    def _place(self, location: Location | None) -> Details:
        """Return the step and the user's line, as details of a slice or mark."""
        details: Details = {"step": self._state.step} if self._process.rank is not None else {}
        if location is not None and (site := self._labels.site(location)) is not None:
            details["line"] = f"{site.file}:{site.line}"
        return details

    def _tensors(self, label: str, ids: Iterable[int]) -> Details:
        known = self._state.window.tensors if self._state.window else {}
        listed = shapes(known[id].shape for id in ids if id in known)
        return {label: listed} if listed else {}
