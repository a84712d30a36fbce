"""Chooses the op window to re-execute."""

from dataclasses import dataclass, field

from ...traces.errors import TracerecError
from ...traces.records import definitions, events
from ...traces.sources.trace import Trace
from ...traces.summary import why_empty
from ..engine.observer import Observer
from ..engine.run import Process, Run
from ..state.calls import Failure, Location
from ..state.op_window import BackwardPass, Window
from ..state.ops import Op
from ..state.training_state import State
from ..torch_errors import Phrase

Action = Op | BackwardPass

# Ops in these namespaces mark time or query a tensor's metadata, and compute nothing.
_BOOKKEEPING = ("profiler", "prim")


@dataclass(eq=False)
class SelectedWindow:
    """The ops and backward passes of one window, in order.

    `operators` holds full names by id. `failure` is the exception that ended the process while the
    window was open. `failing` is the action that raised it, which is then the last action, or None
    if Python code raised it.
    """

    process: Process
    window: Window
    actions: list[Action]
    operators: dict[int, str]
    failure: Failure | None = None
    failing: Action | None = None
    missing_data: list[str] = field(default_factory=list)
    # Processes that failed outside this window.
    other_endings: list[Process] = field(default_factory=list)

    @property
    def steps(self) -> tuple[int, int]:
        """The first and the last step in the window."""
        return location_of(self.actions[0]).step, location_of(self.actions[-1]).step

    def operator(self, op: Op) -> str:
        return self.operators.get(op.event.operator, "unknown")


def location_of(action: Action) -> Location:
    return action if isinstance(action, Op) else action.call


def failure_of(action: Action) -> Failure | None:
    return action.failure if isinstance(action, Op) else action.call.failure


def involves_peers(failure: Failure) -> bool:
    """Whether an exception came from communicating with other ranks."""
    call = failure.raised_in
    in_collective = call is not None and isinstance(call.event, events.Collective)
    return in_collective or Phrase.BACKEND_FAILED.is_in(failure)


def how_to_record(step: int) -> str:
    return f"record again with `tracerec run --ops {step}:{step + 1}`"


def select_window(trace: Trace, rank: int | None = None, step: int | None = None) -> SelectedWindow:
    """Return the window of `step` or, by default, the failing one, a full one or the first."""
    run, collectors = Run(trace), dict[State, _WindowCollector]()
    found: list[SelectedWindow] = []
    for process, state in run.replay(lambda s: collectors.setdefault(s, _WindowCollector(s, step))):
        collector = collectors.pop(state)
        if rank in (None, process.rank):
            found = sorted([*found, *collector.candidates(process)], key=_preference)[:1]
    run.refuse_other_runs()
    if not run.processes:
        raise TracerecError(why_empty(run.recordings[0].end))
    if rank is not None and rank not in run.ranks:
        held = ", ".join(map(str, run.ranks)) or "none"
        raise TracerecError(f"the trace has no rank {rank}; its ranks are: {held}")
    asked = [p for p in run.processes if p.rank is not None and rank in (None, p.rank)]
    seen = found[0].failure if found else None
    if step is None and seen is None:
        _refuse_unseen_failure(asked)
    elif step is None and seen is not None and involves_peers(seen):
        _refuse_unseen_failure([p for p in asked if (f := _fatal(p)) and not involves_peers(f)])
    if seen is None:
        _refuse_non_finite(asked, step)
    if not found:
        raise TracerecError(_why_none(asked, step))
    selected = found[0]
    selected.missing_data = run.missing_data()
    if selected.failure is None:
        selected.other_endings = [process for process in asked if process.ending.failed]
    return selected


