"""Events about the stream itself."""

from typing import NamedTuple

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

    A later `Scalar` or `Values` event with the same `ticket` holds the result.
    """

    ticket: int


@kind(5)
class Compiled(NamedTuple):
    """torch.compile compiled something. Calls inside compiled code leave no events."""

    stack: int
