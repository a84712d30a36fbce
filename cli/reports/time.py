"""Renders where the time of a step goes, as text or JSON."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...replayer import formatting
from ...replayer.locations import Locator
from ...replayer.state.timing import Phase
from ...replayer.step_times import RankTimes, Split
from ...traces.records.definitions import Site
from ...traces.untrusted_text import printable

SCHEMA_VERSION = 1

_SLOWEST_SHOWN = 5
_MAX_RANKS_SHOWN = 32

_HEADINGS = ("step", "data wait", "forward", "backward", "peers", "update", "the rest")


class Times(NamedTuple):
    """The seconds of a whole step, and of each phase."""

    step: float
    phases: dict[Phase, float]


class SlowStep(NamedTuple):
    """A step, and the place in which it lost most against the median."""

    number: int
    times: Times
    phase: Phase
    site: Site | None


class Row(NamedTuple):
    """What is reported of one process. `sites` has the line at which each phase takes longest."""

    rank: int
    steps: int
    sampled: int
    seconds: float
    uses_device: bool
    median: Times
    sites: dict[Phase, Site]
    slowest: list[SlowStep]


def summarize(times: RankTimes, locator: Locator) -> Row:
    def slow_step(split: Split) -> SlowStep:
        times_of_step = Times(split.duration, {phase: split.of(phase) for phase in Phase})
        place = max(split.places, key=lambda p: split.places[p] - times.at(p), default=None)
        site = locator.line(place.stack) if place and place.stack else None
        return SlowStep(split.step, times_of_step, place.phase if place else Phase.OTHER, site)

    process, places = times.process, map(times.main_place, Phase)
    return Row(
        process.rank or 0,
        process.timing.kept.steps,
        len(times.samples),
        process.timing.kept.total / 1e6,
        process.uses_device,
        Times(times.median(), {phase: times.median(phase) for phase in Phase}),
        {place.phase: locator.line(place.stack) for place in places if place},
        list(map(slow_step, times.slowest[:_SLOWEST_SHOWN])),
    )


def as_json(rows: list[Row], missing_data: list[str]) -> str:
    def seconds(times: Times) -> dict[str, float]:
        phases = {phase.name.lower(): round(each, 6) for phase, each in times.phases.items()}
        return {"step": round(times.step, 6), **phases}

    def location(site: Site | None) -> dict[str, Any] | None:
        return site and {"file": site.file, "line": site.line}

    ranks = [
        {
            "rank": row.rank,
            "steps": row.steps,
            "sampled_steps": row.sampled,
            "total_seconds": row.seconds,
            "uses_device": row.uses_device,
            "median_seconds": seconds(row.median),
            "locations": {phase.name.lower(): location(s) for phase, s in row.sites.items()},
            "slowest": [
                {
                    "step": slow.number,
                    "seconds": seconds(slow.times),
                    "phase": slow.phase.name.lower(),
                    "location": location(slow.site),
                }
                for slow in row.slowest
            ],
        }
        for row in rows
    ]
    document = {"schema_version": SCHEMA_VERSION, "clock": "host", "ranks": ranks}
    return json.dumps({**document, "complete": not missing_data}, indent=2) + "\n"


def as_text(rows: list[Row], missing_data: list[str]) -> str:
    return "".join(f"{printable(line).rstrip()}\n" for line in _lines(rows))


def _lines(rows: list[Row]) -> Iterator[str]:
    # Those that wait least are the ones that the others wait for.
    shown = sorted(rows, key=lambda row: row.median.phases[Phase.PEERS])[:_MAX_RANKS_SHOWN]
    busiest, steps = shown[0], max(row.steps for row in rows)
    sampled = max(row.sampled for row in rows)
    sample = f"{sampled:,} of " if sampled < steps else ""
    yield f"The median of {sample}{formatting.plural(steps, 'step')}, by the host's clock:"
    yield ""
    yield from _table([(f"rank {r.rank}", r.median) for r in sorted(shown, key=lambda r: r.rank)])
    if len(rows) > len(shown):
        yield f"  Those wait least, of {len(rows):,} ranks. --format json has them all."
    yield from ("", f"Where rank {busiest.rank} spends it:" if len(rows) > 1 else "Where:", "")
    for phase, site in busiest.sites.items():
        yield f"  {phase.value:<10} {_line(phase, site)}"
    yield from ("", "The slowest steps:", "")
    slowest = _slowest(rows)
    yield from _table([(f"step {slow.number}, rank {rank}", slow.times) for rank, slow in slowest])
    yield ""
    for rank, slow in slowest[:1]:
        where = f": {_line(slow.phase, slow.site)}" if slow.site else ""
        yield f"In step {slow.number}, rank {rank} lost most in {slow.phase.value}{where}"
    if any(row.uses_device for row in rows):
        yield (
            "note: this is not device time. A device runs behind its host, so its work, and its "
            "waiting for peers, show wherever the host next waits for it."
        )


def _slowest(rows: list[Row]) -> list[tuple[int, SlowStep]]:
    """Return the slowest steps, each on the rank that waited least in it."""
    steps = [(row.rank, slow) for row in rows for slow in row.slowest]
    steps.sort(key=lambda pair: pair[1].times.phases[Phase.PEERS] - pair[1].times.step)
    by_number = {slow.number: (rank, slow) for rank, slow in reversed(steps)}
    return sorted(by_number.values(), key=lambda pair: -pair[1].times.step)[:_SLOWEST_SHOWN]


def _table(rows: list[tuple[str, Times]]) -> Iterator[str]:
    width = max(len(label) for label, _ in rows)
    cells = [(label, map(formatting.seconds, (t.step, *t.phases.values()))) for label, t in rows]
    for label, values in (("", iter(_HEADINGS)), *cells):
        yield f"  {label:<{width}}" + "".join(f"{value:>11}" for value in values)


def _line(phase: Phase, site: Site) -> str:
    return f"{'after ' * (phase is Phase.OTHER)}{site.file}:{site.line}  {site.source.strip()}"
