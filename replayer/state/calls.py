"""Calls, how they nest on each thread, and the exceptions that end them."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...traces.records import events
from .definitions import Stack

TRAINING_CALLS = (events.Forward, events.Backward, events.Step)

_Event = TypeVar("_Event", covariant=True)


@dataclass(eq=False, slots=True)
class Location:
    """A point in one process's run. `order` is the number of events up to that point."""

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
        """Return this exception, followed by its cause, the cause of that, and so on."""
        found = [self]
        while found[-1].cause is not None:
            found.append(found[-1].cause)
        return found


@dataclass(eq=False, slots=True)
class Call(Location, Generic[_Event]):
    """A recorded call, located where it began. `parent` is the call that it was made inside."""

    event: _Event
    parent: "Call[Any] | None"
    failure: Failure | None = None
    handling: Failure | None = None  # the exception in whose handler a collective was called

    def enclosing(self, kind: type[Any]) -> "Call[Any] | None":
        """Return the outermost call of this kind, among this call and its callers."""
        found = None
        call: Call[Any] | None = self
        while call is not None:
            if type(call.event) is kind:
                found = call
            call = call.parent
        return found


class CallStacks:
    """The open calls of every thread. `thread` is the thread of the current event.

    On the CPU, autograd runs on the thread that called `backward`. On CUDA it runs on one thread
    for each device, and so do gradient hooks, DDP's all-reduces and the forwards that checkpointing
    recomputes. The Python stacks of those threads hold none of the job's frames. Taken at face
    value, such an all-reduce would have no line, and would not count as reducing the backward's
    gradients.

    The trace does not say which threads are autograd's, so this class infers it. A thread is
    *independent* if it is the main thread, or has ever begun a call while no backward was open. Any
    other thread is taken to work for the open backward of an independent thread: its calls become
    children of that backward, and the backward's stack is appended to theirs.
    """

    def __init__(self) -> None:
        self.thread = 0
        self._open: dict[int, list[Call[Any]]] = {}
        self._independent = {0}
        self._training_threads: set[int] = set()  # inside a top-level backward or step
        # Whether two threads were in backward passes or steps of their own at the same time.
        self.concurrent = False

    @property
    def innermost(self) -> Call[Any] | None:
        """The call that the current event is inside, which may be another thread's backward."""
        calls = self._open.get(self.thread)
        return calls[-1] if calls else self._owning_backward()

    @property
    def depth(self) -> int:
        """The number of calls that are open on the current thread itself."""
        return len(self._open.get(self.thread, ()))

    def still_open(self) -> list[Call[Any]]:
        """Return the open calls of all threads, outermost first within each thread."""
        return [call for calls in self._open.values() for call in calls]

    def full_stack(self, stack: Stack) -> Stack:
        """Return the stack, extended by that of the backward that the current thread works for."""
        owner = self._owning_backward()
        return stack + owner.stack if owner is not None else stack

    def begin(self, event: Any, stack: Stack, step: int, order: int) -> Call[Any]:
        """Open a call on the current thread, and return it."""
        thread = self.thread
        calls = self._open.get(thread) or self._open.setdefault(thread, [])
        owner = None if thread in self._independent else self._owning_backward()
        stack = stack if owner is None else stack + owner.stack
        call = Call(stack, step, order, event, calls[-1] if calls else owner)
        if call.parent is None:
            self._independent.add(self.thread)
            if type(event) in (events.Backward, events.Step):
                self.concurrent |= bool(self._training_threads)
                self._training_threads.add(self.thread)
        calls.append(call)
        return call

    def end(self) -> Call[Any] | None:
        """Close the current thread's innermost call, and return it."""
        calls = self._open.get(self.thread)
        if not calls:
            return None  # it began in a part of the trace that is lost
        call = calls.pop()
        if not calls:
            del self._open[self.thread]
            self._training_threads.discard(self.thread)
        return call

    def reset(self) -> None:
        """Drop all open calls, whose ends may have been lost in a gap."""
        self._open.clear()
        self._training_threads.clear()

    def _owning_backward(self) -> Call[Any] | None:
        """Return the backward that the current thread works for, if it is autograd's."""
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
