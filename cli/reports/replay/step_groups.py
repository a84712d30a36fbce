"""Numbers the steps of a folded timeline, and links each to the first step with the same calls."""

from collections.abc import Iterator
from typing import NamedTuple

from ....replayer.timeline.entries import Calls, Step, Steps, Timeline
from ....replayer.timeline.repeats import Omitted, Repeat, span_of


class StepGroup(NamedTuple):
    """The consecutive steps from `first` to `last`, described in one of four ways.

    They list their own `calls`, or are the `same_as` an earlier step, or repeat a `cycle` several
    `times`. If none of these is set, the steps are omitted.
    """

    first: int
    last: int
    calls: "Calls | None" = None
    same_as: int | None = None
    times: int = 1
    cycle: tuple["StepGroup", ...] = ()


def step_groups(timeline: Timeline) -> list[StepGroup]:
    return list(_group(timeline.steps, timeline.first, {}))


def _group(pieces: Steps, first: int, first_seen: dict[Step, int]) -> Iterator[StepGroup]:
    for piece in pieces:
        last = first + piece.span - 1
        body = piece.body if isinstance(piece, Repeat) else (piece,)
        if isinstance(piece, Omitted):
            yield StepGroup(first, last)
        elif len(body) == 1 and isinstance(step := body[0], Step):
            if step not in first_seen:
                first_seen[step] = first
                yield StepGroup(first, first + step.span - 1, calls=step.calls)
                first += step.span
            if first <= last:
                yield StepGroup(first, last, same_as=first_seen[step])
        else:
            times = piece.span // span_of(body)
            yield StepGroup(first, last, times=times, cycle=tuple(_group(body, first, first_seen)))
        first = last + 1
