"""The one way in which probes patch torch.

A handler is a generator. It runs up to its `yield` before the patched function and from there after
it, and it may return without yielding to ignore the call. Nothing that it raises reaches the job.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, get_args

from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.data import get_worker_info

from ...traces.events import CallEvent, Raise, Return
from ..imports import when_imported
from ..recorder import LEDGER, Recorder
from .dynamo import never_compile
from .routines import Arguments, Keywords, Routine

if TYPE_CHECKING:
    from .job import Job

_RETURN = Return()
_IGNORED = object()
_MARK = "_tracerec_wrapped"

Handling = Iterator[None]
Handler = Callable[["Invocation"], Handling]
Watcher = Callable[[CallEvent], None]
_Watchers = dict[type, list[tuple[str, Watcher]]]


class Invocation:
    """One call of a patched function. `result` or `error` is set when the handler resumes.

    A handler that sets `routine` before it yields offers that for later calls from this place.
    """

    def __init__(self, hook: "_Hook", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._hook = hook
        self.args = args
        self.kwargs = kwargs
        self.subject = id(args[0]) if args else 0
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


class Hooks:
    """`before_call` hears of a call before it is written, and `after_call` once it is closed."""

    def __init__(self, job: "Job") -> None:
        self.job = job
        self.recorder = job.recorder
        self.before_call: _Watchers = {kind: [] for kind in get_args(CallEvent)}
        self.after_call: _Watchers = {kind: [] for kind in get_args(CallEvent)}
        entries = (_Hook.enter, _Hook.leave, _Hook.finish_routine, Invocation.__init__)
        for entry in (*entries, Probe.guard, Recorder.guard):
            never_compile(entry, nor_callees=True)

    def probe(self, name: str) -> "Probe":
        return Probe(self, name)


class Probe:
    """What a probe attaches itself with. All of it stops if the probe is switched off."""

    def __init__(self, hooks: Hooks, name: str) -> None:
        self._hooks = hooks
        self.name = name

    def wrap(self, function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
        return _wrap(function, _Hook(self._hooks, self.name, handler))

    def patch(self, owner: Any, name: str, handler: Handler, *aliases: Any) -> None:
        """Replace `owner.name`, and the same function where `aliases` export it too."""
        original = getattr(owner, name)
        wrapper = self.wrap(original, handler)
        for holder in (owner, *aliases):
            if getattr(holder, name, None) is original:
                setattr(holder, name, wrapper)

    def patch_family(self, base: type, handlers: dict[str, Handler]) -> Callable[[type], None]:
        """Patch methods on a class and all its subclasses, present and future.

        A call through `super()` is not handled again. Returns a function that patches a class which
        got its methods some other way: from a mixin, by assignment, or by duck typing.
        """
        hooks = {name: _Hook(self._hooks, self.name, handler) for name, handler in handlers.items()}

        def adopt(cls: type, inherited: bool = True) -> None:
            for name, hook in hooks.items():
                if not inherited and name not in vars(cls):
                    continue
                method = inspect.getattr_static(cls, name, None)
                if inspect.isfunction(method) and not hasattr(method, _MARK):
                    setattr(cls, name, _wrap(method, hook))

        family = [base]
        for cls in family:
            adopt(cls, inherited=False)
            family += type.__subclasses__(cls)

        earlier = vars(base).get("__init_subclass__")

        def init_subclass(cls: type, /, **kwargs: Any) -> None:
            if earlier is not None:
                earlier.__get__(None, cls)(**kwargs)
            else:
                super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
            self.guard(adopt, cls, False)

        base.__init_subclass__ = classmethod(init_subclass)  # type: ignore
        return adopt

    @property
    def is_on(self) -> bool:
        return self._hooks.recorder.off.keys().isdisjoint((self.name, LEDGER))

    def guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run recorder code from a callback that is not a handler."""
        return self._hooks.recorder.guard(self.name, function, *args)

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        recorder = self._hooks.recorder

        def run() -> None:
            enter = recorder.attempt if recorder.thread.in_recorder else recorder.guard
            enter(self.name, action)

        when_imported(module, run)

    def before_calls(self, watcher: Watcher, *kinds: type) -> None:
        """Calls of these kinds, or of all."""
        for kind in kinds or self._hooks.before_call:
            self._hooks.before_call[kind].append((self.name, watcher))

    def after_calls(self, watcher: Watcher, *kinds: type) -> None:
        for kind in kinds or self._hooks.after_call:
            self._hooks.after_call[kind].append((self.name, watcher))

    def at_fork(self, action: Callable[[], None]) -> None:
        self._hooks.recorder.at_fork.append((self.name, action))

    def at_exit(self, action: Callable[[], None]) -> None:
        self._hooks.recorder.at_exit.append((self.name, action))


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.ignoring: Invocation | None = None
        self.subjects: set[int] = set()


class _Hook:
    def __init__(self, hooks: Hooks, probe: str, handler: Handler) -> None:
        self.hooks = hooks
        self.nesting = _Nesting()
        self._job = hooks.job
        self._recorder = hooks.recorder
        self._probe = probe
        self._handler = handler
        self._has_routines = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle copies a script's classes with their methods. The copies load as None."""
        return type(None), ()

    def enter(self, args: Arguments, kwargs: Keywords) -> Invocation | Routine | None:
        subject, subjects, job = id(args[0]) if args else 0, self.nesting.subjects, self._job
        if subject in subjects:
            return None
        key = None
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
                subjects.add(subject)
                return routine
        # Compilers run the job's code on fake tensors, and loader workers only prepare data.
        if is_compiling() or get_worker_info() is not None:
            return None
        invocation = Invocation(self, args, kwargs)
        self._recorder.guard(self._probe, self._start, invocation, key)
        return invocation if invocation.handling or invocation.call else None

    def leave(self, invocation: Invocation, result: Any, error: BaseException | None) -> Any:
        self.nesting.subjects.discard(invocation.subject)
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
        self.nesting.subjects.discard(id(args[0]))
        self._recorder.guard(LEDGER, self._end_routine, routine, args, kwargs, error)

    def _start(self, invocation: Invocation, key: tuple[Any, ...] | None) -> None:
        handling = self._handler(invocation)
        if next(handling, _IGNORED) is not _IGNORED:
            invocation.handling = handling
            self.nesting.subjects.add(invocation.subject)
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


def _wrap(original: Callable[..., Any], hook: _Hook | None) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces this function, and must find nothing in it but the original.
        if is_dynamo_compiling() or hook is None or hook.nesting.ignoring is not None:
            return original(*args, **kwargs)
        entered = hook.enter(args, kwargs)
        if entered is None:
            return original(*args, **kwargs)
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

    setattr(wrapper, _MARK, True)
    never_compile(wrapper, nor_callees=False)
    return wrapper
