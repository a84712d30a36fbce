"""The findings as the page shows them: each piece of evidence once, and tied to its call."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....analyzers.engine.findings import Evidence, Finding
from ....replayer.overview.anchors import Anchor, Target, anchor
from ....replayer.overview.overview import Focus, Overview
from ....replayer.state.calls import Failure

# The timeline keeps the times of this many of the steps that the findings mention, on their ranks.
_MAX_STEPS_IN_FOCUS = 160

# For comparison it keeps the first of those on every rank, up to this many in all.
_MAX_STEPS_OF_ALL_RANKS = 3_000


class Moment(NamedTuple):
    """A step as the page numbers it, with its span if the timeline has one."""

    step: int
    anchor: Anchor | None

    @property
    def label(self) -> str:
        is_late = self.anchor is not None and self.anchor.is_after_update
        return f"step {self.step:,}{', after its update' * is_late}"


class ShownFinding(NamedTuple):
    """`failure` is the exception that it ended the job with, if any."""

    finding: Finding
    rank: int
    moment: Moment
    evidence: list[tuple[Evidence, Moment]]
    failure: Failure | None


def focus(findings: Sequence[Finding], ranks: int) -> Focus:
    targets = [_target(finding) for finding in findings]
    targets = [
        t for f, own in zip(findings, targets, strict=True) for t in (own, *map(_of, f.evidence))
    ]
    steps: dict[int | None, set[int]] = defaultdict(set)
    for rank, step in list(dict.fromkeys((t.rank, t.step) for t in targets))[:_MAX_STEPS_IN_FOCUS]:
        steps[rank] |= {step - 1, step}
    shared = dict.fromkeys(step for t in targets for step in (t.step, t.step - 1, t.step + 1))
    room = min(_MAX_STEPS_IN_FOCUS // 4, _MAX_STEPS_OF_ALL_RANKS // max(1, ranks))
    steps[None] = set(list(shared)[:room])
    main_ranks = [_main_rank(finding) for finding in findings]
    lines = {(t.site.file, t.site.line) for t in targets}
    return Focus([*main_ranks, *(t.rank for t in targets)], lines, steps)


def show(findings: Sequence[Finding], overview: Overview) -> list[ShownFinding]:
    def moment(target: Target) -> Moment:
        found = anchor(overview, target)
        return Moment(found.step if found else target.step, found)

    return [
        ShownFinding(
            finding,
            _main_rank(finding),
            moment(_target(finding)),
            [(each, moment(_of(each))) for each in _distinct_evidence(finding)],
            _failure(finding, overview),
        )
        for finding in findings
    ]


def _distinct_evidence(finding: Finding) -> list[Evidence]:
    """Leave out what the heading says already, of the same line."""
    return [
        each
        for each in dict.fromkeys(finding.evidence)
        if each.site != finding.location or each.note not in finding.message
    ]


def _of(evidence: Evidence) -> Target:
    return Target(evidence.site, evidence.rank, evidence.step, evidence.event_id)


def _target(finding: Finding) -> Target:
    return Target(finding.location, _main_rank(finding), finding.step, finding.event_id)


def _main_rank(finding: Finding) -> int:
    """Return the rank whose evidence is on the finding's line, or else the first affected rank."""
    line, ranks = (finding.location.file, finding.location.line), set(finding.ranks)
    own = [evidence for evidence in finding.evidence if evidence.rank in ranks]
    at_line = [evidence for evidence in own if (evidence.site.file, evidence.site.line) == line]
    return next(iter([evidence.rank for evidence in at_line or own] or finding.ranks), 0)


def _failure(finding: Finding, overview: Overview) -> Failure | None:
    ranks = set(finding.ranks) if finding.fatal else ()
    failures = (lane.process.ending.failure for lane in overview.lanes if lane.rank in ranks)
    return min(filter(None, failures), key=lambda failure: failure.time, default=None)
