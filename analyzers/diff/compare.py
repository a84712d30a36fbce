"""Finds the first place at which two runs part ways. Each pair of ranks is read in lockstep."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...replayer import formatting
from ...replayer.engine.ranks import RankProcess, RankProcesses
from ...replayer.locations import Locator
from ...replayer.state.calls import Location
from ...traces.records.definitions import Site
from ...traces.sources.trace import Trace
from .call_sequence import CallSequence
from .compared_call import ComparedCall, DifferenceKind, Digest, Subject
from .settings import Setting, differing_settings


class Side(NamedTuple):
    """What one run did or had there."""

    what: str
    site: Site | None = None


@dataclass(frozen=True)
class Difference:
    """`after` is the last thing that both did, at the bad run's line. `position` counts those."""

    kind: DifferenceKind
    message: str
    step: int
    position: int
    ranks: tuple[int, ...]
    good: Side
    bad: Side
    after: Side | None = None
    note: str | None = None


@dataclass(frozen=True)
class Comparison:
    """With no `difference`, `steps` matched. `losses` say what could not be compared."""

    difference: Difference | None
    settings: list[Setting]
    ranks: int
    steps: int
    missing_data: list[str]


def compare(good: Trace, bad: Trace, locator: Locator, tolerance: float = 0.0) -> Comparison:
    ours, theirs = RankProcesses(good), RankProcesses(bad)
    shared = [rank for rank in ours.ranks if rank in theirs.ranks]
    first = _in_world_size(ours, theirs)
    losses: list[str] = []
    steps = 0
    for rank in shared if first is None else ():
        walk = _Walk(rank, locator, tolerance, until=first.step if first else math.inf)
        first = _earlier(first, walk.through(ours.of(rank), theirs.of(rank)))
        losses += walk.losses
        steps = max(steps, walk.steps)
    for name, trainers in (("good", ours), ("bad", theirs)):
        losses += [f"in the {name} run, {loss}" for loss in trainers.missing_data()]
    rank_shown = first.ranks[0] if first and first.ranks else next(iter(shared), None)
    settings = differing_settings(ours.of(rank_shown)[0], theirs.of(rank_shown)[0])
    return Comparison(first, settings, len(shared), steps, losses)


def _in_world_size(ours: RankProcesses, theirs: RankProcesses) -> Difference | None:
    if ours.world_size == theirs.world_size:
        return None
    good, bad = (Side(formatting.plural(it.world_size, "rank")) for it in (ours, theirs))
    return Difference(
        DifferenceKind.RANKS, "the runs have different numbers of ranks", 0, 0, (), good, bad
    )


def _earlier(first: Difference | None, other: Difference | None) -> Difference | None:
    if first is None or other is None:
        return first or other
    if (first.step, first.position, first.kind) == (other.step, other.position, other.kind):
        return replace(first, ranks=first.ranks + other.ranks)
    return min(first, other, key=lambda difference: (difference.step, difference.position))


