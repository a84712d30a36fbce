"""Decides which ranks, and which line, to blame for a divergence.

A divergence is symmetric: it shows only that two sides did different things. The majority is no
guide with two ranks, and the rank that timed out is usually the innocent one. But the finding has
to point at one line, so this module looks at what each side was doing.

If one side is still in a training step while the other has left its loop, no single call is wrong:
the ranks ran different numbers of steps, which `distributed/uneven-steps` reports. Any other
divergence is a `distributed/collective-mismatch`, and `culprit` picks its line.
"""

from typing import NamedTuple

from ....replayer.state.calls import Call, Location
from ....traces.records import events
from ....traces.records.definitions import Site
from ...engine import endings
from ._decisions import Decisions, loops_around, user_sites
from ._divergence import Divergence, Side
from ._progress import Progress


class UnevenSides(NamedTuple):
    left_loop: Side
    still_training: Side


class _Suspicion(NamedTuple):
    """The signs that a side made the faulty call, strongest first. The highest tuple is blamed."""

    # All ranks issue the collectives of a training step, so an extra call lies outside the step.
    is_outside_step: bool
    # Another side never issued a collective through these lines, as with `if rank == 0:`.
    has_unshared_line: bool
    # The fewer the ranks on a side, the likelier it is the faulty one.
    negated_size: int
    # The call is in a loop that another side is not in.
    is_in_extra_loop: bool
    # All else being equal, a rank at a barrier is only waiting for the others.
    is_not_barrier: bool


def uneven_sides(divergence: Divergence) -> UnevenSides | None:
    """Return the two sides if one is still training while the other has left its loop."""
    if len(divergence.sides) != 2:
        return None
    for training, other in (divergence.sides, divergence.sides[::-1]):
        if training.progress.is_training and not other.progress.is_training:
            return UnevenSides(other, training) if _has_left_loop(other, training) else None
    return None


def culprit(divergence: Divergence) -> tuple[Side, Location]:
    """Return the side to blame, and the line that the finding should point at.

    The first of these that exists is chosen:

    1. An exception that a side was handling when it issued its collective. A barrier in a
       `finally` block is only a symptom.
    2. The line at which a side that never arrived is blocked, if all the other ranks agree, and
       unless it has passed their call by.
    3. The collective of the most suspicious side.
    """
    present, absent = divergence.present, divergence.absent
    for side in present:
        if side.call is not None and side.call.handling is not None:
            return side, side.call.handling
    if absent is not None and len(present) == 1:
        ending = absent.representative.ending
        location = None if endings.finished(ending) else endings.blocked_at(ending)
        if location is not None and not _has_passed_by(absent, present[0]):
            return absent, location
    side = max(present, key=lambda side: _suspicion(side, present))
    assert side.call is not None
    return side, side.call


def _has_passed_by(absent: Side, present: Side) -> bool:
    """Return whether a side skipped a collective, and waits for its peers at a later one."""
    last = absent.representative.ending.last_seen
    if not (isinstance(last, Call) and isinstance(last.event, events.Collective)):
        return False
    is_in_later_step = Progress(last).is_training and not present.progress.is_training
    return is_in_later_step or bool(skipping_branches(present, absent, only_jumps=True))


def skipping_branches(side: Side, other: Side, only_jumps: bool = False) -> list[Site]:
    """Return the branches by which `other` can have skipped a collective that it should issue.

    One that it has never issued is rather an extra call of `side`, unless nothing but a jump
    stands in its way.
    """
    call, previous = side.call, other.progress.previous
    if call is None or call.handling is not None:
        return []
    if other.call is not None and user_sites(other.call.stack) == _user_sites(side):
        return []
    decisions, since = Decisions(side.representative), previous.stack if previous else ()
    every, jumps = (decisions.skipping(call.stack, since, flag) for flag in (False, True))
    if _is_known_to(side, other):
        return jumps if only_jumps else every
    return jumps if jumps == every else []


def _suspicion(side: Side, present: list[Side]) -> _Suspicion:
    others = [other for other in present if other is not side]
    return _Suspicion(
        is_outside_step=not side.progress.is_training,
        has_unshared_line=not all(_is_known_to(side, other) for other in others),
        negated_size=-len(side.processes),
        is_in_extra_loop=any(_is_in_extra_loop(side, other) for other in others),
        is_not_barrier=not _is_barrier(side),
    )


def _has_left_loop(side: Side, training: Side) -> bool:
    """Return whether `side` has left the training loop, rather than made an extra call in it."""
    if side.call is None:
        return endings.finished(side.representative.ending)
    if side.call.handling is not None:
        return False
    epoch, training_epoch = side.progress.epoch, training.progress.epoch
    if epoch is not None and training_epoch is not None:
        if training_epoch > epoch:
            # Both ended the epoch. A call inside the loop over epochs is merely an extra one.
            return not _loop_over_epochs(training) <= _enclosing_loops(side)
        return side.progress.is_loader_exhausted or _is_in_extra_loop(training, side)
    # With no loader to go by, the call must look like one that every rank is meant to reach.
    is_after_all_loops = not any(site.loops for site in _user_sites(side))
    is_for_all_ranks = _is_known_to(side, training) or is_after_all_loops or _is_barrier(side)
    return is_for_all_ranks and _is_in_extra_loop(training, side)


def _loop_over_epochs(training: Side) -> set[tuple[str, int]]:
    """Return the loop around the one over batches or, if there is only one loop, that one."""
    ends, around_call = training.progress.epoch_ends, _enclosing_loops(training)
    loops = [
        loop for end in ends[-1:] for loop in loops_around(end.batch.stack) if loop in around_call
    ]
    return set(loops[-2:][:1])


def _is_barrier(side: Side) -> bool:
    return side.call is not None and "barrier" in side.call.event.operation


def _is_known_to(side: Side, other: Side) -> bool:
    """Return whether `other` has at some time issued collectives through the lines of `side`."""
    lines = {(site.file, site.line) for site in _user_sites(side)}
    return lines <= other.representative.collectives.lines


def _is_in_extra_loop(side: Side, other: Side) -> bool:
    """Return whether the call of `side` is inside a loop that the call of `other` is not in."""
    return not _enclosing_loops(side) <= _enclosing_loops(other)


def _enclosing_loops(side: Side) -> set[tuple[str, int]]:
    return set(loops_around(side.call.stack)) if side.call else set()


def _user_sites(side: Side) -> list[Site]:
    return user_sites(side.call.stack) if side.call else []
