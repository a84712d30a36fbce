"""Every phrase of torch's error messages that analysis reads, and what each one means.

Most of torch's errors are a plain `RuntimeError`, so only the text tells them apart. `scrub` keeps
exactly the phrases in `Phrase` and removes the rest of a message. A rule that matched text of its
own would therefore miss its finding in a scrubbed trace: add the phrase here instead.
"""

import enum
import re

from ..traces.records import events
from .state.calls import Failure

_SIZE = r"(([\d.]+) (bytes|[KMGTPE]i?B))"


class Phrase(enum.Enum):
    """A regular expression. Each may match only torch's words and numbers, never the user's."""

    # Communication
    DISTRIBUTED = r"(?i)gloo|nccl|c10d|tcpstore|\.Dist(Backend|Network|Store)?Error"
    LOST_PEER = (
        r"(?i)connection (closed|reset)|broken pipe|socket closed|remote ?(process|error)|"
        r"failed to recv|connection was likely closed|communicator was aborted"
    )
    TIMED_OUT = r"(?i)timed out|time-?out"
    BACKEND_FAILED = r"/gloo/|NCCL|Connection (closed|reset) by peer"
    UNFINISHED_REDUCTION = "Expected to have finished reduction"

    # Memory and devices
    OUT_OF_MEMORY = f"MemoryError|{events.OUT_OF_MEMORY_PATTERN}|bad_alloc"
    ALLOCATION_SIZE = rf"[Tt]ried to allocate {_SIZE}"
    # The allocator's state as it refused, before the stack unwound and freed anything.
    ALLOCATED = rf"{_SIZE} is allocated by PyTorch"
    UNALLOCATED = rf"{_SIZE} is reserved by PyTorch but unallocated"
    DEVICE_NAME = r"CUDA|\b(?:HIP|XPU|MPS|MTIA|NPU)\b"
    DEVICE_FAILED = events.DEVICE_ERROR_PATTERN
    DEVICE_MISUSED = "same device|CUBLAS_STATUS|CUDNN_STATUS"
    BAD_VALUE = r"index out of range in self|Target -?\d+ is out of bounds|returned nan values"

    # Autograd
    OVERWRITTEN = "modified by an inplace operation"
    # The tensor's shape, and the op that made it. Later releases of torch leave out "Backward0".
    OVERWRITTEN_TENSOR = (
        r"inplace operation: \[[\w.]+ (\[[\d, ]*\])\]"
        r"(?:, which is output \d+ of (\w+?)(?:Backward\d*)?\b)?"
    )
    FREED_GRAPH = "backward through the graph a second time"
    NO_GRAPH = "does not require grad and does not have a grad_fn"
    # Re-execution compares these first lines with its own error's, so each must be kept whole.
    BACKWARD_REFUSED = (
        r"^grad can be implicitly created only for (real )?scalar outputs"
        r"|^Found dtype (Half|BFloat16|Float|Double|Int|Long) but expected "
        r"(Half|BFloat16|Float|Double)"
        r"|^derivative for aten::\w+ is not implemented"
    )

    # GradScaler
    UNSCALED_TWICE = r"^unscale_\(\) has already( been called)?"
    UNSCALED_AFTER_STEP = r"^unscale_\(\) is being called after"
    STEPPED_TWICE = r"^step\(\) has already( been called)?"
    UPDATE_WITHOUT_STEP = "^No inf checks were recorded prior"
    NOTHING_TO_UNSCALE = "^No inf checks were recorded for"
    NEVER_SCALED = "^Attempted"
    HALF_GRADIENTS = "FP16"

    def search(self, message: str) -> re.Match[str] | None:
        """Return the first match of this phrase in an error message."""
        return re.search(self.value, message)

    def size_in(self, failure: Failure) -> float | None:
        """Return the bytes that this phrase gives in the exception's message, if it is there."""
        found = self.search(failure.message)
        if found is None or not re.fullmatch(r"\d{1,20}(\.\d+)?", found[2]):
            return None
        return float(found[2]) * (1 << 10 * "bKMGTPE".index(found[3][0]))

    def is_in(self, failure: Failure) -> bool:
        """Whether the exception's message or the name of its class has this phrase."""
        return bool(self.search(failure.message) or self.search(failure.type_name))


def is_distributed(failure: Failure) -> bool:
    """Whether a process group or its store raised the exception."""
    return Phrase.DISTRIBUTED.is_in(failure)


def lost_peer(failure: Failure) -> bool:
    """Whether another rank closed its connection."""
    return is_distributed(failure) and Phrase.LOST_PEER.is_in(failure)


def waited_for_peer(failure: Failure) -> bool:
    """Whether a wait for another rank timed out."""
    return is_distributed(failure) and Phrase.TIMED_OUT.is_in(failure)


def out_of_memory(failure: Failure) -> bool:
    return Phrase.OUT_OF_MEMORY.is_in(failure)


def device_failed(failure: Failure) -> bool:
    """Whether a kernel failed. The error is reported at a later call than the one at fault."""
    return Phrase.DEVICE_FAILED.is_in(failure)


def is_control_flow(type_name: str) -> bool:
    """Whether torch raises this exception only to end a recomputation early, and catches it."""
    return type_name.endswith("._StopRecomputationError")


def interrupted(failure: Failure) -> bool:
    """Whether Python's, torchrun's or Lightning's signal handler raised the exception."""
    return failure.name in ("KeyboardInterrupt", "SignalException", "SIGTERMException")


def is_external(failure: Failure) -> bool:
    """Whether the code that raised the exception merely happened to be running."""
    return (
        lost_peer(failure)
        or waited_for_peer(failure)
        or out_of_memory(failure)
        or interrupted(failure)
        or failure.name == "SystemExit"
        or device_failed(failure)
    )


def is_overwritten_tensor(failure: Failure) -> bool:
    """Whether backward found that a saved tensor had been changed in place."""
    return Phrase.OVERWRITTEN.is_in(failure)


def is_freed_graph(failure: Failure) -> bool:
    """Whether backward ran into a graph that an earlier one had freed."""
    return Phrase.FREED_GRAPH.is_in(failure)


def is_missing_graph(failure: Failure) -> bool:
    """Whether backward was called on a tensor that has no graph."""
    return Phrase.NO_GRAPH.is_in(failure)
