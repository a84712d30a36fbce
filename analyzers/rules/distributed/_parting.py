"""Finds where and when a rank that ran fewer steps first parted from the others.

Their collectives all look alike, so the hang may come epochs after one rank fell behind.
"""

from typing import NamedTuple

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....traces.records.definitions import Site
from ...engine.rule import RawEvidence
from . import _messages
from ._decisions import Decisions, loops_around
from ._divergence import Side

_SAME_STEPS = "give every rank the same number of steps, or train under Join"
_TOGETHER = "decide together, by all-reducing the flag that this line tests"


class Parting(NamedTuple):
    """`side` did `what`. `at` is None if the trace is too old to define branches."""

    side: Side
    what: str
    at: Location | None
    evidence: list[RawEvidence]
    fix: str


def find(left: Side, training: Side) -> Parting:
    decisions = Decisions(training.representative)
    parting = (
        _skipped(left, training, decisions)
        or _shorter_epoch(left, training, decisions)
        or _left_loop(left, training, decisions)
    )
    return parting if decisions.are_recorded else parting._replace(at=None)


def _after(step: int) -> str:
    return f"after {formatting.plural(step, 'step')}"


def _at_decision(
    side: Side, what: str, sites: list[Site], last: Location, evidence: list[RawEvidence]
) -> Parting:
    at = Location((sites[0],), last.step, last.order) if sites else last
    evidence += _messages.decisions(sites, at, side.representative)
    return Parting(side, f"{what} {_after(at.step)}", at, evidence, _TOGETHER)


def _skipped(left: Side, training: Side, decisions: Decisions) -> Parting | None:
    theirs = {skip.iteration for skip in training.progress.skips}
    own = (skip.last_call for skip in left.progress.skips if skip.iteration not in theirs)
    last = next(own, None)
    if last is None or left.progress.skip_count <= training.progress.skip_count:
        return None
    usual = left.progress.backward or training.call
    sites = decisions.skipping(usual.stack if usual else (), last.stack)
    note = f"on {_messages.ranks(left)}, no backward followed this call"
    evidence = [RawEvidence(last, note, left.representative)]
    return _at_decision(left, "skipped a backward", sites, last, evidence)


def _shorter_epoch(left: Side, training: Side, decisions: Decisions) -> Parting | None:
    ours, theirs = left.progress.epoch_ends, training.progress.epoch_ends
    unequal = (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a.step != b.step)
    if (epoch := next(unequal, len(theirs))) >= len(ours):
        return None
    is_left_shorter = epoch == len(theirs) or ours[epoch].step < theirs[epoch].step
    side, end = (left, ours[epoch]) if is_left_shorter else (training, theirs[epoch])
    at = Location(end.batch.stack, end.step, end.batch.order)
    if end.is_exhausted:
        note = f"the loader of {_messages.ranks(side)} ended first, in epoch {epoch + 1:,}"
        evidence = [RawEvidence(at, note, side.representative)]
        return Parting(side, f"ran out of batches {_after(end.step)}", at, evidence, _SAME_STEPS)
    sites = [site for loop in loops_around(at.stack)[-1:] for site in decisions.exits_of(loop)]
    return _at_decision(side, "left its epoch", sites, at, [])


def _left_loop(left: Side, training: Side, decisions: Decisions) -> Parting:
    assert training.call is not None
    process, previous = left.representative, left.progress.previous or training.call
    last = Location(previous.stack, left.call.step if left.call else process.steps, previous.order)
    usual = left.progress.backward or training.call
    exit_call = None if left.call else process.ending.exit_call
    if exit_call and (sites := decisions.skipping(exit_call.stack, previous.stack)):
        return _at_decision(left, "exited", sites[::-1], last, [])
    sites = decisions.leaving(usual.stack, left.call.stack if left.call else (), previous.stack)
    parting = _at_decision(left, "left the loop", sites, last, [])
    is_header = any((s.file, s.line) in loops_around(usual.stack) for s in sites[:1])
    return parting._replace(fix=_SAME_STEPS) if is_header or not sites else parting