class _Walk:
    """One rank of both runs, no further than step `until`."""

    def __init__(self, rank: int, locator: Locator, tolerance: float, until: float) -> None:
        self._rank = rank
        self._locator = locator
        self._tolerance = tolerance
        self._until = until
        self.steps = 0
        self.losses: list[str] = []

    def through(self, ours: list[RankProcess], theirs: list[RankProcess]) -> Difference | None:
        for good, bad in zip(ours, theirs, strict=False):
            if found := self._pair(
                CallSequence(good, self._locator), CallSequence(bad, self._locator)
            ):
                return found
        if len(ours) == len(theirs) or self.losses:
            return None
        a, b = (Side(formatting.plural(len(it), "process", "processes")) for it in (ours, theirs))
        message = "the rank was started a different number of times"
        return Difference(DifferenceKind.RANKS, message, self.steps, 0, (self._rank,), a, b)

    def _pair(self, ours: CallSequence, theirs: CallSequence) -> Difference | None:
        previous: ComparedCall | None = None
        note: str | None = None
        step = position = 0
        pairs = zip(ours, theirs, strict=False)
        for good, bad in pairs:
            if (now := min(good.at.step, bad.at.step)) > step:
                step, position = now, 0
            self.steps, position = step, position + 1
            if step > self._until:
                return None
            note = note or _on_generators(good, bad)
            if found := self._in_act(good, bad, ours, theirs):
                kind, message, a, b = found
                if note is None and good.key == bad.key:
                    note = _on_generators_later(pairs, step)
                is_call = good.key != bad.key and previous is not None and previous.at.stack
                after = _side(previous.what, previous.at, theirs) if previous and is_call else None
                return Difference(kind, message, step, position, (self._rank,), a, b, after, note)
            previous = bad
        # One of them may have read ahead into a gap that the comparison never reached.
        if previous is None or previous.kind is not DifferenceKind.ENDING:
            self.losses += [
                f"rank {self._rank} is compared only up to step {step}: in the {name} run, {why}"
                for name, why in (("good", ours.blind), ("bad", theirs.blind))
                if why
            ]
        return None

    def _in_act(
        self, good: ComparedCall, bad: ComparedCall, ours: CallSequence, theirs: CallSequence
    ) -> tuple[DifferenceKind, str, Side, Side] | None:
        if good.key != bad.key:
            kind, message = DifferenceKind.CALLS, "the runs make different calls"
            names = good.what, bad.what
            if DifferenceKind.ENDING in (good.kind, bad.kind):
                kind, message = DifferenceKind.ENDING, "the runs end differently"
            elif good.what == bad.what:
                message = "the runs make the same call on different objects"
                if good.target:
                    names = f"{good.what} on {good.target}", f"{bad.what} on {bad.target}"
            return kind, message, _side(names[0], good.at, ours), _side(names[1], bad.at, theirs)
        unequal = [
            subject
            for subject, (value, _) in good.readings.items()
            if subject in bad.readings and not self._agree(subject, value, bad.readings[subject][0])
        ]
        if not unequal:
            return None
        subject = unequal[0]
        message = f"the runs differ in {subject.name}"
        if subject.part is not None:
            others = sum(other.name == subject.name for other in unequal) - 1
            message += f": {subject.part}" + (f" and {others:,} more" if others else "")
        (a, a_at), (b, b_at) = good.readings[subject], bad.readings[subject]
        return subject.kind, message, _side(_shown(a), a_at, ours), _side(_shown(b), b_at, theirs)

    def _agree(self, subject: Subject, good: object, bad: object) -> bool:
        if isinstance(good, float) and isinstance(bad, float):
            is_computed = subject.kind in (DifferenceKind.LOSS, DifferenceKind.GRADIENTS)
            is_close = math.isclose(good, bad, rel_tol=self._tolerance if is_computed else 0)
            return is_close or (math.isnan(good) and math.isnan(bad))
        # A digest cannot say by how much weights differ.
        return good == bad or (subject.kind is DifferenceKind.WEIGHTS and self._tolerance > 0)


def _on_generators(good: ComparedCall, bad: ComparedCall) -> str | None:
    if None in (good.generator, bad.generator) or good.generator == bad.generator:
        return None
    return (
        f"torch's random generator was in different states in step {good.at.step}: the seeds "
        "differ, or one run drew more from it"
    )


def _on_generators_later(
    pairs: Iterator[tuple[ComparedCall, ComparedCall]], step: int
) -> str | None:
    """A step's batch is drawn before its generator is sampled."""
    for good, bad in pairs:
        if good.key != bad.key or good.at.step > step:
            break
        if note := _on_generators(good, bad):
            return note
    return None


def _side(what: str, at: Location, acts: CallSequence) -> Side:
    return Side(what, acts.words.site(at))


def _shown(value: object) -> str:
    return f"digest {value.value:08x}" if isinstance(value, Digest) else str(value)
