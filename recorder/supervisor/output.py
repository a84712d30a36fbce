"""Chooses the trace's file name, and claims it without destroying anything."""

import contextlib
import itertools
import mmap
import os
import platform
import shutil
from pathlib import Path
from typing import BinaryIO

from ...traces.errors import TracerecError
from ...traces.format import trim

# Under these, several supervisors start in the same folder at once.
_SCHEDULER_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "TORCHELASTIC_RUN_ID",
)


def trace_path(requested: str | None) -> Path:
    """Return the path that `-o` names, or the default, with `{host}` and `{pid}` filled in."""
    if requested is None:
        scheduled = any(name in os.environ for name in _SCHEDULER_VARIABLES)
        requested = "trace-{host}-{pid}.zst" if scheduled else "trace.zst"
    if not requested or requested.endswith(os.sep):
        raise TracerecError(f"-o needs a file name, such as {requested}trace.zst")
    return Path(requested.replace("{host}", platform.node()).replace("{pid}", str(os.getpid())))


class Output:
    """A new, open trace file. A file that had its name is renamed to `moved_to`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.moved_to: Path | None = None
        self.is_trimmed = False
        try:
            if path.exists() and not path.is_file():
                what = "a folder" if path.is_dir() else "not a regular file"
                raise TracerecError(f"cannot write the trace to {path}: it is {what}; change -o")
            path.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(path):
                self.moved_to = path.rename(_free_name(path))
            self.file: BinaryIO = path.open("x+b")
        except OSError as error:
            self._restore()
            blocked = isinstance(error, FileExistsError) and not path.parent.is_dir()
            reason = f"{path.parent} is not a folder" if blocked else error.strerror
            raise TracerecError(
                f"cannot write the trace to {path}: {reason}; choose another place with -o"
            ) from None

    def trim(self, size: int) -> dict[int, int]:
        """Atomically replace the file by a copy without the middle of the run.

        Return the number of event frames that each stream has left.
        """
        self.file.flush()
        self._update_path()
        draft = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        copy = draft.open("x+b")
        try:
            with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as trace:
                counts = trim.trim(trace, copy, size // 4, size // 2)
            copy.flush()
            draft.replace(self.path)
        except OSError:
            draft.unlink()
            raise
        self.file.close()
        self.file, self.is_trimmed = copy, True
        return counts

    def rewrite_if_removed(self) -> bool:
        """Write the file again if it has been deleted, and return whether it had.

        Jobs often empty their output folder as they start.
        """
        self.file.flush()
        if os.fstat(self.file.fileno()).st_nlink:
            return False
        self._update_path()
        self.file.seek(0)
        with self.path.open("xb") as copy:
            shutil.copyfileobj(self.file, copy)
        return True

    def abandon(self) -> None:
        """Delete the file, and restore the one that it replaced."""
        try:
            self.file.close()
        except OSError:
            pass  # the disk that refused the first frame refuses it again
        finally:
            self.path.unlink(missing_ok=True)
            self._restore()

    def _update_path(self) -> None:
        """Find the file's current name, or a free name if it has none.

        A later run renames this file and takes its name, and that run's trace must not be
        overwritten.
        """
        ours = os.fstat(self.file.fileno())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path in (self.path, *self.path.parent.iterdir()):
            with contextlib.suppress(OSError):
                if os.path.samestat(ours, path.lstat()):
                    self.path = path
                    return
        if os.path.lexists(self.path):
            self.path = _free_name(self.path)

    def _restore(self) -> None:
        if self.moved_to is not None and not os.path.lexists(self.path):
            self.moved_to.rename(self.path)


def _free_name(path: Path) -> Path:
    # The number goes last, so that reading a folder's *.zst does not mix old runs into the new one.
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
