"""What a timeline is made of. Equal entries look the same, whatever their rank or step."""

from typing import NamedTuple, TypeAlias

from ...traces.records.definitions import Site
from .folding import Omitted, Repeat, lines_of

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
    """It spans several steps if the ends of all but the last were lost in a gap."""

    calls: Calls
    span: int = 1

    @property
    def lines(self) -> int:
        return 1


class Timeline(NamedTuple):
    """`steps` are numbered from `first`. The `rest` came after the last finished update."""

    first: int
    steps: Steps
    rest: Calls
