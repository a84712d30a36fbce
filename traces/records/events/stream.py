"""Events about the stream itself."""

from typing import Final, NamedTuple

from ..kinds import kind


@kind(0)
class Clock(NamedTuple):
    """The absolute time, in microseconds since the Unix epoch. Other events store time deltas."""

    time: int


@kind(1)
class Thread(NamedTuple):
    """The events that follow come from this thread. The main thread is 0."""

    id: int
    name: str


@kind(2)
class Gap(NamedTuple):
    """Events are missing at this point, because they were dropped or their frame is damaged."""

    reason: str


@kind(3)
class ProbeOff(NamedTuple):
    """A probe was switched off, and records nothing after this point."""

    probe: str
    reason: str


@kind(4)
class Placeholder(NamedTuple):
    """The point at which an asynchronous read from a device was started.

    The later events with the same `ticket` hold the result. `subject` is as in `Unseen`.
    """

    ticket: int
    subject: str = ""


@kind(5)
class Compiled(NamedTuple):
    """torch.compile compiled something. Calls inside compiled code leave no events."""

    stack: int


# The subjects of `Unseen`, besides those of `Scalar` and `Values`.
LEARNING_RATES: Final = "learning rates"
SAVED_TENSORS: Final = "saved tensors"
GRAPH_LIFETIMES: Final = "graph lifetimes"
SEEDS: Final = "seeds"
STACKS: Final = "stacks"


@kind(6)
class Unseen(NamedTuple):
    """The recorder should have observed `subject` here, and could not. It says so only once."""

    subject: str
    reason: str


@kind(7)
class GraphReplay(NamedTuple):
    """A CUDA graph was replayed. The calls that it captured leave no events.

    `trains` is false only if its capture is known to hold no backward pass and no optimizer step.
    """

    stack: int
    trains: bool
