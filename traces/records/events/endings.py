"""Events about exceptions, stalls and the end of a process."""

from typing import Final, NamedTuple

from ..kinds import kind

# The two phrases of a `Failure`'s message that the recorder acts on, as regular expressions.
# `replayer/torch_errors.py` has every phrase that analysis reads, these included.
OUT_OF_MEMORY_PATTERN: Final = "out of memory|can't allocate memory"
DEVICE_ERROR_PATTERN: Final = "(?:CUDA|HIP) error"


@kind(48)
class Failure(NamedTuple):
    """An exception. `stack` is where it was raised, and `cause` the failure it arose from."""

    id: int
    stack: int
    type_name: str
    message: str
    cause: int = 0


@kind(49)
class StepFailure(NamedTuple):
    """Context for an exception inside the current `optimizer.step`.

    `in_closure` means that the closure raised it. `parameters` are the ids of the parameters that
    the failing frames were working on.
    """

    in_closure: bool
    parameters: tuple[int, ...]


@kind(50)
class ThreadStack(NamedTuple):
    """The stack of another thread at the time when the process failed or stalled."""

    name: str
    stack: int


@kind(51)
class Uncaught(NamedTuple):
    """The `Failure` with this id was not caught, and ended the program."""

    failure: int


@kind(52)
class ExitCall(NamedTuple):
    """`sys.exit` was called with a failing status, while handling `failure` if that is not 0."""

    stack: int
    status: int
    failure: int


@kind(53)
class Exit(NamedTuple):
    """The program has finished, and the interpreter is shutting down."""


@kind(140)
class Stall(NamedTuple):
    """The main thread's stack after the job made no progress for a while.

    `ThreadStack` events for the other threads may follow.
    """

    stack: int


@kind(141)
class GroupProgress(NamedTuple):
    """How many collectives the backend had enqueued and completed on a group during a stall."""

    name: str
    enqueued: int
    completed: int
