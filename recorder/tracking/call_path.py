"""Takes a call of a patched function through the recorder, by its handler or by its routine.

A handler (see `patching`) describes a call in full. A routine (see `routines`) is the fast path for
a call that repeats.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol, get_args

from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.data import get_worker_info

from ...traces.records.events import Backward, CallEvent, Raise, Return
from ..core.guard import WRITER_PROBE, Recorder
from ..torch_compat import never_compile
from .model_registry import ModelRegistry
from .op_log import OpLog
from .routines import Arguments, Keywords, Routine, Routines
from .step_counter import StepCounter
from .window_policy import WindowPolicy

_RETURN = Return()
_IGNORED = object()
WRAPPED_MARKER = "_tracerec_wrapped"

Handling = Iterator[None]
Handler = Callable[["Invocation"], Handling]


Watcher = Callable[[CallEvent], None]
_Watchers = dict[type, list[tuple[str, Watcher]]]


class JobState(Protocol):
    """The parts of `Job` that decide whether a call may take its routine."""

    backward_passes: int
    models: ModelRegistry
    policy: WindowPolicy
    routines: Routines
    steps: StepCounter
    window: OpLog | None


class Hooks:
    """What all patched functions share, including the probes that watch each kind of call.

    `before_call` watchers run before the call is written, and `after_call` once it is closed.
    """

    def __init__(self, recorder: Recorder, job: JobState) -> None:
        self.recorder = recorder
        self.job = job
        self.before_call: _Watchers = {kind: [] for kind in get_args(CallEvent)}
        self.after_call: _Watchers = {kind: [] for kind in get_args(CallEvent)}


class Invocation:
    """One call of a patched function. `result` or `error` is set when the handler resumes.

    A handler that sets `routine` before it yields offers that routine for later calls from the same
    stack.
    """

    def __init__(self, hook: "Hook", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._hook = hook
        self.args = args
        self.kwargs = kwargs
        self.call: CallEvent | None = None
        self.handling: Handling | None = None
        self.routine: Routine | None = None
        self.result: Any = None
        self.error: BaseException | None = None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Return an argument of the call, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def begin(self, call: CallEvent) -> None:
        """Write the call's event. Its `Return` or `Raise` follows once the handler has finished."""
        hooks = self._hook.hooks
        recorder = hooks.recorder
        recorder.notify(hooks.before_call[type(call)], call)
        recorder.writer.emit(call)
        recorder.thread.calls.append(call)
        self.call = call

    def ignore_nested(self) -> None:
        """Do not record this thread's calls of the same function until this call ends."""
        self._hook.active.ignoring = self


class _ActiveCalls(threading.local):
    """One thread's open calls of a hook. `receivers` holds the id of each first argument."""

    def __init__(self) -> None:
        self.ignoring: Invocation | None = None
        self.receivers: set[int] = set()


