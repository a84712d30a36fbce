"""Where one process spent its time: roughly for the whole run, and call by call for a few steps."""

import enum
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import events
from ..state.definitions import DefinitionTable

# A plain step has about this many calls. Fewer steps are kept, rather than shreds of many.
_CALLS_OF_A_STEP = 12


class Phase(enum.IntEnum):
    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3
    COLLECTIVE = 4
    OTHER = 5


PHASES: dict[type, Phase] = {
    events.LoaderPass: Phase.DATA,
    events.Batch: Phase.DATA,
    events.Forward: Phase.FORWARD,
    events.Backward: Phase.BACKWARD,
    events.Step: Phase.UPDATE,
    events.ZeroGrad: Phase.UPDATE,
    events.Clip: Phase.UPDATE,
    events.ScalerCall: Phase.UPDATE,
    events.SchedulerStep: Phase.UPDATE,
    events.InitProcessGroup: Phase.COLLECTIVE,
    events.Collective: Phase.COLLECTIVE,
    events.LoadWeights: Phase.OTHER,
    events.LoadOptimizerState: Phase.OTHER,
}


class Span(NamedTuple):
    """A call, a whole step (its event is the `StepEnd`), or something that took no time.

    Times are microseconds since the Unix epoch. `raised` names the exception that ended it.
    """

    event: Any
    step: int
    start: int
    end: int
    depth: int = 0
    raised: str = ""
    is_open: bool = False


@dataclass(slots=True)
class StepRange:
    """Steps `first` to `last`, with the microseconds that they spent in each `Phase`."""

    first: int
    last: int
    start: int
    end: int
    spent: list[int]


class Focus(NamedTuple):
    """The steps that someone will look at, likeliest first, and the lines they will look for."""

    steps: Sequence[int] = ()
    lines: Collection[tuple[str, int]] = ()


@dataclass(eq=False)
class Lane:
    """One that was not read has only its rank and its lifetime."""

    rank: int
    definitions: DefinitionTable
    start: int
    end: int
    ending: str = ""
    failed: bool = False
    is_read: bool = False
    step_ranges: list[StepRange] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


class StepRanges:
    """At most `room` of them. Each holds twice as many steps whenever they run out."""

    def __init__(self, room: int) -> None:
        self.all: list[StepRange] = []
        self._room = max(2, room)
        self._width = 1

    def add(self, stretch: StepRange) -> None:
        self._append(stretch)
        while len(self.all) > self._room:
            narrow, self.all = self.all, []
            self._width *= 2
            for earlier in narrow:
                self._append(earlier)

    def _append(self, stretch: StepRange) -> None:
        last = self.all[-1] if self.all else None
        # Steps only go back in a forged trace, which this keeps in bounds too.
        if last is None or stretch.first // self._width > last.first // self._width:
            self.all.append(stretch)
            return
        last.last, last.end = stretch.last, stretch.end
        last.spent = [a + b for a, b in zip(last.spent, stretch.spent, strict=True)]


class Spans:
    """At most `room` of them: half from the steps in focus, the rest from the start and the end."""

    def __init__(self, room: int, focus: Focus, catalog: DefinitionTable) -> None:
        self._catalog, self._lines = catalog, focus.lines
        self._steps = set(focus.steps[: room // 2 // _CALLS_OF_A_STEP])
        self._at_each_end = room // 4 if self._steps else room // 2
        # A step may hold any number of calls, so those at the lines in focus have their own share.
        share = room // 2 // max(1, len(self._steps))
        self._shares = {True: share // 3, False: share - share // 3}
        self._taken: Counter[tuple[int, bool]] = Counter()
        self._focused: list[Span] = []
        self._first: list[Span] = []
        self._last: deque[Span] = deque(maxlen=self._at_each_end)

    @property
    def all(self) -> list[Span]:
        kept = [*self._first, *self._focused, *self._last]
        return sorted(kept, key=lambda span: (span.start, span.depth))

    def add(self, span: Span) -> None:
        if len(self._first) < self._at_each_end:
            self._first.append(span)
        elif span.step in self._steps and self._take_share(span):
            self._focused.append(span)
        else:
            self._last.append(span)

    def _take_share(self, span: Span) -> bool:
        stack = self._catalog.stack(getattr(span.event, "stack", 0))
        is_sought = isinstance(span.event, events.StepEnd) or any(
            (site.file, site.line) in self._lines for site in stack
        )
        for share in (True, False) if is_sought else (False,):
            if self._taken[span.step, share] < self._shares[share]:
                self._taken[span.step, share] += 1
                return True
        return False
