"""Sorts exceptions by what they say about whose fault they are."""

import re

from .state.calls import Failure

_DISTRIBUTED = re.compile(
    r"gloo|nccl|c10d|tcpstore|\.Dist(Backend|Network|Store)?Error", re.IGNORECASE
)
_LOST_PEER = re.compile(
    r"connection (closed|reset)|broken pipe|socket closed|remote ?(process|error)|"
    r"failed to recv|connection was likely closed|communicator was aborted",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed out|time-?out", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|bad_alloc")
_DEVICE_FAILED = re.compile("CUDA error")

# torch's autograd errors have no classes of their own.
_OVERWRITTEN = re.compile("modified by an inplace operation")
_FREED = re.compile("backward through the graph a second time")
_NO_GRAPH = re.compile("does not require grad and does not have a grad_fn")

# What these match stays in a scrubbed trace, so none may match words of the user's.
PHRASES = (
    _DISTRIBUTED,
    _LOST_PEER,
    _TIMED_OUT,
    _OUT_OF_MEMORY,
    _DEVICE_FAILED,
    _OVERWRITTEN,
    _FREED,
    _NO_GRAPH,
)


def _matches(pattern: re.Pattern[str], failure: Failure) -> bool:
    return bool(pattern.search(f"{failure.type_name}: {failure.message}"))


def is_distributed(failure: Failure) -> bool:
    return _matches(_DISTRIBUTED, failure)


def lost_peer(failure: Failure) -> bool:
    return _matches(_DISTRIBUTED, failure) and _matches(_LOST_PEER, failure)


def waited_for_peer(failure: Failure) -> bool:
    return _matches(_DISTRIBUTED, failure) and _matches(_TIMED_OUT, failure)


def out_of_memory(failure: Failure) -> bool:
    return _matches(_OUT_OF_MEMORY, failure)


def interrupted(failure: Failure) -> bool:
    return failure.name in ("KeyboardInterrupt", "SignalException", "SIGTERMException")


def is_external(failure: Failure) -> bool:
    """Whether the code that raised it merely happened to be running."""
    return (
        lost_peer(failure)
        or waited_for_peer(failure)
        or out_of_memory(failure)
        or interrupted(failure)
        or failure.name == "SystemExit"
        or _matches(_DEVICE_FAILED, failure)  # reported at some later call than the one at fault
    )


def is_overwritten_tensor(failure: Failure) -> bool:
    return _matches(_OVERWRITTEN, failure)


def is_freed_graph(failure: Failure) -> bool:
    return _matches(_FREED, failure)


def is_missing_graph(failure: Failure) -> bool:
    return _matches(_NO_GRAPH, failure)
