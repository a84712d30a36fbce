"""Gathers the calls of each step of one process, as an observer of its replay."""

from typing import Any, NamedTuple

from ...traces.records import events
from ...traces.records.kinds import Record
from ..engine.observer import Observer
from ..state.calls import Call
from ..state.training_state import State
from .spans import PHASES, Kinds, Outcome, Phase
from .step_log import FIELDS, StepLog

# Far deeper than real calls nest. Deeper calls, which only a forged trace has, are not drawn.
_MAX_DEPTH = 32

# Of a step with more calls, so many are kept from its start, from its end and at findings' lines.
_MAX_CALLS, _CALLS_KEPT = 600, 120

# A step's number changes with its update. What comes before one of these is still shown with it.
_ITERATION_STARTS = (events.LoaderPass, events.Batch, events.Forward)


class _Updated(NamedTuple):
    """A step whose update has ended, with what it held then."""

    number: int
    time: int
    order: int
    spans: list[int]
    spent: list[int]


class StepCollector(Observer):
    """Passes each step to a log. Call `finish` once the replay has ended."""

    event_types = (
        *(events.OptimizerBuilt, events.SetMode, events.Checkpoint),
        *(events.Stall, events.Gap, events.Uncaught),
    )

    def __init__(self, state: State, kinds: Kinds, log: StepLog) -> None:
        self._state, self._kinds, self._log = state, kinds, log
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._open: dict[Call[Any] | None, tuple[int, int]] = {}  # each call's start and depth
        self._blocking: tuple[events.Collective, int, int] | None = None  # with its end and order
        self._updated: _Updated | None = None
        self._start: int | None = None
        self._work_start: int | None = None
        self._spans: list[int] = []
        self._spent = [0] * len(Phase)
        self._omitted = 0

    @property
    def step(self) -> int:
        """The step that the current event is shown in."""
        return self._state.step if self._updated is None else self._updated.number

    def on_call(self, call: Call[Any]) -> None:
        now = self._state.time
        if self._start is None:
            self._start = now
        if call.parent is None:
            self._end_wait(now)
            if type(call.event) in _ITERATION_STARTS:
                self._end_iteration(now)
        if self._work_start is None and PHASES.get(type(call.event), Phase.OTHER) <= Phase.BACKWARD:
            self._work_start, self._spent = now, [0] * len(Phase)
        caller = self._open.get(call.parent)
        self._open[call] = (now, caller[1] + 1 if caller else 0)

    def on_call_end(self, call: Call[Any]) -> None:
        (start, depth), now, event = self._open.pop(call), self._state.time, call.event
        outcome = Outcome.FAILED if call.failure else Outcome.RETURNED
        self._add(
            event, outcome, depth, start, now, call.order, call.failure.name if call.failure else ""
        )
        # torch waits for a blocking collective after the recorded call has returned.
        if not depth and type(event) is events.Collective and not event.asynchronous:
            self._blocking = None if call.failure else (event, now, call.order)

    def on_step_end(self, step: int) -> None:
        state = self._state
        if (earlier := self._updated) is not None:
            self._log_step(earlier, step - 1, earlier.time)
        self._updated = _Updated(step, state.time, state.order, self._spans, self._spent)
        self._spans, self._spent = [], [0] * len(Phase)

    def on_event(self, event: Record) -> None:
        state, outcome = self._state, Outcome.RETURNED
        if type(event) is events.Gap:
            self._open.clear()
            self._blocking = None
        elif type(event) is events.Uncaught:
            uncaught, outcome = state.ending.uncaught, Outcome.FAILED
            if uncaught is None or uncaught.event is None:
                return
            event = uncaught.event
        if type(event) is not events.Stall:
            self._end_wait(state.time)
        if state.time:  # a gap at the very start has no time to be drawn at
            self._add(event, outcome, state.calls.depth, state.time, state.time, state.order)

    def finish(self, stopped: int) -> None:
        """A call that hung lasted until the process was `stopped`."""
        state, ending = self._state, self._state.ending
        is_stuck = ending.open_calls or (self._blocking and not ending.has_known_cause)
        end = stopped if is_stuck else state.time
        self._end_wait(end)
        for call in ending.open_calls:
            start, depth = self._open[call]
            self._add(call.event, Outcome.OPEN, depth, start, end, call.order)
        if self._updated is not None:
            self._end_iteration(max([self._updated.time, *self._spans[3::FIELDS]]))
        elif self._spans:
            end = max(self._spans[3::FIELDS])
            self._log_step(_Updated(state.step, end, 0, self._spans, self._spent), state.step, end)

    def _end_wait(self, now: int) -> None:
        if self._blocking is not None:
            (event, start, order), self._blocking = self._blocking, None
            self._add(event, Outcome.WAIT, 0, start, now, order)

    def _end_iteration(self, now: int) -> None:
        if (updated := self._updated) is not None:
            spent = [a + b for a, b in zip(updated.spent, self._spent, strict=True)]
            whole = _Updated(*updated[:3], updated.spans + self._spans, spent)
            self._log_step(whole, self._state.step - 1, now)
            self._updated, self._spans, self._spent = None, [], [0] * len(Phase)

    def _log_step(self, step: _Updated, last: int, end: int) -> None:
        start = end if self._start is None else self._start
        work_start = start if self._work_start is None else self._work_start
        fields = (step.number, start, work_start, end, step.order, self._omitted)
        self._log.add(fields, last, step.spans, step.spent)
        self._start = self._work_start = end
        self._omitted = 0

    def _add(
        self,
        event: Any,
        outcome: Outcome,
        depth: int,
        start: int,
        end: int,
        order: int,
        raised: str = "",
    ) -> None:
        if self._start is None:
            self._start = start
        if not depth and (phase := PHASES.get(type(event))) is not None:
            self._spent[phase] += end - start
        if depth >= _MAX_DEPTH:
            return
        # A collective's shapes may change in every step, and are no part of its name.
        key = (
            type(event),
            event[:3] if type(event) is events.Collective else event,
            outcome,
            raised,
        )
        if (kind := self._numbers.get(key)) is None:
            table = self._state.definitions
            kind = self._numbers[key] = self._kinds.of_event(event, outcome, raised, table)
        self._spans += (kind, depth, start, end, order)
        if len(self._spans) > _MAX_CALLS * FIELDS:
            self._thin_out()

    def _thin_out(self) -> None:
        spans = [self._spans[n : n + FIELDS] for n in range(0, len(self._spans), FIELDS)]
        middle, kinds = spans[_CALLS_KEPT:-_CALLS_KEPT], self._kinds
        named = [span for span in middle if kinds.is_named(kinds.all[span[0]].site)][:_CALLS_KEPT]
        self._omitted += len(middle) - len(named)
        kept = (*spans[:_CALLS_KEPT], *named, *spans[-_CALLS_KEPT:])
        self._spans = [field for span in kept for field in span]
