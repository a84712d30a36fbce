"""The fast path through the recorder, for a call that repeats.

A training loop makes the same few calls in every iteration. Once a handler has described a call in
the same way often enough, from the same stack and after the same previous call, its routine takes
over. A routine checks only what could differ, and writes the same events without notifying other
probes. Calls go back to the handlers when that check fails, when a probe calls `pause`, and for one
step in every 128.
"""

from collections.abc import Hashable
from typing import Any

from ...traces.records.events import CallEvent
from .window_policy import TRANSITION_CALLS

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# How often a handler must repeat itself first. By then the dense checks of a new call site are
# over.
_WARMUP_CALLS = 16

_STEPS_BETWEEN_AUDITS = 128

_MAX_ROUTINES = 1024


class Routine:
    """Records one repeating call. It outlives tensors, modules and optimizers, so holds none."""

    def __init__(self, call: CallEvent) -> None:
        self.call: Any = call
        self.is_transition = type(call) in TRANSITION_CALLS
        self.repeats_left = _WARMUP_CALLS

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        """Return whether `call` describes this call too. If it does not, the handler runs instead.

        An implementation may write the events that belong before the call.
        """
        raise NotImplementedError

    def begin(self, args: Arguments, kwargs: Keywords) -> None:
        """Run after the call's event is written, and before the patched function."""

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        """Run after the patched function, and before the call is closed."""


class Routines:
    """The known routines, keyed by the previous transition call and the stack's instructions."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Routine] = {}
        # Steps, counting the current one, for which every call must reach its handler.
        self.paused = 1

    def pause(self, steps: int = 1) -> None:
        """Send the rest of this step, and `steps` more, to the handlers."""
        self.paused = max(self.paused, steps + 1)

    def record_step(self, step: int) -> None:
        audited_steps = 1 if step % _STEPS_BETWEEN_AUDITS == 0 else 0
        self.paused = max(self.paused - 1, audited_steps)

    def offer(self, key: Hashable, routine: Routine | None) -> None:
        """Store the routine that a handler has offered, counting a repeat if its event is
        unchanged.
        """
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
