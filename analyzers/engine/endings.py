"""Queries about how a process ended, which several rules share."""

from typing import Any

from ...replayer.state.calls import Call, Location
from ...replayer.state.exit_status import Ending


def finished(ending: Ending) -> bool:
    """Return whether the script ran to its end and the process did not fail."""
    return ending.script_ended and not ending.failed


def last_open_call(ending: Ending) -> Call[Any] | None:
    """Return the innermost call that began and never returned."""
    return max(ending.open_calls, key=lambda call: call.order, default=None)


def blocked_at(ending: Ending) -> Location | None:
    """Return the stack that the process recorded in a stall, or else its last recorded call."""
    return ending.stall if ending.stall and ending.stall.stack else ending.last_seen
