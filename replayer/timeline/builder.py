"""Builds a timeline while a process is replayed."""

from typing import Any, Protocol

from ...traces.records.definitions import Site
from ..engine.observer import Observer
from ..state.calls import Call, Failure, Location
from ..state.optimizers import Optimizer
from ..state.training_state import ModeChange, State
from .entries import Entry, Step, Timeline
from .repeats import RepeatFolder

# How many steps or calls that do not fold are kept, from the start and from the end.
_MAX_UNFOLDED = (40, 10)
_MAX_UNFOLDED_IN_ONE_STEP = (800, 200)

# Far deeper than real calls nest. It bounds the recursion that a forged trace can cause.
_MAX_DEPTH = 32


class Labels(Protocol):
    """Gives the text and the line of each entry. `CallLabels` implements it."""

    def site(self, location: Location) -> Site | None: ...
    def call(self, call: Call[Any]) -> str: ...
    def result(self, call: Call[Any], numbers: bool) -> str: ...
    def mode_change(self, change: ModeChange) -> str: ...
    def build(self, optimizer: Optimizer) -> str: ...
    def failure(self, failure: Failure) -> str: ...


class TimelineBuilder(Observer):
    """Folds a process's calls and steps into a `Timeline`.

    With `only`, just that step is kept, and its entries show numbers such as the loss. Otherwise
    numbers are left out, since they would keep steps from folding.
    """

    def __init__(self, state: State, labels: Labels, only: int | None = None) -> None:
        self._state = state
        self._labels = labels
        self._only = only
        self._max_unfolded = _MAX_UNFOLDED if only is None else _MAX_UNFOLDED_IN_ONE_STEP
        self._steps: RepeatFolder[Step] = RepeatFolder(*_MAX_UNFOLDED)
        self._calls: RepeatFolder[Entry] = RepeatFolder(*self._max_unfolded)
        self._inside: dict[Call[Any], RepeatFolder[Entry]] = {}  # of open calls

    def on_call_end(self, call: Call[Any]) -> None:
        if self._is_wanted():
            self._add_call(call, self._labels.result(call, numbers=self._only is not None))

    def on_mode_change(self, change: ModeChange) -> None:
        self._add_entry(self._labels.mode_change(change), change)

    def on_build(self, optimizer: Optimizer) -> None:
        self._add_entry(self._labels.build(optimizer), optimizer.built)

    def on_gap(self, probe: str | None) -> None:
        if probe is None:
            self._add_open_calls(self._state.calls.still_open(), "")
        what = "events are missing here" if probe is None else f"the {probe} probe went off"
        self._add_entry(f"({what})", None)

    def on_step_end(self, step: int) -> None:
        if self._only in (None, step):
            self._steps.add(Step(self._calls.close(), max(1, self._state.step - step)))
            self._calls = RepeatFolder(*self._max_unfolded)

    def close(self) -> Timeline:
        """Add how the process ended, and return the timeline."""
        ending = self._state.ending
        if self._is_wanted():
            self._add_open_calls(ending.open_calls, " has no recorded return")
            if ending.stall is not None:
                self._add_entry("stalled", ending.stall)
            if ending.failure is not None:
                self._add_entry(f"uncaught {self._labels.failure(ending.failure)}", ending.failure)
            elif ending.exit_call is not None:
                self._add_entry(f"sys.exit({ending.exit_status})", ending.exit_call)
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
        inside = folder.close() if folder is not None and _depth(call) < _MAX_DEPTH else ()
        entry = Entry(self._labels.call(call) + result, self._labels.site(call), inside)
        self._within(call.parent).add(entry)

    def _add_entry(self, what: str, location: Location | None) -> None:
        """Add an entry for something that is not a call."""
        if not self._is_wanted():
            return
        if location is None:
            self._calls.add(Entry(what, None))
        else:
            # What ended the process lies in no call, though some may have been open.
            call = None if self._state.ending.open_calls else self._state.calls.innermost
            self._within(call).add(Entry(what, self._labels.site(location)))

    def _within(self, call: Call[Any] | None) -> RepeatFolder[Entry]:
        """Return the folder for the entries inside a call or, for None, at the top of the step."""
        if call is None:
            return self._calls
        if call not in self._inside:
            self._inside[call] = RepeatFolder(*self._max_unfolded)
        return self._inside[call]


def _depth(call: Call[Any]) -> int:
    depth = 0
    while call.parent is not None and depth < _MAX_DEPTH:
        call, depth = call.parent, depth + 1
    return depth
