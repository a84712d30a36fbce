"""How a process ended, from what it recorded and what the supervisor saw."""

from dataclasses import dataclass, field
from typing import Any

from ...traces.records import events
from ...traces.signals import NUMBERS, signal_name
from .calls import Call, Failure, Location

SIGKILL, SIGABRT = NUMBERS["SIGKILL"], NUMBERS["SIGABRT"]
INTERRUPTS = tuple(
    NUMBERS[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")
)


@dataclass(eq=False)
class Ending:
    """How one process ended.

    `status` is an exit code or minus a signal's number, and None if nobody reported it.
    `exit_status` is the argument of `sys.exit`. `last_seen` is the last event with a stack, and
    `open_calls` never returned.
    """

    uncaught: Failure | None = None
    exit_call: Location | None = None
    exit_status: int | None = None
    script_ended: bool = False
    last_seen: Location | None = None
    open_calls: list[Call[Any]] = field(default_factory=list)
    other_threads: list[tuple[str, Location]] = field(default_factory=list)
    stall: Location | None = None  # where the process stalled, if it made no call after that
    stalled: bool = False  # whether the supervisor saw no progress after the last call
    last_call_time: int = 0
    quiet: float = 0  # the microseconds from its last call to its end
    # From the supervisor.
    memory_limit: events.MemoryLimit | None = None
    kernel_killed: bool = False  # whether its cgroup counted an OOM kill as it ended
    last_rise: int = 0  # the growth of its resident bytes in its last seconds
    ended_at: int | None = None
    status: int | None = None
    peak_resident: int = 0
    last_resident: int = 0

    @property
    def failure(self) -> Failure | None:
        """The exception that ended the process.

        One is ignored if the status is 0: a test runner leaves the last exception behind, and may
        still succeed.
        """
        return self.uncaught if self.status != 0 else None

    @property
    def signal(self) -> int | None:
        return -self.status if self.status is not None and self.status < 0 else None

    @property
    def vanished(self) -> bool:
        """Whether the process ended early, with no exit status and no recorded cause."""
        return self.ended_at is not None and self.status is None and not self.has_known_cause

    @property
    def has_known_cause(self) -> bool:
        return self.script_ended or self.uncaught is not None or self.exit_call is not None

    @property
    def failed(self) -> bool:
        if self.status is not None:
            return self.status != 0
        return self.uncaught is not None or self.exit_call is not None or self.vanished

    def describe(self) -> str:
        """Return a phrase that follows the process's name, such as "was killed by SIGKILL"."""
        if self.failure is not None:
            return f"raised {self.failure.name}"
        if self.signal is not None:
            late = " after its script had ended" if self.script_ended else ""
            return f"was killed by {signal_name(self.signal)}{late}"
        if self.vanished:
            return "died without a word"
        if self.failed:
            return f"exited with status {self.status or self.exit_status}"
        if self.status == 0 or self.script_ended:
            return "finished"
        return "has no recorded end"
