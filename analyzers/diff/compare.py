"""Finds the first point at which two runs diverge.

Each rank of the good run is replayed in lockstep with the same rank of the bad run, one call at a
time. Two calls must be the same call, and must agree in every value that both runs measured there.
No attempt is made to realign the sequences after a mismatch, as a text diff would: once training
has diverged, nearly every later value differs, and only the first difference points to the cause.
Lockstep also keeps only a few calls in memory.

The earliest difference over all ranks is reported, so each later rank is replayed only up to the
step of the earliest difference so far. A gap in either trace ends the comparison of that rank, and
is reported as missing data and not as a difference.
"""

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
from .compared_call import ComparedCall, DifferenceKind, Digest, MeasurementKey
from .settings import Setting, differing_settings


class Side(NamedTuple):
    """What one run did or measured at the point of divergence, and the source line."""

    what: str
    site: Site | None = None


@dataclass(frozen=True)
class Difference:
    """The first point at which the runs diverge.

    `position` is the number of the call within its step. `after` is the last call that both runs
    made, at its line in the bad run.
    """

    kind: DifferenceKind
    message: str
    step: int
    position: int
    ranks: tuple[int, ...]
    good: Side
    bad: Side
    after: Side | None = None
    note: str | None = None

    @property
    def may_be_random(self) -> bool:
        """Whether another seed could explain it. Every `note` is about the generators."""
        is_drawn = self.kind in (DifferenceKind.DATA, DifferenceKind.WEIGHTS) and not self.step
        return is_drawn or self.note is not None


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two runs.

    If `difference` is None, the runs match for `steps` steps. `missing_data` says what could not be
    compared.
    """

    difference: Difference | None
    settings: list[Setting]
    ranks: int
    steps: int
    missing_data: list[str]


def compare(good: Trace, bad: Trace, locator: Locator, tolerance: float = 0.0) -> Comparison:
    """Compare two runs. `tolerance` is the relative error allowed in losses and gradient norms."""
    good_run, bad_run = RankProcesses(good), RankProcesses(bad)
    shared = [rank for rank in good_run.ranks if rank in bad_run.ranks]
    first = _compare_world_sizes(good_run, bad_run)
    missing_data: list[str] = []
    steps = 0
    for rank in shared if first is None else ():
        comparison = _RankComparison(
            rank, locator, tolerance, last_step=first.step if first else math.inf
        )
        first = _earlier(first, comparison.first_difference(good_run.of(rank), bad_run.of(rank)))
        missing_data += comparison.missing_data
        steps = max(steps, comparison.steps)
    for name, processes in (("good", good_run), ("bad", bad_run)):
        missing_data += [f"in the {name} run, {gap}" for gap in processes.missing_data()]
    rank_shown = first.ranks[0] if first and first.ranks else next(iter(shared), None)
    settings = differing_settings(good_run.of(rank_shown)[0], bad_run.of(rank_shown)[0])
    return Comparison(first, settings, len(shared), steps, missing_data)


def _compare_world_sizes(good_run: RankProcesses, bad_run: RankProcesses) -> Difference | None:
    if good_run.world_size == bad_run.world_size:
        return None
    good, bad = (Side(formatting.plural(run.world_size, "rank")) for run in (good_run, bad_run))
    return Difference(
        DifferenceKind.RANKS, "the runs have different numbers of ranks", 0, 0, (), good, bad
    )


def _earlier(first: Difference | None, other: Difference | None) -> Difference | None:
    """Return the earlier difference. The same difference on several ranks is merged into one."""
    if first is None or other is None:
        return first or other
    if (first.step, first.position, first.kind) == (other.step, other.position, other.kind):
        return replace(first, ranks=first.ranks + other.ranks)
    return min(first, other, key=lambda difference: (difference.step, difference.position))


class _RankComparison:
    """Compares one rank of the two runs, up to `last_step`."""

    def __init__(self, rank: int, locator: Locator, tolerance: float, last_step: float) -> None:
        self._rank = rank
        self._locator = locator
        self._tolerance = tolerance
        self._last_step = last_step
        self.steps = 0
        self.missing_data: list[str] = []

    def first_difference(
        self, good_run: list[RankProcess], bad_run: list[RankProcess]
    ) -> Difference | None:
        """Compare the rank's processes in order. A rank that was restarted has several."""
        for good, bad in zip(good_run, bad_run, strict=False):
            if found := self._compare_processes(
                CallSequence(good, self._locator), CallSequence(bad, self._locator)
            ):
                return found
        if len(good_run) == len(bad_run) or self.missing_data:
            return None
        a, b = (
            Side(formatting.plural(len(side), "process", "processes"))
            for side in (good_run, bad_run)
        )
        message = "the rank was started a different number of times"
        return Difference(DifferenceKind.RANKS, message, self.steps, 0, (self._rank,), a, b)

    def _compare_processes(
        self, good_run: CallSequence, bad_run: CallSequence
    ) -> Difference | None:
        previous: ComparedCall | None = None
        note: str | None = None
        step = position = 0
        pairs = zip(good_run, bad_run, strict=False)
        for good, bad in pairs:
            if (now := min(good.at.step, bad.at.step)) > step:
                step, position = now, 0
            self.steps, position = step, position + 1
            if step > self._last_step:
                return None
            note = note or _rng_note(good, bad)
            if found := self._compare_calls(good, bad, good_run, bad_run):
                kind, message, a, b = found
                if note is None and good.key == bad.key:
                    note = _rng_note_in_rest_of_step(pairs, step)
                after = None
                if good.key != bad.key and previous is not None and previous.at.stack:
                    after = _side(previous.label, previous.at, bad_run)
                return Difference(kind, message, step, position, (self._rank,), a, b, after, note)
            previous = bad
        # A sequence may have read ahead into a gap that the comparison never reached, so gaps count
        # only if the comparison stopped before the processes ended.
        if previous is None or previous.kind is not DifferenceKind.ENDING:
            self.missing_data += [
                f"rank {self._rank} is compared only up to step {step}: in the {name} run, {why}"
                for name, why in (
                    ("good", good_run.truncation_reason),
                    ("bad", bad_run.truncation_reason),
                )
                if why
            ]
        return None

    def _compare_calls(
        self, good: ComparedCall, bad: ComparedCall, good_run: CallSequence, bad_run: CallSequence
    ) -> tuple[DifferenceKind, str, Side, Side] | None:
        """Return the kind, message and sides of the first difference between two calls."""
        if good.key != bad.key:
            kind, message = DifferenceKind.CALLS, "the runs make different calls"
            names = good.label, bad.label
            if DifferenceKind.ENDING in (good.kind, bad.kind):
                kind, message = DifferenceKind.ENDING, "the runs end differently"
            elif good.label == bad.label:
                message = "the runs make the same call on different objects"
                if good.target:
                    names = f"{good.label} on {good.target}", f"{bad.label} on {bad.target}"
            return (
                kind,
                message,
                _side(names[0], good.at, good_run),
                _side(names[1], bad.at, bad_run),
            )
        unequal = [
            measured
            for measured, (value, _) in good.measurements.items()
            if measured in bad.measurements
            and not self._agree(measured, value, bad.measurements[measured][0])
        ]
        if not unequal:
            return None
        measured = unequal[0]
        message = f"the runs differ in {measured.name}"
        if measured.part is not None:
            others = sum(other.name == measured.name for other in unequal) - 1
            message += f": {measured.part}" + (f" and {others:,} more" if others else "")
        (a, a_at), (b, b_at) = good.measurements[measured], bad.measurements[measured]
        return (
            measured.kind,
            message,
            _side(_format_value(a), a_at, good_run),
            _side(_format_value(b), b_at, bad_run),
        )

    def _agree(self, measured: MeasurementKey, good: object, bad: object) -> bool:
        if isinstance(good, float) and isinstance(bad, float):
            is_computed = measured.kind in (DifferenceKind.LOSS, DifferenceKind.GRADIENTS)
            is_close = math.isclose(good, bad, rel_tol=self._tolerance if is_computed else 0)
            return is_close or (math.isnan(good) and math.isnan(bad))
        # A digest cannot say by how much weights differ, so any tolerance accepts them.
        return good == bad or (measured.kind is DifferenceKind.WEIGHTS and self._tolerance > 0)


def _rng_note(good: ComparedCall, bad: ComparedCall) -> str | None:
    ours, theirs = good.rng_state, bad.rng_state
    if ours is None or theirs is None:
        return None
    if ours.torch != theirs.torch:
        whose = "torch's"
    elif ours.device and theirs.device and ours.device != theirs.device:
        whose = "the device's"
    else:
        return None
    return (
        f"{whose} random generator was in different states in step {good.at.step}: the seeds "
        "differ, or one run drew more random numbers"
    )


def _rng_note_in_rest_of_step(
    pairs: Iterator[tuple[ComparedCall, ComparedCall]], step: int
) -> str | None:
    """Look ahead for differing generator states, which are sampled after a step's batch."""
    for good, bad in pairs:
        if good.key != bad.key or good.at.step > step:
            break
        if note := _rng_note(good, bad):
            return note
    return None


def _side(what: str, at: Location, sequence: CallSequence) -> Side:
    return Side(what, sequence.call_labels.site(at))


def _format_value(value: object) -> str:
    return f"digest {value.value:08x}" if isinstance(value, Digest) else str(value)
