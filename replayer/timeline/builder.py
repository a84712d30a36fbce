"""Builds a timeline while a process is replayed."""

from typing import Any, Protocol

from ...traces.records.definitions import Site
from ..engine.observer import Observer
from ..state.calls import Call, Failure, Location
from ..state.optimizers import Optimizer
from ..state.training_state import ModeChange, State
from .entries import Entry, Step, Timeline
from .folding import Folder

# Of steps or calls that do not fold, so many are kept from the start and from the end.
_KEPT = (40, 10)
_KEPT_OF_ONE_STEP = (800, 200)

# Far deeper than real calls nest. It bounds the recursion that a forged trace can cause.
_DEEPEST = 32


class Wording(Protocol):
    def site(self, moment: Location) -> Site | None: ...
    def call(self, call: Call[Any]) -> str: ...
    def result(self, call: Call[Any], numbers: bool) -> str: ...
    def mode_change(self, change: ModeChange) -> str: ...
    def build(self, optimizer: Optimizer) -> str: ...
    def failure(self, failure: Failure) -> str: ...


class TimelineBuilder(Observer):
    """With `only`, that one step is kept, with the numbers that would keep steps from folding."""

    def __init__(self, state: State, wording: Wording, only: int | None = None) -> None:
        self._state = state
        self._wording = wording
        self._only = only
        self._kept = _KEPT if only is None else _KEPT_OF_ONE_STEP
        self._steps: Folder[Step] = Folder(*_KEPT)
        self._calls: Folder[Entry] = Folder(*self._kept)
        self._inside: dict[Call[Any], Folder[Entry]] = {}  # of open calls

    def on_call_end(self, call: Call[Any]) -> None:
        if self._is_wanted():
            self._add_call(call, self._wording.result(call, numbers=self._only is not None))

    def on_mode_change(self, change: ModeChange) -> None:
        self._note(self._wording.mode_change(change), change)

    def on_build(self, optimizer: Optimizer) -> None:
        self._note(self._wording.build(optimizer), optimizer.built)

    def on_gap(self, probe: str | None) -> None:
        if probe is None:
            self._add_open_calls(self._state.calls.still_open(), "")
        what = "events are missing here" if probe is None else f"the {probe} probe went off"
        self._note(f"({what})", None)

    def on_step_end(self, step: int) -> None:
        if self._only in (None, step):
            self._steps.add(Step(self._calls.close(), max(1, self._state.step - step)))
            self._calls = Folder(*self._kept)

    def close(self) -> Timeline:
        ending = self._state.ending
        if self._is_wanted():
            self._add_open_calls(ending.open_calls, " has no recorded return")
            if ending.stall is not None:
                self._note("stalled", ending.stall)
            if ending.failure is not None:
                self._note(f"uncaught {self._wording.failure(ending.failure)}", ending.failure)
            elif ending.exit_call is not None:
                self._note(f"sys.exit({ending.exit_status})", ending.exit_call)
        return Timeline(self._only or 0, self._steps.close(), self._calls.close())

    def _is_wanted(self) -> bool:
        return self._only is None or self._state.step == self._only

    def _add_open_calls(self, calls: list[Call[Any]], result: str) -> None:
        if self._is_wanted():
            for call in sorted(calls, key=lambda call: -call.order):
                self._add_call(call, result)
        self._inside.clear()

    def _add_call(self, call: Call[Any], result: str) -> None:
        folder = self._inside.pop(call, None)
        inside = folder.close() if folder is not None and _depth(call) < _DEEPEST else ()
        entry = Entry(self._wording.call(call) + result, self._wording.site(call), inside)
        self._within(call.parent).add(entry)

    def _note(self, what: str, moment: Location | None) -> None:
        if not self._is_wanted():
            return
        if moment is None:
            self._calls.add(Entry(what, None))
        else:
            # What ended the process lies in no call, though some may have been open.
            call = None if self._state.ending.open_calls else self._state.calls.innermost
            self._within(call).add(Entry(what, self._wording.site(moment)))

    def _within(self, call: Call[Any] | None) -> Folder[Entry]:
        if call is None:
            return self._calls
        if call not in self._inside:
            self._inside[call] = Folder(*self._kept)
        return self._inside[call]


def _depth(call: Call[Any]) -> int:
    depth = 0
    while call.parent is not None and depth < _DEEPEST:
        call, depth = call.parent, depth + 1
    return depth
