"""Finds the span that a finding or a piece of evidence refers to, or adds a mark for it."""

from typing import NamedTuple

from ...traces.records.definitions import Site
from ..engine.run import EventId
from .overview import Lane, Overview
from .spans import Kind, Outcome, Phase, Span
from .step_log import LoggedStep


class Target(NamedTuple):
    """A line at a step of a rank, and its event if that is known."""

    site: Site
    rank: int
    step: int
    event: EventId | None


class Anchor(NamedTuple):
    """`is_after_update` means that the target's own step is the next one."""

    lane: Lane
    step: int
    span: Span
    is_after_update: bool


def anchor(overview: Overview, target: Target) -> Anchor | None:
    """Return None only if no lane has the target's step."""
    lanes = [lane for lane in reversed(overview.lanes) if lane.rank == target.rank]
    # The event may be a loader worker's, or that of another rank with the same finding.
    order = target.event.order if target.event else 0
    own = [lane for lane in lanes if lane.process.event_id(order) == target.event]
    order *= bool(own)
    near = [
        Anchor(lane, step.number, span, step.number < target.step)
        for lane in own or lanes
        for number in (target.step, target.step - 1)
        if (step := lane.steps.get(number)) is not None
        for span in _spans_with_number(step, target.step)
    ]

    def is_at_line(each: Anchor) -> bool:
        _, _, site, outcome = overview.kinds.all[each.span.kind]
        if site is None or (site.file, site.line) != (target.site.file, target.site.line):
            return False
        # A line may hold several calls.
        is_the_call = site.column == target.site.column or each.span.order == order
        return is_the_call and outcome is not Outcome.WAIT

    def distance(each: Anchor) -> tuple[int, bool, int]:
        return abs(each.span.order - order), each.span.order > order, each.span.depth

    if at_line := list(filter(is_at_line, near)):
        return min(at_line, key=distance)
    near = [each for each in near if not each.is_after_update or order] or near
    before = [each for each in near if each.span.order <= order]
    if (neighbour := min(before or near, key=distance, default=None)) is None:
        return None
    # The line made no recorded call, so it is marked beside the call that came before it.
    time = neighbour.span.end if before else neighbour.span.start
    site = target.site._replace(id=0)
    name = "this line" if order else "this line, at some time in the step"
    kind = overview.kinds.number(Kind(name, Phase.OTHER, site, Outcome.MARK))
    mark = Span(kind, 0, time, time, neighbour.span.order)
    step = neighbour.lane.steps[neighbour.step]
    neighbour.lane.steps[step.number] = step._replace(spans=[*step.spans, *mark])
    return neighbour._replace(span=mark)


def _spans_with_number(step: LoggedStep, number: int) -> list[Span]:
    """Return those of a step's spans that began while the replay's step had this number."""
    spans = step.calls()
    own = [s for s in spans if step.number + (0 < step.updated < s.order) == number]
    # The process may have ended right after its last update.
    return own or (spans[-1:] if step.number < number else [])
