"""Events about the stream itself."""

from typing import NamedTuple

from ..kinds import kind


@kind(0)
class Clock(NamedTuple):
    """The time, in microseconds since the Unix epoch. Other events store a difference."""

    time: int


@kind(1)
class Thread(NamedTuple):
    """The events that follow come from this thread. The main thread is 0."""

    id: int
    name: str


@kind(2)
class Gap(NamedTuple):
    """Events are missing here."""

    reason: str


@kind(3)
class ProbeOff(NamedTuple):
    """A probe saw nothing from here on."""

    probe: str
    reason: str


@kind(4)
class Placeholder(NamedTuple):
    """A device was asked for values here. The event with this ticket brings them later."""

    ticket: int


@kind(5)
class Compiled(NamedTuple):
    """torch.compile compiled something. Calls inside compiled code leave no events."""

    stack: int
