"""A recorder with all its patches. A process has at most one at a time."""

import contextlib
import os
import threading
from collections.abc import Iterator

from .core import notices, source_lines, status_files
from .core.guard import WRITER_PROBE, Recorder
from .core.import_hooks import when_imported
from .process.exit import ExitRecorder
from .process.stall_listener import StallListener
from .settings import Settings


class Installation:
    """With `is_late`, the job may have built its models and joined its group already."""

    current: "Installation | None" = None

    def __init__(self, settings: Settings, is_late: bool = False) -> None:
        self.recorder = Recorder(settings)
        self.exits = ExitRecorder(self.recorder)
        self._stall_listener = StallListener(self.recorder)
        self._is_late = is_late
        self.resumes: Settings | None = None  # those of the recording that this one interrupts
        Installation.current = self

    def install_probes(self) -> None:
        from .probes import install

        status_files.post(self.recorder.settings.buffer_dir, status_files.IMPORTED_TORCH)
        self.exits.install()
        install(self.recorder, self._stall_listener)
        if self._is_late:
            self.recorder.guard(WRITER_PROBE, self.recorder.publish, notices.JoinedLate())

    def start(self) -> None:
        """Install the probes as soon as the job has imported torch."""
        self.recorder.patches.on_removal(when_imported("torch", self.install_probes))

    def remove(self, error: BaseException | None = None) -> None:
        """End the stream as the end of the program would, and take every patch back."""
        self.exits.on_block_exit(error)
        self.recorder.retire()
        source_lines.forget_files()
        Installation.current = None


@contextlib.contextmanager
def substitute(encoded_settings: str) -> Iterator[None]:
    """Record with these settings for a while. The recorder from before then starts a new stream."""
    settings, outer = Settings.decode(encoded_settings), Installation.current
    if outer is not None:
        outer.remove()
    inner, error = Installation(settings, is_late=True), None
    inner.resumes = outer.recorder.settings if outer else None
    status_files.post(settings.buffer_dir, status_files.STARTED_PYTHON)
    try:
        inner.recorder.patches.set(
            os, "waitpid", status_files.reporting_waitpid(settings.buffer_dir)
        )
        inner.start()
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        inner = Installation.current or inner  # another one, if a block inside has resumed it
        inner.remove(error)
        del error  # its traceback holds this frame
        if inner.resumes is not None:
            resumed = Installation(inner.resumes, is_late=True)
            resumed.resumes = outer.resumes if outer else None
            resumed.start()


def _after_fork() -> None:
    if Installation.current is not None:
        Installation.current.recorder.after_fork()


def _before_joining_threads() -> None:
    if Installation.current is not None:
        Installation.current.exits.check_for_uncaught()


os.register_at_fork(after_in_child=_after_fork)
# Unlike atexit, this runs before Python waits for other threads, which may never end.
with contextlib.suppress(AttributeError, RuntimeError):  # the latter if it is shutting down already
    threading._register_atexit(_before_joining_threads)  # type: ignore[attr-defined]
