"""The short way through the recorder, for a call that has become routine.

A training loop makes the same few calls on every trip. Once a handler has described a call in the
same way often enough, from one stack and after one call, its routine takes over: that checks what
could differ, and writes the same events without asking the other probes. A surprise, any probe
that wants a closer look, and a regular audit all lead back to the handlers.
"""

from collections.abc import Hashable
from typing import Any

from ...traces.records.events import CallEvent
from .window_policy import TRANSITION_CALLS

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# By then, whatever looks closely at the first calls from a place has had its turn.
_WARMUP_CALLS = 16

_STEPS_BETWEEN_AUDITS = 128

_MAX_ROUTINES = 1024


class Routine:
    """It holds no tensor, module or optimizer, since it outlives them."""

    def __init__(self, call: CallEvent) -> None:
        self.call: Any = call
        self.is_transition = type(call) in TRANSITION_CALLS
        self.repeats_left = _WARMUP_CALLS

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        """Whether `call` describes this call too. If not, the handler runs as if it were first."""
        raise NotImplementedError

    def begin(self, args: Arguments, kwargs: Keywords) -> None:
        """The call has been written, and is about to run."""

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        """It has run, and is about to be closed."""


class Routines:
    """`known` is keyed by the instructions of a call's stack and the turning call before it."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Routine] = {}
        self.paused = 1  # for this step and so many less one

    def pause(self, steps: int = 1) -> None:
        """Let the handlers see the rest of this step, and so many more."""
        self.paused = max(self.paused, steps + 1)

    def record_step(self, step: int) -> None:
        self.paused = max(self.paused - 1, step % _STEPS_BETWEEN_AUDITS == 0)

    def offer(self, key: Hashable, routine: Routine | None) -> None:
        earlier = self.known.pop(key, None)
        # Only a stack on record keeps alive the code objects whose addresses the key holds.
        if routine is None or not routine.call.stack:
            return
        if earlier is not None and earlier.call == routine.call:
            routine.repeats_left = max(0, earlier.repeats_left - 1)
        elif earlier is None and routine.is_transition:
            self.pause(0)  # the calls that follow a new one may mean something new
        if len(self.known) >= _MAX_ROUTINES:
            self.known.clear()
        self.known[key] = routine
