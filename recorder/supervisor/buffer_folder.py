"""The private folder that holds one recording's ring buffers, and the lock for draining them."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path

from ...traces.errors import TracerecError
from ...traces.signals import status_in_trace
from ..core import status_files
from ..core.process_ids import ProcessId
from ..process import rss

_PREFIX = "tracerec-"
_RECORDING = "recording"


@contextlib.contextmanager
def created(parent: Path | None) -> Iterator[str]:
    """Create and lock a new folder under `parent`, and remove it afterwards."""
    try:
        if parent is not None:
            parent = parent.absolute()
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise TracerecError(
            f"cannot keep ring buffers in {parent or 'the temporary folder'}: {error.strerror}; "
            "give --journal-dir a writable folder on a local disk"
        ) from None
    with folder as name, locked(Path(name)):
        yield name


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the exclusive right to drain a folder. The kernel releases it if this process dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TracerecError(
                "its supervisor is still recording, so there is nothing to recover"
            ) from None
        except OSError:
            pass  # a file system without locks
        yield
    finally:
        os.close(descriptor)


def label(folder: str, recording: int) -> None:
    """Write the recording's number into its folder, so that `find` can match the two."""
    status_files.post(folder, _RECORDING, str(recording))


def find(parent: Path, recordings: Container[int]) -> tuple[int, Path] | None:
    """Return the number and folder of one of these recordings, if this user has such a folder."""
    for folder in sorted(parent.glob(f"{_PREFIX}*")):
        text = status_files.read(str(folder), _RECORDING) or ""
        if text.isdecimal() and int(text) in recordings and folder.stat().st_uid == os.geteuid():
            return int(text), folder
    return None


def is_running(folder: str, process: ProcessId) -> bool:
    """Return whether a process may still write. Of another container's, only its parent knows."""
    return rss.is_running(process.pid) if process.is_local else status_of(folder, process) is None


def status_of(folder: str, process: ProcessId) -> int | None:
    """Return a process's exit status in the trace's encoding, if its parent has reported it."""
    status = status_files.read_status(folder, process)
    return None if status is None else status_in_trace(status)
