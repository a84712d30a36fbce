"""Failures, stalls and endings."""

from typing import Final, NamedTuple

from ..kinds import kind

# The two phrases of a `Failure`'s message that the recorder acts on, as regular expressions.
# `replayer/torch_errors.py` has every phrase that analysis reads, these included.
OUT_OF_MEMORY_PATTERN: Final = "out of memory|can't allocate memory"
DEVICE_ERROR_PATTERN: Final = "CUDA error"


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
    """What the frames of the open, failing step were working on."""

    in_closure: bool
    parameters: tuple[int, ...]


@kind(50)
class ThreadStack(NamedTuple):
    """Where another thread stood when the process failed or stalled."""

    name: str
    stack: int


@kind(51)
class Uncaught(NamedTuple):
    """This failure ended the program."""

    failure: int


@kind(52)
class ExitCall(NamedTuple):
    """`sys.exit` was called with a failing status, while handling `failure` if that is not 0."""

    stack: int
    status: int
    failure: int


@kind(53)
class Exit(NamedTuple):
    """The program is over, and the interpreter is shutting down."""


@kind(140)
class Stall(NamedTuple):
    """Nothing had moved for a while, and the main thread stood here. `ThreadStack`s may follow."""

    stack: int


@kind(141)
class GroupProgress(NamedTuple):
    """In a stall: how many collectives the backend has enqueued and completed on a group."""

    name: str
    enqueued: int
    completed: int
