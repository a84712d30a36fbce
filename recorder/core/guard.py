"""The recorder of one process, and the guard that stands between its code and the job."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from ...traces.records.events import CallEvent, ProbeOff
from ..settings import Settings
from .event_writer import EventWriter
from .exceptions import FailureRecorder
from .stacks import StackTable

# The probe that all others write through. With it off, nothing is recorded.
WRITER_PROBE = "ledger"

_Result = TypeVar("_Result")


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.in_recorder = False
        self.calls: list[CallEvent] = []

    def inside(self, *kinds: type) -> bool:
        return bool(self.calls) and any(type(call) in kinds for call in self.calls)


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.writer = EventWriter(settings.buffer_dir)
        self.stacks = StackTable(self.writer, settings.project)
        self.failures = FailureRecorder(self.writer, self.stacks)
        self.thread = ThreadState()
        self.off = dict.fromkeys(settings.disabled, "disabled")
        # Entered around all recorder code. The probes use it to hide from torch function overrides.
        self.isolation: Callable[[], Any] = contextlib.nullcontext
        self.at_fork: list[tuple[str, Callable[[], None]]] = []
        self.at_exit: list[tuple[str, Callable[[], None]]] = []
        self._lock = threading.RLock()
        self._warned = False
        os.register_at_fork(after_in_child=self._after_fork)

    def guard(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Enter the recorder from the job's code, and run `function` for a probe.

        Returns None without running it if the probe is off, or if this thread is already inside,
        as when a signal handler or a finalizer calls torch.
        """
        thread = self.thread
        if thread.in_recorder or (self.off and (WRITER_PROBE in self.off or probe in self.off)):
            return None
        try:
            thread.in_recorder = True
            with self._lock, self.isolation():
                try:
                    return function(*args)
                except Exception as error:
                    self.fail(probe, error)
                    return None
        except RecursionError:
            return None  # the job is at its limit, and gets its own error from its own next call
        finally:
            thread.in_recorder = False

    def attempt(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Within `guard`, run `function`. If it raises, only this probe is switched off."""
        if probe in self.off:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.fail(probe, error)
            return None

    def fail(self, probe: str, error: Exception) -> None:
        """Within `guard`: a probe's code has raised."""
        if _raised_by_signal_handler(error):
            raise error
        if probe not in self.off:
            first_line = str(error).strip().partition("\n")[0]
            self._switch_off(probe, f"{type(error).__name__}: {first_line}")

    def notify(self, actions: list[tuple[str, Callable[..., None]]], *args: Any) -> None:
        """Within `guard`, run each probe's action."""
        for probe, action in actions:
            self.attempt(probe, action, *args)

    def _switch_off(self, probe: str, reason: str) -> None:
        self.off[probe] = reason
        try:
            self.writer.emit(ProbeOff(probe, reason))
        except Exception:
            self.off[WRITER_PROBE] = reason
        if not self._warned:
            self._warned = True
            what = "recording" if WRITER_PROBE in self.off else f"the {probe} probe"
            with contextlib.suppress(OSError):
                warning = f"tracerec: {what} is off in this process ({reason}); the job goes on\n"
                os.write(2, warning.encode(errors="replace"))

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.writer.start_process()
        self.failures.reset()
        self.thread.calls.clear()
        self.guard(WRITER_PROBE, self.notify, self.at_fork)


def _raised_by_signal_handler(error: Exception) -> bool:
    """A handler runs between any two bytecodes, ours too, and its exception is the job's."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # a partial
        for function in (handler, type(handler).__call__):
            handlers.add(getattr(function, "__code__", None))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
