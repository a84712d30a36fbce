"""Small files that the job's processes leave beside the ring buffers, for the supervisor."""

import contextlib
import os
from collections.abc import Callable

from .process_ids import ProcessId
from .stand_ins import BuiltinStandIn

STARTED_PYTHON = "started-python"
IMPORTED_TORCH = "imported-torch"
ON_OTHER_HOST = "on-other-host"


def post(folder: str, name: str, text: str = "") -> None:
    # The folder is gone once the supervisor is, and then nobody is left to tell.
    with contextlib.suppress(OSError), open(os.path.join(folder, name), "w") as file:
        file.write(text)


def read(folder: str, name: str) -> str | None:
    try:
        with open(os.path.join(folder, name)) as file:
            return file.read()
    except OSError:
        return None


def announce_buffer(folder: str, pid: int) -> None:
    """Mark a process as having a ring buffer, so that its parent reports its exit status."""
    post(folder, f"{ProcessId.of(pid)}.status")


def post_status(folder: str, pid: int, status: int) -> None:
    """Report a child's exit status, which only its parent can learn, if it has a ring buffer."""
    if read(folder, f"{ProcessId.of(pid)}.status") is not None:
        post(folder, f"{ProcessId.of(pid)}.status", f"{status}\n")


def read_status(folder: str, process: ProcessId) -> int | None:
    """Return a process's exit status, or None if it has not been written in full."""
    text = read(folder, f"{process}.status") or ""
    return int(text) if text.endswith("\n") else None


def reporting_waitpid(folder: str) -> Callable[[int, int], tuple[int, int]]:
    """Return an `os.waitpid` that passes the exit status of each child on to the supervisor.

    Launchers reap their ranks through this function, whichever library they start them with.
    """
    waitpid = os.waitpid

    def reporting(pid: int, options: int, /) -> tuple[int, int]:
        child, status = waitpid(pid, options)
        # Finalizers call this during shutdown, when any module may already be gone.
        try:
            if child > 0:
                post_status(folder, child, os.waitstatus_to_exitcode(status))
        except (ValueError, TypeError, AttributeError, NameError):
            pass
        return child, status

    return BuiltinStandIn(waitpid, reporting, "os")
