"""The parts of a timeline. They hold no rank or step, so that repeats compare equal."""

from typing import NamedTuple, TypeAlias

from ...traces.records.definitions import Site
from .repeats import Omitted, Repeat, lines_of

Calls: TypeAlias = "tuple[Entry | Repeat[Entry] | Omitted, ...]"
Steps: TypeAlias = "tuple[Step | Repeat[Step] | Omitted, ...]"


class Entry(NamedTuple):
    """A call with the calls `inside` it, or something else that happened at a line."""

    what: str
    site: Site | None
    inside: Calls = ()

    @property
    def span(self) -> int:
        return 1

    @property
    def lines(self) -> int:
        return 1 + lines_of(self.inside)


class Step(NamedTuple):
    """The calls of one step. `span` is more than 1 if the ends of steps were lost in a gap."""

    calls: Calls
    span: int = 1

    @property
    def lines(self) -> int:
        return 1


class Timeline(NamedTuple):
    """A process's steps, numbered from `first`. `rest` came after the last finished update."""

    first: int
    steps: Steps
    rest: Calls
