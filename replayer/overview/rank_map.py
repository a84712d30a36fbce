"""A map of ranks against steps, on which a slow, drifting or dead rank stands out."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ..state.timing import Phase
from ..step_times import split_steps
from .overview import Lane, Overview

_MAX_CELLS = 150_000

# Two ranks are compared as well in the timeline, and have no majority.
_MIN_RANKS = 3

# A rank is called slow if its own work takes this many times that of the others, in most steps.
_SLOW_RATIO, _MIN_SAMPLES = 1.5, 8


@dataclass(eq=False)
class Row:
    """`ratios` has, for the map's steps, the rank's own work over the median of the others'.

    Own work leaves out the wait for other ranks. `drifted` are the sampled steps at which its
    weights were not those of most ranks. `ended_first` means that it failed before any other did.
    """

    lane: Lane
    steps: list[int]
    ratios: list[float | None]
    drifted: list[int] = field(default_factory=list)
    ended_first: bool = False

    @property
    def slowdown(self) -> float | None:
        """Its median ratio, if that is high."""
        known = [ratio for ratio in self.ratios if ratio is not None]
        median = statistics.median(known) if len(known) >= _MIN_SAMPLES else 1
        return median if median >= _SLOW_RATIO else None


def rank_map(overview: Overview, drifting: Collection[int]) -> list[Row]:
    """Return a row for each lane of a group. The `drifting` ranks are copies of one another."""
    lanes = {lane.process: lane for lane in overview.lanes}
    columns, rows = max(_MIN_SAMPLES, _MAX_CELLS // max(1, len(lanes))), {}
    for group in (group for group in overview.run.groups() if len(group) >= _MIN_RANKS):
        work: dict[int, dict[Lane, float]] = defaultdict(dict)
        for times in split_steps(group):
            for each in times.samples:
                work[each.step][lanes[times.process]] = each.duration - each.of(Phase.PEERS)
        steps = sorted(step for step, by_lane in work.items() if len(by_lane) > 1)
        steps = steps[:: 1 + len(steps) // (columns + 1)]
        ratios = [_ratios(work[step]) for step in steps]
        own = [Row(lanes[p], steps, [each.get(lanes[p]) for each in ratios]) for p in group]
        _mark_drift([row for row in own if row.lane.rank in drifting])
        if failed := [row for row in own if row.lane.process.ending.failed]:
            min(failed, key=lambda row: row.lane.time_of_failure).ended_first = True
        rows.update({row.lane: row for row in own})
    return [rows[lane] for lane in overview.lanes if lane in rows]


def _ratios(work: dict[Lane, float]) -> dict[Lane, float]:
    ordered = sorted(work.values())
    middle = (len(ordered) - 2) // 2  # the lower median, once one value is left out
    others = {lane: ordered[middle + (own <= ordered[middle])] for lane, own in work.items()}
    return {lane: work[lane] / median for lane, median in others.items() if median > 0}


def _mark_drift(rows: list[Row]) -> None:
    for step in sorted({step for row in rows for step in row.lane.digests}):
        sampled = [row for row in rows if step in row.lane.digests]
        ((usual, _),) = Counter(row.lane.digests[step] for row in sampled).most_common(1)
        for row in (row for row in sampled if row.lane.digests[step] != usual):
            row.drifted.append(step)