class _WindowCollector(Observer):
    """Keeps the few windows that may be chosen, since a long run has many."""

    def __init__(self, state: State, step: int | None) -> None:
        self._state, self._step = state, step
        self._best: Window | None = None
        self._raising: Window | None = None  # the latest in which an action raised
        self._last: Window | None = None
        self._last_closed = 0

    def on_window(self, window: Window) -> None:
        actions = _actions(window)
        if not any(self._step in (None, location_of(action).step) for action in actions):
            return
        if self._best is None or (window.full and not self._best.full):
            self._best = window
        if any(map(failure_of, actions)):
            self._raising = window
        self._last, self._last_closed = window, self._state.order

    def candidates(self, process: Process) -> list[SelectedWindow]:
        """Return the candidates of a process that has been replayed."""
        names = {o.id: o.name for o in self._state.definitions.all(definitions.Operator)}
        windows = dict.fromkeys((self._best, self._raising, self._last))
        return [self._select(process, window, names) for window in windows if window is not None]

    def _select(self, process: Process, window: Window, names: dict[int, str]) -> SelectedWindow:
        """Cut a window off after the chosen step, or at the action that ended the process."""
        last = self._step
        actions = [a for a in _actions(window) if last is None or location_of(a).step <= last]
        selected = SelectedWindow(process, window, actions, names)
        if (fatal := _fatal(process)) is None:
            return selected
        # Backwards, so that an op comes before the backward pass that it ran in.
        chain = fatal.chain()
        for position in reversed(range(len(actions))):
            if (failure := failure_of(actions[position])) in chain:
                selected.failure, selected.failing = failure, actions[position]
                del actions[position + 1 :]
                return selected
        is_open = window is self._last and fatal.order <= self._last_closed
        if is_open and last in (None, fatal.step):
            selected.failure = fatal
        return selected


def _actions(window: Window) -> list[Action]:
    ops: list[Action] = [op for op in window.ops if op.namespace not in _BOOKKEEPING]
    return sorted([*ops, *window.passes], key=lambda action: location_of(action).order)


def _fatal(process: Process) -> Failure | None:
    """Return the exception that ended a process, unless the user interrupted it."""
    failure = process.ending.failure
    return None if failure is None or failure.name == "KeyboardInterrupt" else failure


def _preference(selected: SelectedWindow) -> tuple[int, ...]:
    """Return a sort key that puts the best window first.

    A collective fails when a peer does, so any other failure is nearer to the cause.
    """
    return (
        selected.failure is None,
        selected.failure is not None and involves_peers(selected.failure),
        selected.failing is None,
        not selected.window.full,
        selected.process.rank is None,
        selected.process.rank or 0,
        location_of(selected.actions[0]).order,
    )


def _refuse_unseen_failure(processes: list[Process]) -> None:
    """Raise `TracerecError` if a process failed outside any window.

    Running another window instead, and calling it clean, would mislead.
    """
    failures = [(failure, p) for p in processes if (failure := _fatal(p)) is not None]
    if failures:
        failure, process = min(failures, key=lambda pair: (involves_peers(pair[0]), pair[0].time))
        raise TracerecError(
            f"{process.name} raised {failure.name} in step {failure.step}, where no op window was "
            f"open; {how_to_record(failure.step)}, or choose another window with --step"
        )


def _refuse_non_finite(processes: list[Process], step: int | None) -> None:
    """Raise `TracerecError` for a run, or a step, that had a NaN. Meta tensors would run clean."""
    first = min((at for p in processes if (at := p.non_finite_step) is not None), default=None)
    if first is not None and (step is None or step >= first):
        earlier = ", or choose an earlier window with --step" if first else ""
        raise TracerecError(
            f"the run had a NaN or an infinity in step {first}, which depends on values that a "
            "trace does not hold; record with `tracerec run --capture FOLDER` and pass that "
            f"--capture here too{earlier}"
        )


def _why_none(processes: list[Process], step: int | None) -> str:
    if step is None:
        return f"the trace holds no op window; {how_to_record(0)}"
    steps = max((process.steps for process in processes), default=0)
    if not 0 <= step <= steps:
        return f"the trace has no step {step}; it ends after {steps} steps"
    return f"no op window covers step {step}; {how_to_record(step)}"
