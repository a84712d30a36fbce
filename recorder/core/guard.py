"""The recorder of one process, and the guard that keeps it from harming the job.

Recorder code runs in the job's threads, in the middle of the job's calls. Every way in goes through
`Recorder.guard`, or through the core, which takes the same measures. A probe's exception is caught
and that probe is switched off, with one warning, so that a bug here or a change in torch cannot end
a training run. Re-entry is refused, because recorder code calls torch functions that are patched,
and a finalizer or signal handler can do so at any point. One lock is held, because autograd's
threads write to the same stream. And the isolation is entered, so that neither dynamo nor the job's
`__torch_function__` overrides see what the recorder does.
"""

import contextlib
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from ...traces.records.events import ProbeOff, Raise
from ..settings import Settings
from . import notices
from .choice import new_core
from .event_writer import EventWriter
from .exceptions import FailureRecorder
from .interface import TensorAccess
from .interrupts import is_the_jobs
from .patches import Patches
from .stacks import StackTable

# The event writer counts as a probe, under this name in traces. With it off, nothing is recorded.
WRITER_PROBE = "ledger"

_CORE_CALLBACKS = ("catch_up", "on_full", "on_raise", "on_step", "on_close", "describe_change")

_Result = TypeVar("_Result")
_Notice = TypeVar("_Notice")


def _do_nothing(*args: Any) -> None:
    pass


class Recorder:
    """The services that need no torch, and the probes that are `off`, each with its reason."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.core = new_core()
        self.writer = EventWriter(self.core, settings.buffer_dir)
        self.stacks = StackTable(self.core, self.writer, settings.project)
        self.failures = FailureRecorder(self.writer, self.stacks, self.publish)
        self.off = dict.fromkeys(settings.disabled, "disabled")
        self._subscribers: dict[type, list[tuple[str, Callable[[Any], None]]]] = defaultdict(list)
        self._lock = self.core.lock = threading.RLock()
        self._warned = False
        self._isolation: Callable[[], Any] = contextlib.nullcontext
        self.core.catch_up = self.callback(WRITER_PROBE, self.writer.catch_up)
        self.core.on_raise = self.callback(WRITER_PROBE, self._record_raise)
        self.patches = Patches()

    def use_torch(self, tensors: TensorAccess, isolation: Callable[[], Any]) -> None:
        """Set what needs torch, including the context manager around all recorder code."""
        self._isolation = isolation
        self.core.use_torch(tensors, isolation)

    def is_on(self, probe: str) -> bool:
        return probe not in self.off and WRITER_PROBE not in self.off

    def is_inside(self, *kinds: type) -> bool:
        """Return whether this thread has an open call with an event of one of these types."""
        return any(type(call.event) in kinds for call in self.core.thread.calls)

    def innermost_event(self) -> Any:
        """Return the event of this thread's innermost open call that has one, or None."""
        for call in reversed(self.core.thread.calls):
            if call.event is not None:
                return call.event
        return None

    def guard(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Enter the recorder from the job's code, and run `function` for a probe.

        Return None without running it if the probe is off, or if this thread is already in the
        recorder, as when a signal handler or a finalizer calls torch.
        """
        thread = self.core.thread
        if thread.in_recorder:
            return None
        try:
            thread.in_recorder = True
            return self.locked(probe, function, *args)
        except RecursionError:
            # The job is at the recursion limit, and its own next call will raise.
            return None
        finally:
            thread.in_recorder = False

    def locked(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        with self._lock, self._isolation():
            return self.attempt(probe, function, *args)

    def attempt(self, probe: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Run `function` inside the recorder, for a probe that is switched off if it raises."""
        if self.off and not self.is_on(probe):
            return None
        try:
            return function(*args)
        except Exception as error:
            self.fail(probe, error)
            return None

    def callback(self, probe: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` in the form in which the core may call it."""
        return functools.partial(self.locked, probe, function)

    def fail(self, probe: str, error: BaseException) -> None:
        """Handle an exception from a probe's work, inside the recorder."""
        if is_the_jobs(error):
            raise error
        if probe not in self.off:
            first_line = str(error).strip().partition("\n")[0]
            with self._lock:
                self._switch_off(probe, f"{type(error).__name__}: {first_line}")

    def subscribe(self, probe: str, kind: type[_Notice], action: Callable[[_Notice], None]) -> None:
        self._subscribers[kind].append((probe, action))

    def unsubscribe_all(self, kind: type) -> None:
        self._subscribers.pop(kind, None)

    def publish(self, notice: object) -> None:
        """Pass one of `notices` to its subscribers, inside the recorder."""
        for probe, action in self._subscribers[type(notice)]:
            self.attempt(probe, action, notice)

    def _record_raise(self, error: BaseException) -> None:
        self.writer.emit(Raise(self.failures.record(error)))

    def _switch_off(self, probe: str, reason: str) -> None:
        self.off[probe] = reason
        self.core.forget_plans()
        # The core's own way to catch up is closed if it is the writer that has failed.
        with contextlib.suppress(Exception):
            if self.writer.catch_up():
                self.writer.emit(ProbeOff(probe, reason))
        if not self._warned:
            self._warned = True
            what = "recording" if WRITER_PROBE in self.off else f"the {probe} probe"
            with contextlib.suppress(OSError):
                warning = f"tracerec: {what} is off in this process ({reason}); the job goes on\n"
                os.write(2, warning.encode(errors="replace"))

    def retire(self) -> None:
        """Take every patch back, and free what was kept. A stray wrapper records nothing more."""
        with self._lock:
            self.off[WRITER_PROBE] = "removed"
            self.patches.remove()
            self._subscribers.clear()
            self.core.reset()
            self.writer.start_process()
            # The collector cannot see a cycle through the C core.
            for name in _CORE_CALLBACKS:
                setattr(self.core, name, _do_nothing)

    def after_fork(self) -> None:
        self._lock = self.core.lock = threading.RLock()
        self.core.reset()
        self.writer.start_process()
        self.failures.reset()
        self.guard(WRITER_PROBE, self.publish, notices.Forked())
