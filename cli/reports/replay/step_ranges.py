"""Numbers a timeline's steps, and refers each to the first that made the same calls."""

from collections.abc import Iterator
from typing import NamedTuple

from ....replayer.timeline.entries import Calls, Step, Steps, Timeline
from ....replayer.timeline.folding import Omitted, Repeat, span_of


class Stretch(NamedTuple):
    """Steps with their own `calls`, the `same_as` an earlier one, or `times` a `cycle`.

    One with none of these was left out.
    """

    first: int
    last: int
    calls: "Calls | None" = None
    same_as: int | None = None
    times: int = 1
    cycle: tuple["Stretch", ...] = ()


def stretches(timeline: Timeline) -> list[Stretch]:
    return list(_number(timeline.steps, timeline.first, {}))


def _number(pieces: Steps, first: int, shown: dict[Step, int]) -> Iterator[Stretch]:
    for piece in pieces:
        last = first + piece.span - 1
        body = piece.body if isinstance(piece, Repeat) else (piece,)
        if isinstance(piece, Omitted):
            yield Stretch(first, last)
        elif len(body) == 1 and isinstance(step := body[0], Step):
            if step not in shown:
                shown[step] = first
                yield Stretch(first, first + step.span - 1, calls=step.calls)
                first += step.span
            if first <= last:
                yield Stretch(first, last, same_as=shown[step])
        else:
            times = piece.span // span_of(body)
            yield Stretch(first, last, times=times, cycle=tuple(_number(body, first, shown)))
        first = last + 1
