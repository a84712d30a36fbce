"""Small files that the job's processes leave beside the journals, for the supervisor."""

import contextlib
import os

STARTED_PYTHON = "started-python"
IMPORTED_TORCH = "imported-torch"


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
    post(folder, f"{pid}.status")


def post_status(folder: str, pid: int, status: int) -> None:
    """Only a parent learns how a process ended, so it passes that on for those with a journal."""
    if read(folder, f"{pid}.status") is not None:
        post(folder, f"{pid}.status", f"{status}\n")


def read_status(folder: str, pid: int) -> int | None:
    text = read(folder, f"{pid}.status") or ""
    return int(text) if text.endswith("\n") else None
