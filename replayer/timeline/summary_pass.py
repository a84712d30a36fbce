"""A pass over one process that follows only times and scalars, at a fraction of a replay's cost."""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...traces.records import definitions, events
from ...traces.records.kinds import Record
from ..engine import reorder_async
from ..state.exit_status import Ending
from .curves import Curve
from .lanes import PHASES, Lane, Phase, Span, Spans, StepRange, StepRanges

# Far deeper than real calls nest, and more parameter groups than one chart can tell apart.
_DEEPEST = 32
_MAX_RATES = 4
_REMEMBERED_FAILURES = 64

_INSTANTS = (events.OptimizerBuilt, events.SetMode, events.Checkpoint, events.Stall)


class Quantity(enum.Enum):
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


class Skim:
    """Fills in a `lane` and adds to `curves`. `rates` are the learning rates that steps used."""

    def __init__(
        self, lane: Lane, curves: dict[Quantity, Curve], spans: Spans, stretches: StepRanges
    ) -> None:
        self.rates: dict[Group, Curve] = defaultdict(Curve)
        self._lane, self._curves, self._spans, self._stretches = lane, curves, spans, stretches
        self._time = self._step = self._thread = 0
        self._step_start: int | None = None
        self._work_start: int | None = None  # of the step's time, which leaves out the setup
        self._spent = [0] * len(Phase)
        self._open: dict[int, list[tuple[Any, int, int]]] = defaultdict(list)
        self._rates_now: dict[Group, float] = {}
        self._allocated: dict[int, int] = {}
        self._loss_scale = 1.0
        self._failures: dict[int, events.Failure] = {}
        self._uncaught: events.Failure | None = None
        self._script_ended = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            **dict.fromkeys(PHASES, self._begin),
            **dict.fromkeys(_INSTANTS, self._instant),
            events.Return: self._end,
            events.Raise: self._end,
            events.Thread: self._switch_thread,
            events.Gap: self._gap,
            events.StepEnd: self._step_end,
            events.Scalar: self._scalar,
            events.LearningRates: self._rates,
            events.HostMemory: self._host_memory,
            events.DeviceMemory: self._device_memory,
            events.Failure: self._failure,
            events.Uncaught: self._note_uncaught,
            events.Exit: self._exit,
        }

    def run(self, stream: Iterable[tuple[int, Record]], ending: Ending) -> None:
        """`ending` is what the supervisor saw."""
        handlers = self._handlers
        for self._time, event in reorder_async.in_order(stream):
            if (handler := handlers.get(type(event))) is not None:
                handler(event)
        self._finish(ending)

    def _finish(self, ending: Ending) -> None:
        lane = self._lane
        # An interpreter can take longer to shut down than a short job takes to train.
        lane.end = self._time if self._script_ended else max(lane.end, self._time)
        if any(self._open.values()):
            self._time = lane.end  # a call that hung lasted until the process was stopped
        for calls in self._open.values():
            for depth, (event, step, start) in enumerate(calls):
                self._spans.add(Span(event, step, start, self._time, depth, is_open=True))
        if any(self._spent) or any(self._open.values()):
            self._close_step(events.StepEnd(self._step + 1), is_open=True)
        lane.is_read, lane.spans, lane.step_ranges = True, self._spans.all, self._stretches.all
        if self._uncaught is not None and ending.status != 0:
            lane.ending = f"raised {self._uncaught.type_name.rpartition('.')[2]}"
            lane.failed = True
        elif self._script_ended and ending.status is None:
            lane.ending, lane.failed = "finished", False

    # Calls and steps

    def _begin(self, event: Any) -> None:
        if self._step_start is None:
            self._step_start = self._time
        if self._work_start is None and PHASES[type(event)] <= Phase.BACKWARD:
            self._work_start, self._spent = self._time, [0] * len(Phase)
        if len(calls := self._open[self._thread]) < _DEEPEST:
            calls.append((event, self._step, self._time))

    def _end(self, end: events.Return | events.Raise) -> None:
        if not (calls := self._open[self._thread]):
            return  # it began in a part of the trace that is lost
        event, step, start = calls.pop()
        # Autograd's threads work inside the main thread's backward.
        depth = len(calls) + (len(self._open[0]) if self._thread else 0)
        if not depth:
            self._spent[PHASES[type(event)]] += self._time - start
        raised = ""
        if type(end) is events.Raise:
            failure = self._failures.get(end.failure)
            raised = failure.type_name.rpartition(".")[2] if failure else "an exception"
        self._spans.add(Span(event, step, start, self._time, depth, raised))

    def _instant(self, event: Any) -> None:
        depth = len(self._open[self._thread])
        self._spans.add(Span(event, self._step, self._time, self._time, depth))

    def _switch_thread(self, event: events.Thread) -> None:
        self._thread = event.id

    def _gap(self, event: events.Gap) -> None:
        self._open.clear()
        self._work_start = None
        if self._time:
            self._instant(event)

    def _step_end(self, event: events.StepEnd) -> None:
        if self._work_start is not None and event.step == self._step + 1:
            seconds = (self._time - self._work_start) / 1e6
            self._curves[Quantity.STEP_TIME].add(self._step, seconds)
        for group, rate in self._rates_now.items():
            self.rates[group].add(self._step, rate)
        self._close_step(event)
        self._step = event.step
        self._step_start = self._work_start = self._time

    def _close_step(self, event: events.StepEnd, is_open: bool = False) -> None:
        step, start = self._step, self._step_start or self._time
        self._spans.add(Span(event, step, start, self._time, is_open=is_open))
        start = self._work_start or start
        self._stretches.add(StepRange(step, event.step - 1, start, self._time, self._spent))
        self._spent = [0] * len(Phase)

    # Readings

    def _scalar(self, scalar: events.Scalar) -> None:
        if scalar.subject == events.LOSS:
            self._curves[Quantity.LOSS].add(self._step, scalar.value / self._loss_scale)
            self._loss_scale = 1.0
        elif scalar.subject == events.GRADIENT_NORM:
            self._curves[Quantity.GRADIENT_NORM].add(self._step, scalar.value)
        elif scalar.subject == events.LOSS_SCALE and 0 < scalar.value < math.inf:
            self._loss_scale = scalar.value

    def _rates(self, event: events.LearningRates) -> None:
        name = self._lane.definitions.class_name(definitions.Optimizer, event.optimizer)
        for number, rate in enumerate(event.rates[:_MAX_RATES]):
            group = Group(event.optimizer, name, number)
            has_room = group in self._rates_now or len(self._rates_now) < _MAX_RATES
            if rate is not None and has_room:
                self._rates_now[group] = rate

    def _host_memory(self, event: events.HostMemory) -> None:
        self._curves[Quantity.HOST_MEMORY].add(self._step, event.resident)

    def _device_memory(self, event: events.DeviceMemory) -> None:
        self._allocated[event.device] = event.allocated
        self._curves[Quantity.DEVICE_MEMORY].add(self._step, max(self._allocated.values()))

    # Endings

    def _failure(self, event: events.Failure) -> None:
        self._failures[event.id] = event
        if len(self._failures) > _REMEMBERED_FAILURES:
            del self._failures[next(iter(self._failures))]

    def _note_uncaught(self, event: events.Uncaught) -> None:
        self._uncaught = self._failures.get(event.failure)
        if self._uncaught is not None:
            self._instant(self._uncaught)

    def _exit(self, event: events.Exit) -> None:
        self._script_ended = True