class Hook:
    """Connects a patched function, or a method with all its overrides, to a probe's handler."""

    def __init__(self, hooks: Hooks, probe: str, handler: Handler) -> None:
        self.hooks = hooks
        self.active = _ActiveCalls()
        self.thread = hooks.recorder.thread
        self._job = hooks.job
        self._recorder = hooks.recorder
        self._writer = hooks.recorder.writer
        self._probe = probe
        self._handler = handler
        self._has_routines = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as None. cloudpickle copies a script's classes with their patched methods."""
        return type(None), ()

    def enter(self, args: Arguments, kwargs: Keywords) -> Invocation | Routine | None:
        """Start recording a call. Return what records it, or None if it is to be ignored."""
        job, key = self._job, None
        if self._has_routines and job.window is None and not job.backward_passes:
            frame: FrameType | None = sys._getframe(1).f_back
            parts: list[Any] = [job.policy.previous]
            while frame is not None:
                parts += id(frame.f_code), frame.f_lasti
                frame = frame.f_back
            routine = job.routines.known.get(key := tuple(parts))
            if (
                routine is not None
                and not (routine.repeats_left or job.routines.paused or job.models.outdated)
                and self._recorder.guard(self._probe, self._begin_routine, routine, args, kwargs)
            ):
                return routine
        # Compilers run the job's code on fake tensors, and loader workers only prepare data.
        if is_compiling() or get_worker_info() is not None:
            return None
        invocation = Invocation(self, args, kwargs)
        self._recorder.guard(self._probe, self._start, invocation, key)
        return invocation if invocation.handling or invocation.call else None

    def leave(self, invocation: Invocation, result: Any, error: BaseException | None) -> Any:
        """Finish a call that a handler began. Return its result, which the handler may replace."""
        if self.active.ignoring is invocation:
            self.active.ignoring = None
        invocation.result, invocation.error = result, error
        try:
            self._recorder.guard(WRITER_PROBE, self._finish, invocation)
            return invocation.result
        finally:
            # The error's traceback leads back to the invocation, and a cycle would hold tensors.
            invocation.handling = invocation.error = None

    def finish_routine(
        self, routine: Routine, args: Arguments, kwargs: Keywords, error: BaseException | None
    ) -> None:
        self._recorder.guard(WRITER_PROBE, self._end_routine, routine, args, kwargs, error)

    def unwind(self, depth: int) -> None:
        """Close the calls that an exception has left open above `depth`.

        A signal handler's exception can interrupt the recorder between opening a call and closing
        it.
        """
        self.active.ignoring = None
        if len(self.thread.calls) > depth:
            self._recorder.guard(WRITER_PROBE, self._close_down_to, depth)

    def _close_down_to(self, depth: int) -> None:
        while len(self.thread.calls) > depth:
            self._writer.emit(_RETURN)
            if type(self.thread.calls.pop()) is Backward and not self.thread.inside(Backward):
                self._job.backward_passes = 0

    def _start(self, invocation: Invocation, key: tuple[Any, ...] | None) -> None:
        handling = self._handler(invocation)
        if next(handling, _IGNORED) is not _IGNORED:
            invocation.handling = handling
        self._has_routines |= invocation.routine is not None
        if key is not None:
            self._job.routines.offer(key, invocation.routine)

    def _finish(self, invocation: Invocation) -> None:
        if invocation.handling is not None:
            self._recorder.attempt(self._probe, next, invocation.handling, None)
        if invocation.call is not None:
            self._close(invocation.call, invocation.error)

    def _close(self, call: CallEvent, error: BaseException | None) -> None:
        recorder = self._recorder
        calls = recorder.thread.calls
        if id(call) not in map(id, calls):
            return
        # An interrupt that landed in the recorder may have left an inner call open.
        while calls.pop() is not call:
            recorder.writer.emit(_RETURN)
        if error is None or isinstance(error, StopIteration):
            recorder.writer.emit(_RETURN)
        else:
            recorder.writer.emit(Raise(recorder.failures.record(error)))
        recorder.notify(self.hooks.after_call[type(call)], call)

    def _begin_routine(self, routine: Routine, args: Arguments, kwargs: Keywords) -> bool:
        if not args or not routine.fits(args, kwargs):
            return False
        call = routine.call
        self._writer.emit(call)
        self.thread.calls.append(call)
        if routine.is_transition:
            self._job.policy.previous = call
        try:
            routine.begin(args, kwargs)
        except Exception as error:
            self._recorder.fail(self._probe, error)
        return True

    def _end_routine(
        self, routine: Routine, args: Arguments, kwargs: Keywords, error: BaseException | None
    ) -> None:
        job, call = self._job, routine.call
        try:
            routine.end(args, kwargs, error)
        except Exception as own_error:
            self._recorder.fail(self._probe, own_error)
        calls = self.thread.calls
        if error is not None or job.window is not None or not calls or calls[-1] is not call:
            self._close(call, error)
            return
        calls.pop()
        self._writer.emit(_RETURN)
        if job.steps.is_ending:
            job.steps.after_call(call, is_routine=True)


def wrap(original: Callable[..., Any], hook: Hook | None) -> Callable[..., Any]:
    """Return a function that records its call through `hook`, and runs `original`."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces this function, and must find nothing in it but the original.
        if is_dynamo_compiling() or hook is None or hook.active.ignoring is not None:
            return original(*args, **kwargs)
        receivers, receiver = hook.active.receivers, id(args[0]) if args else 0
        if receiver in receivers:  # a call through `super()`
            return original(*args, **kwargs)
        depth = len(hook.thread.calls)
        try:
            entered = hook.enter(args, kwargs)
            if entered is None:
                return original(*args, **kwargs)
            receivers.add(receiver)
            if isinstance(entered, Invocation):
                args, kwargs = entered.args, entered.kwargs
            # Handlers and routines share this line, so that nested calls get the same stack from
            # both.
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if isinstance(entered, Invocation):
                    hook.leave(entered, None, error)
                else:
                    hook.finish_routine(entered, args, kwargs, error)
                raise
            if isinstance(entered, Invocation):
                return hook.leave(entered, result, None)
            hook.finish_routine(entered, args, kwargs, None)
            return result
        except BaseException:
            hook.unwind(depth)
            raise
        finally:
            receivers.discard(receiver)

    setattr(wrapper, WRAPPED_MARKER, True)
    never_compile(wrapper, skip_callees=False)
    return wrapper


# Every way from the job's code into the recorder. `Probe.guard` is marked where it is defined.
for _entry in (
    Hook.enter,
    Hook.leave,
    Hook.finish_routine,
    Hook.unwind,
    Invocation.__init__,
    Recorder.guard,
):
    never_compile(_entry, skip_callees=True)
