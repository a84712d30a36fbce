"""Where one process spent its time: roughly for the whole run, and call by call for a few steps."""

import enum
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import events
from ..state.definitions import DefinitionTable

# A plain step has about this many calls. It is better to keep a few steps whole than parts of many.
_TYPICAL_CALLS_PER_STEP = 12


class Phase(enum.IntEnum):
    """What an outermost call spends a step's time on. The HTML page relies on the order."""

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
    """The steps and lines that findings name, most important first. They are kept in detail."""

    steps: Sequence[int] = ()
    lines: Collection[tuple[str, int]] = ()


@dataclass(eq=False)
class Lane:
    """One process's row in the timeline. Unless `is_read`, it has only a rank and a lifetime."""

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
    """At most `limit` step ranges. When there are too many, each is made twice as wide."""

    def __init__(self, limit: int) -> None:
        self.all: list[StepRange] = []
        self._limit = max(2, limit)
        self._width = 1

    def add(self, step_range: StepRange) -> None:
        self._append(step_range)
        while len(self.all) > self._limit:
            narrow, self.all = self.all, []
            self._width *= 2
            for earlier in narrow:
                self._append(earlier)

    def _append(self, step_range: StepRange) -> None:
        last = self.all[-1] if self.all else None
        # Step numbers go backwards only in a forged trace. Merging keeps that in bounds too.
        if last is None or step_range.first // self._width > last.first // self._width:
            self.all.append(step_range)
            return
        last.last, last.end = step_range.last, step_range.end
        last.spent = [a + b for a, b in zip(last.spent, step_range.spent, strict=True)]


class Spans:
    """Keeps at most `limit` spans: half from the steps in focus, the rest from both ends."""

    def __init__(self, limit: int, focus: Focus, table: DefinitionTable) -> None:
        self._definitions, self._lines = table, focus.lines
        self._steps = set(focus.steps[: limit // 2 // _TYPICAL_CALLS_PER_STEP])
        self._at_each_end = limit // 4 if self._steps else limit // 2
        # A step may hold any number of calls, so a third of its quota is reserved for the calls at
        # the lines in focus. The key says whether a quota is that reserved one.
        quota = limit // 2 // max(1, len(self._steps))
        self._quotas = {True: quota // 3, False: quota - quota // 3}
        self._used: Counter[tuple[int, bool]] = Counter()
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
        elif span.step in self._steps and self._claim_quota(span):
            self._focused.append(span)
        else:
            self._last.append(span)

    def _claim_quota(self, span: Span) -> bool:
        """Count a span against its step's quota, and return whether there was room."""
        stack = self._definitions.stack(getattr(span.event, "stack", 0))
        is_in_focus = isinstance(span.event, events.StepEnd) or any(
            (site.file, site.line) in self._lines for site in stack
        )
        for reserved in (True, False) if is_in_focus else (False,):
            if self._used[span.step, reserved] < self._quotas[reserved]:
                self._used[span.step, reserved] += 1
                return True
        return False
