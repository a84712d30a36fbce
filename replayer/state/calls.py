"""Calls, how they nest on each thread, and the exceptions that end them."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...traces.records import events
from .definitions import Stack

TRAINING_CALLS = (events.Forward, events.Backward, events.Step)

_Event = TypeVar("_Event", covariant=True)


@dataclass(eq=False, slots=True)
class Location:
    """A point in one process's run. `order` counts its events."""

    stack: Stack
    step: int
    order: int


@dataclass(eq=False, slots=True)
class Failure(Location):
    """An exception. `raised_in` is the innermost call that it ended."""

    type_name: str
    message: str
    time: int
    cause: "Failure | None"
    raised_in: "Call[Any] | None" = None
    event: events.Failure | None = None

    @property
    def name(self) -> str:
        return self.type_name.rpartition(".")[2]

    def chain(self) -> list["Failure"]:
        """Itself, then what it arose from."""
        found = [self]
        while found[-1].cause is not None:
            found.append(found[-1].cause)
        return found


@dataclass(eq=False, slots=True)
class Call(Location, Generic[_Event]):
    event: _Event
    parent: "Call[Any] | None"
    failure: Failure | None = None
    handling: Failure | None = None  # the exception in whose handler a collective was called

    def enclosing(self, kind: type[Any]) -> "Call[Any] | None":
        """The outermost call of this kind among itself and its callers."""
        found = None
        call: Call[Any] | None = self
        while call is not None:
            if type(call.event) is kind:
                found = call
            call = call.parent
        return found


class CallStacks:
    """The open calls of every thread.

    On CUDA, autograd runs hooks, reductions and recomputed forwards on threads of its own, whose
    stacks hold none of the job's frames. So a thread that has only ever been seen during another's
    backward counts as working for that backward, and inherits its stack.
    """

    def __init__(self) -> None:
        self.thread = 0
        self._open: dict[int, list[Call[Any]]] = {}
        self._independent = {0}
        self._trainers: set[int] = set()
        # Whether two threads were in backward passes or steps of their own at the same time.
        self.concurrent = False

    @property
    def innermost(self) -> Call[Any] | None:
        calls = self._open.get(self.thread)
        return calls[-1] if calls else self._host()

    @property
    def depth(self) -> int:
        """The number of calls that are open on the current thread itself."""
        return len(self._open.get(self.thread, ()))

    def still_open(self) -> list[Call[Any]]:
        return [call for calls in self._open.values() for call in calls]

    def full_stack(self, stack: Stack) -> Stack:
        host = self._host()
        return stack + host.stack if host is not None else stack

    def begin(self, event: Any, stack: Stack, step: int, order: int) -> Call[Any]:
        thread = self.thread
        calls = self._open.get(thread) or self._open.setdefault(thread, [])
        host = None if thread in self._independent else self._host()
        stack = stack if host is None else stack + host.stack
        call = Call(stack, step, order, event, calls[-1] if calls else host)
        if call.parent is None:
            self._independent.add(self.thread)
            if type(event) in (events.Backward, events.Step):
                self.concurrent |= bool(self._trainers)
                self._trainers.add(self.thread)
        calls.append(call)
        return call

    def end(self) -> Call[Any] | None:
        calls = self._open.get(self.thread)
        if not calls:
            return None  # it began in a part of the trace that is lost
        call = calls.pop()
        if not calls:
            del self._open[self.thread]
            self._trainers.discard(self.thread)
        return call

    def forget(self) -> None:
        self._open.clear()
        self._trainers.clear()

    def _host(self) -> Call[Any] | None:
        if self.thread in self._independent:
            return None
        backward_passes = (
            call
            for thread, calls in self._open.items()
            if thread in self._independent
            for call in reversed(calls)
            if type(call.event) is events.Backward
        )
        return next(backward_passes, None)
