"""Splits the steps of ranks that ran together, with the time that each waited for the others.

A rank waits at a collective until the last of its group arrives, unless it was heard of again
before that. The transfer itself is not waiting, and stays in the phase that it is part of.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .engine.run import Process
from .state.timing import Phase, Place, StepTime

_MICROSECOND = 1e-6
_WAITING = Place(Phase.PEERS, ())


@dataclass
class Split:
    """One step of one rank, in seconds.

    `lateness` is the most by which it reached a collective after every other rank of the group.
    """

    step: int
    duration: float
    calls: int
    places: Counter[Place] = field(default_factory=Counter)
    lateness: float = 0

    def of(self, phase: Phase) -> float:
        return sum(seconds for place, seconds in self.places.items() if place.phase is phase)


@dataclass
class RankTimes:
    """The sampled steps of a rank in order, and its slowest ones, slowest first."""

    process: Process
    samples: list[Split]
    slowest: list[Split]

    def median(self, phase: Phase | None = None) -> float:
        """Return the median time of a phase, or of the whole step."""
        return median(each.of(phase) if phase else each.duration for each in self.samples)

    def main_place(self, phase: Phase) -> Place | None:
        """Return where most of a phase's time goes."""
        places = {p for each in self.samples for p in each.places if p.phase is phase and p.stack}
        return max(sorted(places, key=lambda place: place.stack), key=self.at, default=None)

    def at(self, place: Place) -> float:
        return median(each.places[place] for each in self.samples)


def median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [0])


def split_steps(processes: Sequence[Process]) -> Iterable[RankTimes]:
    """Yield the times of each of some processes that ran together."""
    offsets = _clock_offsets(processes)
    latest: dict[tuple[int, int], list[int]] = defaultdict(list)  # each collective's last two
    for process in processes:
        timing = process.timing
        for step in {
            each.step: each for each in (*timing.kept.samples, *timing.kept.slowest)
        }.values():
            for arrival in step.arrivals:
                times = latest[arrival.group, arrival.position]
                times[:] = sorted([*times, arrival.time - offsets[process]])[-2:]

    def split(process: Process, step: StepTime) -> Split:
        found = Split(step.step, step.duration * _MICROSECOND, step.calls)
        spent, waited = list(step.spent), 0
        for arrival in step.arrivals:
            times = [t + offsets[process] for t in latest[arrival.group, arrival.position]]
            wait = max(0, min(times[-1], arrival.until) - arrival.time)
            spent[arrival.place] -= wait
            waited += wait
            found.lateness = max(found.lateness, (arrival.time - times[0]) * _MICROSECOND)
        for place, time in (*zip(process.timing.places, spent, strict=False), (_WAITING, waited)):
            if time > 0:
                found.places[place] += time * _MICROSECOND  # type: ignore[assignment]
        return found

    for process in processes:
        samples, slowest = (
            process.timing.kept.samples,
            sorted(process.timing.kept.slowest, reverse=True),
        )
        yield RankTimes(process, *([split(process, s) for s in x] for x in (samples, slowest)))


def _clock_offsets(processes: Sequence[Process]) -> dict[Process, int]:
    """Return how far each clock is ahead of the first process's.

    Processes on one host share a clock. Between hosts, ranks that reduce their gradients together
    are taken to end their steps together.
    """
    ends = {each.step: each.ended for each in processes[0].timing.kept.samples}
    by_host: dict[str | None, int] = {}
    for process in processes:
        gaps = (s.ended - ends[s.step] for s in process.timing.kept.samples if s.step in ends)
        if (host := _host(process)) not in by_host:
            by_host[host] = int(median(gaps))
    return {process: by_host[_host(process)] for process in processes}


def _host(process: Process) -> str | None:
    return process.definition.host if process.definition else None
