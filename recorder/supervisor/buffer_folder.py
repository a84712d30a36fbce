"""The private folder that holds one recording's journals, and who has the right to drain them."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path

from ...traces.errors import TracerecError
from ...traces.signals import status_in_trace
from ..core import status_files

_PREFIX = "tracerec-"
_RECORDING = "recording"


@contextlib.contextmanager
def created(parent: Path | None) -> Iterator[str]:
    try:
        if parent is not None:
            parent = parent.absolute()
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise TracerecError(
            f"cannot keep journals in {parent or 'the temporary folder'}: {error.strerror}; "
            "give --journal-dir a writable folder on a local disk"
        ) from None
    with folder as name, locked(Path(name)):
        yield name


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel lets go of the lock when its holder dies."""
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
    status_files.post(folder, _RECORDING, str(recording))


def find(parent: Path, recordings: Container[int]) -> tuple[int, Path] | None:
    """This user's folder for one of these recordings."""
    for folder in sorted(parent.glob(f"{_PREFIX}*")):
        text = status_files.read(str(folder), _RECORDING) or ""
        if text.isdecimal() and int(text) in recordings and folder.stat().st_uid == os.geteuid():
            return int(text), folder
    return None


def status_of(folder: str, pid: int) -> int | None:
    """How a process ended, as a trace states it, if its parent has said."""
    status = status_files.read_status(folder, pid)
    return None if status is None else status_in_trace(status)
