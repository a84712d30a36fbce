"""The recorder of one process, and the guard that keeps it from harming the job.

Recorder code runs in the job's threads, in the middle of the job's calls, so every way in goes
through `Recorder.guard`. The guard does four things. It catches a probe's exception and switches
that probe off, with one warning, so that a bug here or a change in torch cannot end a training run.
It refuses re-entry, because recorder code calls torch functions that are patched, and a finalizer
or signal handler can do so at any point. It holds one lock, because autograd's threads write to the
same stream. And it enters `isolation`, so that neither dynamo nor the job's `__torch_function__`
overrides see what the recorder does.

One kind of exception must get through: that of the job's own signal handler, such as a timeout.
Python raises it wherever the main thread happens to be, and swallowing it would change the run.
"""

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

# The event writer counts as a probe, under this name in traces. With it off, nothing is recorded.
WRITER_PROBE = "ledger"

_Result = TypeVar("_Result")


class ThreadState(threading.local):
    """Whether this thread is running recorder code, and its open calls, outermost first."""

    def __init__(self) -> None:
        self.in_recorder = False
        self.calls: list[CallEvent] = []

    def inside(self, *kinds: type) -> bool:
        """Return whether a call of any of these event types is open."""
        return bool(self.calls) and any(type(call) in kinds for call in self.calls)


class Recorder:
    """The services that need no torch, and the probes that are `off`, each with its reason."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.writer = EventWriter(settings.buffer_dir)
        self.stacks = StackTable(self.writer, settings.project)
        self.failures = FailureRecorder(self.writer, self.stacks)
        self.thread = ThreadState()
        self.off = dict.fromkeys(settings.disabled, "disabled")
        # The context manager around all recorder code. It is replaced once torch has been imported.
        self.isolation: Callable[[], Any] = contextlib.nullcontext
        self.at_fork: list[tuple[str, Callable[[], None]]] = []
        self.at_exit: list[tuple[str, Callable[[], None]]] = []
        self._lock = threading.RLock()
        self._warned = False
        os.register_at_fork(after_in_child=self._after_fork)

    def guard(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Enter the recorder from the job's code, and run `function` for a probe.

        Return None without running it if the probe is off, or if this thread is already in the
        recorder, as when a signal handler or a finalizer calls torch.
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
            # The job is at the recursion limit, and its own next call will raise.
            return None
        finally:
            thread.in_recorder = False

    def attempt(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Run `function` inside `guard` for another probe, which is switched off if it raises."""
        if probe in self.off:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.fail(probe, error)
            return None

    def fail(self, probe: str, error: Exception) -> None:
        """Handle an exception from a probe's code, inside `guard`."""
        if _raised_by_signal_handler(error):
            raise error
        if probe not in self.off:
            first_line = str(error).strip().partition("\n")[0]
            self._switch_off(probe, f"{type(error).__name__}: {first_line}")

    def notify(self, actions: list[tuple[str, Callable[..., None]]], *args: Any) -> None:
        """Run each (probe, callback) pair with `args`, inside `guard`."""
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
    """Return whether the traceback passes through one of the job's signal handlers."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # a partial
        for function in (handler, type(handler).__call__):
            handlers.add(getattr(function, "__code__", None))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
