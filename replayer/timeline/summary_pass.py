"""Collects one process's timings and scalars for the HTML page, as an observer of its replay."""

import enum
import math
from collections import defaultdict
from typing import Any, NamedTuple

from ...traces.records import definitions, events
from ...traces.records.kinds import Record
from ..engine.observer import Observer
from ..state.calls import Call
from ..state.training_state import State
from .curves import Curve
from .lanes import PHASES, Lane, Phase, Span, Spans, StepRange, StepRanges

# Far deeper than real calls nest. Deeper calls, which only a forged trace has, are not drawn.
_MAX_DEPTH = 32

# One chart cannot tell more parameter groups apart.
_MAX_PARAM_GROUPS = 4

# These events take no time, and are drawn as marks.
_INSTANTS = (events.OptimizerBuilt, events.SetMode, events.Checkpoint, events.Stall)


class Quantity(enum.Enum):
    """A value that is charted against the step."""

    LOSS = enum.auto()
    DEVICE_MEMORY = enum.auto()
    HOST_MEMORY = enum.auto()
    STEP_TIME = enum.auto()
    GRADIENT_NORM = enum.auto()


class Group(NamedTuple):
    """An optimizer's parameter group."""

    optimizer: int
    type_name: str
    number: int


class _OpenCall(NamedTuple):
    start: int
    depth: int


class SummaryPass(Observer):
    """Fills in one process's lane, and adds its values to `curves`, which ranks may share.

    `learning_rates` holds the rate that each parameter group had as each step ended.
    """

    event_types = (
        *_INSTANTS,
        events.Gap,
        events.Uncaught,
        events.Scalar,
        events.LearningRates,
        events.HostMemory,
        events.DeviceMemory,
    )

    def __init__(
        self,
        state: State,
        lane: Lane,
        curves: dict[Quantity, Curve],
        spans: Spans,
        step_ranges: StepRanges,
    ) -> None:
        self.learning_rates: dict[Group, Curve] = defaultdict(Curve)
        self._state = state
        self._lane = lane
        self._curves = curves
        self._spans = spans
        self._step_ranges = step_ranges
        self._open_calls: dict[Call[Any] | None, _OpenCall] = {}
        self._step_start: int | None = None
        # Step time counts from the first batch, forward or backward, which leaves out the setup.
        self._work_start: int | None = None
        self._time_by_phase = [0] * len(Phase)
        self._current_lrs: dict[Group, float] = {}
        self._loss_scale = 1.0  # applies to the next loss only

    def on_call(self, call: Call[Any]) -> None:
        now = self._state.time
        if self._step_start is None:
            self._step_start = now
        if self._work_start is None and PHASES[type(call.event)] <= Phase.BACKWARD:
            self._work_start, self._time_by_phase = now, [0] * len(Phase)
        caller = self._open_calls.get(call.parent)
        self._open_calls[call] = _OpenCall(now, caller.depth + 1 if caller else 0)

    def on_call_end(self, call: Call[Any]) -> None:
        (start, depth), now = self._open_calls.pop(call), self._state.time
        if depth == 0:
            self._time_by_phase[PHASES[type(call.event)]] += now - start
        if depth < _MAX_DEPTH:
            raised = call.failure.name if call.failure else ""
            self._spans.add(Span(call.event, call.step, start, now, depth, raised))

    def on_step_end(self, step: int) -> None:
        now, next_step = self._state.time, self._state.step
        if self._work_start is not None and next_step == step + 1:
            self._curves[Quantity.STEP_TIME].add(step, (now - self._work_start) / 1e6)
        for group, lr in self._current_lrs.items():
            self.learning_rates[group].add(step, lr)
        self._add_step(step, next_step, now)
        self._step_start = self._work_start = now

    def on_event(self, event: Record) -> None:
        state = self._state
        if isinstance(event, events.Scalar):
            self._on_scalar(event)
        elif isinstance(event, events.LearningRates):
            self._on_learning_rates(event)
        elif isinstance(event, events.HostMemory):
            self._curves[Quantity.HOST_MEMORY].add(state.step, event.resident)
        elif isinstance(event, events.DeviceMemory):
            fullest = state.memory.fullest_device or event
            self._curves[Quantity.DEVICE_MEMORY].add(state.step, fullest.allocated)
        elif isinstance(event, events.Gap):
            self._open_calls.clear()
            self._work_start = None
            if state.time:  # a gap at the very start has no time to be drawn at
                self._add_instant(event)
        elif isinstance(event, events.Uncaught):
            if state.ending.uncaught is not None:
                self._add_instant(state.ending.uncaught.event)
        else:
            self._add_instant(event)

    def finish(self) -> None:
        """Complete the lane. Call this once the replay has ended."""
        state, lane, ending = self._state, self._lane, self._state.ending
        # An interpreter can take longer to shut down than a short job takes to train.
        lane.end = state.time if ending.script_ended else max(lane.end, state.time)
        # A call that hung lasted until the process was stopped.
        end = lane.end if ending.open_calls else state.time
        for call in ending.open_calls:
            start, depth = self._open_calls[call]
            if depth < _MAX_DEPTH:
                self._spans.add(Span(call.event, call.step, start, end, depth, is_open=True))
        if any(self._time_by_phase) or ending.open_calls:
            self._add_step(state.step, state.step + 1, end, is_open=True)
        lane.is_read, lane.spans, lane.step_ranges = True, self._spans.all, self._step_ranges.all
        lane.ending, lane.failed = ending.describe(), ending.failed

    def _add_instant(self, event: Any) -> None:
        state = self._state
        depth = min(state.calls.depth, _MAX_DEPTH)
        self._spans.add(Span(event, state.step, state.time, state.time, depth))

    def _add_step(self, step: int, next_step: int, end: int, is_open: bool = False) -> None:
        start = self._step_start or end
        self._spans.add(Span(events.StepEnd(next_step), step, start, end, is_open=is_open))
        start = self._work_start or start
        self._step_ranges.add(StepRange(step, next_step - 1, start, end, self._time_by_phase))
        self._time_by_phase = [0] * len(Phase)

    def _on_scalar(self, scalar: events.Scalar) -> None:
        if scalar.subject == events.LOSS:
            self._curves[Quantity.LOSS].add(self._state.step, scalar.value / self._loss_scale)
            self._loss_scale = 1.0
        elif scalar.subject == events.GRADIENT_NORM:
            self._curves[Quantity.GRADIENT_NORM].add(self._state.step, scalar.value)
        elif scalar.subject == events.LOSS_SCALE and 0 < scalar.value < math.inf:
            self._loss_scale = scalar.value

    def _on_learning_rates(self, event: events.LearningRates) -> None:
        name = self._state.definitions.class_name(definitions.Optimizer, event.optimizer)
        for number, lr in enumerate(event.rates[:_MAX_PARAM_GROUPS]):
            group = Group(event.optimizer, name, number)
            has_room = group in self._current_lrs or len(self._current_lrs) < _MAX_PARAM_GROUPS
            if lr is not None and has_room:
                self._current_lrs[group] = lr
