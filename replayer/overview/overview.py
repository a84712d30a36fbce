"""Replays every rank into the lanes and curves of the HTML report."""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from ...traces.format.reader import Stream
from ...traces.sources.trace import Trace
from ..engine.observer import Broadcast
from ..engine.ranks import RankProcess, identify
from ..engine.run import Process, ProcessReplay, Run
from ..state.definitions import DefinitionTable
from ..state.training_state import State
from .curves import Curve
from .parameter_rows import ParameterRow, parameter_rows
from .spans import Kinds, Line
from .step_collector import StepCollector
from .step_log import Limits, LoggedStep, Shapes, StepLog
from .value_collector import MAX_SERIES, Quantity, ValueCollector

# So many processes have curves of their own. A chart cannot tell more of them apart.
_MAX_FEATURED = 4

_MAX_LARGE_LANES = 2 * _MAX_FEATURED

# These keep the page under 5 MB. The first is for the featured ranks together, the second for all
# the others.
_FEATURED_LIMITS = Limits(spans=12_000, step_ranges=4_096, shape_bytes=120_000)
_OTHER_LIMITS = Limits(spans=24_000, step_ranges=10_000, shape_bytes=200_000)
_POINTS_PER_QUANTITY, _MIN_POINTS = 8_192, 256


class Focus(NamedTuple):
    """What findings name: ranks, most important first, lines, and the steps to keep in detail.

    The steps under None are kept for every rank.
    """

    ranks: Sequence[int] = ()
    lines: Collection[Line] = ()
    steps: Mapping[int | None, Collection[int]] = {}


@dataclass(eq=False)
class Lane:
    """One process's row in the timeline. `shapes` is a zlib stream with a byte for each step."""

    process: Process
    rank: int
    start: int
    end: int
    log: StepLog
    steps: dict[int, LoggedStep]
    shapes: bytes
    digests: dict[int, int]

    @property
    def time_of_failure(self) -> int:
        failure = self.process.ending.failure
        return failure.time if failure else self.end


class Overview:
    """`curves` is keyed by quantity, then by a featured stream and series. The others share None.

    `main` is the first featured lane, whose times are charted and whose parameters are listed.
    """

    def __init__(self, trace: Trace, focus: Focus) -> None:
        self.run = Run(trace)
        self.kinds, self.shapes = Kinds(focus.lines), Shapes()
        self.curves: dict[Quantity, dict[tuple[Stream | None, Hashable], Curve]] = defaultdict(dict)
        self.parameters: list[ParameterRow] = []
        self._focus = focus
        found = (identify(r, s, DefinitionTable(s.definitions())) for r, s in self.run.streams())
        processes = sorted(filter(None, found), key=lambda each: (each.rank, each.started))
        featured = _featured(processes, focus.ranks)
        large = featured[:_MAX_LARGE_LANES]
        self._own_curves, self._main = featured[:_MAX_FEATURED], next(iter(featured), None)
        self._lines_per_series = min(len(processes), _MAX_FEATURED + 1)
        self.lanes = [
            self._lane(each, _share(_FEATURED_LIMITS, len(large)))
            if each in large
            else self._lane(each, _share(_OTHER_LIMITS, max(len(processes), 2 * _MAX_LARGE_LANES)))
            for each in processes
        ]
        self.main = self.lanes[processes.index(self._main)] if self._main else None

    def _lane(self, process: RankProcess, limits: Limits) -> Lane:
        rank, wanted = process.rank, self._focus.steps
        log = StepLog(self.shapes, limits, {*wanted.get(None, ()), *wanted.get(rank, ())})
        observers: list[tuple[StepCollector, ValueCollector]] = []

        def watch(state: State) -> Broadcast:
            steps = StepCollector(state, self.kinds, log)
            values = ValueCollector(state, steps, functools.partial(self._curve, process))
            observers.append((steps, values))
            return Broadcast(list(observers[0]))

        replay = ProcessReplay(process.recording, process.stream, watch)
        self.run.processes.append(summary := replay.finish())
        state, (steps, values) = replay.state, observers[0]
        # An interpreter can take longer to shut down than a short job takes to train.
        end = max(state.time, 0 if state.ending.script_ended else state.ending.ended_at or 0)
        steps.finish(end)
        if process is self._main:
            self.parameters = parameter_rows(state)
        return Lane(summary, rank, process.first_event_time, end, log, *log.close(), values.digests)

    def _curve(self, process: RankProcess, quantity: Quantity, series: Hashable) -> Curve | None:
        curves, is_rate = self.curves[quantity], quantity is Quantity.LEARNING_RATE
        if is_rate and (
            process not in self._own_curves or process.rank != self._own_curves[0].rank
        ):
            return None
        if len({s for _, s in curves} | {series}) > MAX_SERIES:
            return None
        # The first series has the most room, and the others less and less.
        number = list(dict.fromkeys([*(s for _, s in curves), series])).index(series)
        points = _POINTS_PER_QUANTITY // (1 if is_rate else self._lines_per_series) >> number
        key = (process.stream if process in self._own_curves else None, series)
        return curves.setdefault(key, Curve(max(_MIN_POINTS, points)))


def _featured(processes: list[RankProcess], named: Sequence[int]) -> list[RankProcess]:
    """Return the processes of the first ranks that are named, or else the lowest; latest first."""
    by_rank: dict[int, list[RankProcess]] = defaultdict(list)
    for process in reversed(processes):
        by_rank[process.rank].append(process)
    ranks = [rank for rank in dict.fromkeys([*named, *sorted(by_rank)]) if rank in by_rank]
    attempts = zip_longest(*(by_rank[rank] for rank in ranks[:_MAX_FEATURED]))
    return [process for attempt in attempts for process in attempt if process]


def _share(limits: Limits, lanes: int) -> Limits:
    return Limits(*(limit // lanes for limit in limits))
