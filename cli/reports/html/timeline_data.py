"""Builds the data of the timeline, which lanes.js reads.

Times are in microseconds since the first lane began.
"""

import base64
from collections import Counter

from ....replayer.overview.overview import Lane, Overview
from ....replayer.overview.spans import Kind, Phase
from ....replayer.overview.step_log import LoggedStep, StepRange
from .escaping import MAX_NAME_LENGTH, displayed, place
from .shown_findings import Moment, ShownFinding


def timeline(overview: Overview) -> dict[str, object]:
    origin = min((lane.start for lane in overview.lanes), default=0)
    shapes = {packed: n for n, packed in enumerate(dict.fromkeys(x.shapes for x in overview.lanes))}
    numbers = {lane.log: number for number, lane in enumerate(overview.lanes)}
    return {
        "kinds": list(map(_kind, overview.kinds.all)),
        "main": overview.lanes.index(overview.main) if overview.main else None,
        "shapes": [base64.b64encode(packed).decode() for packed in shapes],
        "examples": {
            shape: [numbers[log], _step(step, origin)]
            for shape, (log, step) in overview.shapes.examples.items()
        },
        "lanes": [
            {
                "rank": lane.rank,
                "name": name,
                "start": lane.start - origin,
                "end": lane.end - origin,
                "ending": displayed(lane.process.ending.describe(), MAX_NAME_LENGTH),
                "failed": lane.process.ending.failed,
                "shapes": shapes[lane.shapes],
                "ranges": [_range(steps, origin) for steps in lane.log.ranges],
                "steps": [_step(step, origin) for step in lane.steps.values()],
            }
            for lane, name in lane_names(overview).items()
        ],
    }


def lane_names(overview: Overview) -> dict[Lane, str]:
    names, attempts = {}, Counter[int]()
    for lane in overview.lanes:
        attempts[lane.rank] += 1
        names[lane] = f"rank {lane.rank}" + f" ({attempts[lane.rank]})" * (attempts[lane.rank] > 1)
    return names


def finding(shown: ShownFinding, overview: Overview) -> dict[str, object]:
    """Return what the timeline and the charts need to point at a finding."""

    def at(rank: int, moment: Moment) -> dict[str, int]:
        if (found := moment.anchor) is None:
            return {"rank": rank, "step": moment.step}
        call = found.lane.steps[found.step].calls().index(found.span)
        return {"lane": overview.lanes.index(found.lane), "step": found.step, "call": call}

    return {
        "rule": shown.finding.rule,
        "severity": shown.finding.severity.label,
        "ranks": _rank_ranges(shown.finding.ranks),
        "at": at(shown.rank, shown.moment),
        "evidence": [at(evidence.rank, moment) for evidence, moment in shown.evidence],
    }


def _rank_ranges(ranks: list[int]) -> list[list[int]]:
    """Return `[first, last]` for each range of consecutive ranks."""
    ranges: list[list[int]] = []
    for rank in ranks:
        if ranges and ranges[-1][1] == rank - 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    return ranges


def _kind(kind: Kind) -> dict[str, str]:
    site = kind.site
    return {
        "name": displayed(kind.name, MAX_NAME_LENGTH),
        "phase": kind.phase.name.lower(),
        "outcome": kind.outcome.name.lower(),
        "place": place(site) if site else "",
        "source": displayed(site.source.strip(), MAX_NAME_LENGTH) if site else "",
    }


def _range(steps: StepRange, origin: int) -> list[int]:
    """Return the fields of `RANGE` in lanes.js, then each phase's share of the time, in 1/1000."""
    length = max(1, steps.end - steps.start)
    shares = [min(1000, max(0, round(1000 * t / length))) for t in steps.spent[: Phase.OTHER]]
    return [steps.first, steps.last, steps.start - origin, length, max(0, steps.longest), *shares]


def _step(step: LoggedStep, origin: int) -> list[object]:
    """Return the fields of `STEP` in lanes.js. Its calls are those of `SPAN`, one after another."""
    calls = [
        field
        for span in step.calls()
        for field in (span.kind, span.depth, span.start - step.start, max(0, span.end - span.start))
    ]
    setup, length = step.work_start - step.start, max(0, step.end - step.start)
    return [
        step.number,
        step.start - origin,
        setup,
        length,
        int(not step.updated),
        step.omitted,
        calls,
    ]
