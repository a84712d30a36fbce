"""The way of one patched call through the recorder: by its handler, or by its routine."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.data import get_worker_info

from ...traces.records.events import Backward, CallEvent, Raise, Return
from ..core.guard import LEDGER
from ..torch_compat import never_compile
from .routines import Arguments, Keywords, Routine

if TYPE_CHECKING:
    from .patching import Hooks

_RETURN = Return()
_IGNORED = object()
MARK = "_tracerec_wrapped"

Handling = Iterator[None]
Handler = Callable[["Invocation"], Handling]


class Invocation:
    """One call of a patched function. `result` or `error` is set when the handler resumes.

    A handler that sets `routine` before it yields offers that for later calls from this place.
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
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def begin(self, call: CallEvent) -> None:
        """Write the call. Its `Return` or `Raise` follows once the handler has finished."""
        hooks = self._hook.hooks
        recorder = hooks.recorder
        recorder.notify(hooks.before_call[type(call)], call)
        recorder.ledger.emit(call)
        recorder.thread.calls.append(call)
        self.call = call

    def ignore_nested(self) -> None:
        """Let this thread's calls of the same function, until this one ends, pass unseen."""
        self._hook.nesting.ignoring = self


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.ignoring: Invocation | None = None
        self.subjects: set[int] = set()


class Hook:
    def __init__(self, hooks: "Hooks", probe: str, handler: Handler) -> None:
        self.hooks = hooks
        self.nesting = _Nesting()
        self.thread = hooks.recorder.thread
        self._job = hooks.job
        self._recorder = hooks.recorder
        self._probe = probe
        self._handler = handler
        self._has_routines = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle copies a script's classes with their methods. The copies load as None."""
        return type(None), ()

    def enter(self, args: Arguments, kwargs: Keywords) -> Invocation | Routine | None:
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
                and not (routine.repeats_left or job.routines.paused or job.census.outdated)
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
        if self.nesting.ignoring is invocation:
            self.nesting.ignoring = None
        invocation.result, invocation.error = result, error
        try:
            self._recorder.guard(LEDGER, self._finish, invocation)
            return invocation.result
        finally:
            # The error's traceback leads back to the invocation, and a cycle would hold tensors.
            invocation.handling = invocation.error = None

    def finish_routine(
        self, routine: Routine, args: Arguments, kwargs: Keywords, error: BaseException | None
    ) -> None:
        self._recorder.guard(LEDGER, self._end_routine, routine, args, kwargs, error)

    def settle(self, depth: int) -> None:
        """After an exception. One from a signal handler may have cut the recorder's work short."""
        self.nesting.ignoring = None
        if len(self.thread.calls) > depth:
            self._recorder.guard(LEDGER, self._close_down_to, depth)

    def _close_down_to(self, depth: int) -> None:
        job = self._job
        while len(job.thread.calls) > depth:
            job.ledger.emit(_RETURN)
            if type(job.thread.calls.pop()) is Backward and not job.thread.inside(Backward):
                job.backward_passes = 0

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
            recorder.ledger.emit(_RETURN)
        if error is None or isinstance(error, StopIteration):
            recorder.ledger.emit(_RETURN)
        else:
            recorder.ledger.emit(Raise(recorder.failures.record(error)))
        recorder.notify(self.hooks.after_call[type(call)], call)

    def _begin_routine(self, routine: Routine, args: Arguments, kwargs: Keywords) -> bool:
        if not args or not routine.fits(args, kwargs):
            return False
        job, call = self._job, routine.call
        job.ledger.emit(call)
        job.thread.calls.append(call)
        if routine.is_turning:
            job.policy.previous = call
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
        calls = job.thread.calls
        if error is not None or job.window is not None or not calls or calls[-1] is not call:
            self._close(call, error)
            return
        calls.pop()
        job.ledger.emit(_RETURN)
        if job.steps.is_ending:
            job.steps.after_call(call, is_routine=True)


def wrap(original: Callable[..., Any], hook: Hook | None) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces this function, and must find nothing in it but the original.
        if is_dynamo_compiling() or hook is None or hook.nesting.ignoring is not None:
            return original(*args, **kwargs)
        subjects, subject = hook.nesting.subjects, id(args[0]) if args else 0
        if subject in subjects:  # a call through `super()`
            return original(*args, **kwargs)
        depth = len(hook.thread.calls)
        try:
            entered = hook.enter(args, kwargs)
            if entered is None:
                return original(*args, **kwargs)
            subjects.add(subject)
            if isinstance(entered, Invocation):
                args, kwargs = entered.args, entered.kwargs
            # One call for both ways, so that the stacks of the calls inside it are the same.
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
            hook.settle(depth)
            raise
        finally:
            subjects.discard(subject)

    setattr(wrapper, MARK, True)
    never_compile(wrapper, nor_callees=False)
    return wrapper
