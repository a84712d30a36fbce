"""Puts the values that a device delivered late back where they were asked for."""

from collections import deque
from collections.abc import Iterable, Iterator

from ...traces.records.events import Placeholder, Scalar, Values
from ...traces.records.kinds import Record

# A reading that has not arrived this many events later is given up on.
_LOOKAHEAD = 100_000

_READINGS = frozenset({Placeholder, Scalar, Values})

_Timed = tuple[int, Record]


def in_order(stream: Iterable[_Timed]) -> Iterator[_Timed]:
    held: deque[_Timed] = deque()
    arrived: dict[int, Record | None] = {}  # for each placeholder that is held

    def release(waiting: bool) -> Iterator[_Timed]:
        while held:
            time, event = held[0]
            if not isinstance(event, Placeholder):
                yield held.popleft()
                continue
            if waiting and arrived.get(event.ticket) is None and len(held) < _LOOKAHEAD:
                return
            held.popleft()
            if (reading := arrived.pop(event.ticket, None)) is not None:
                yield time, reading

    for timed in stream:
        event = timed[1]
        if not held and type(event) not in _READINGS:
            yield timed
            continue
        if isinstance(event, (Scalar, Values)) and event.ticket:
            if event.ticket in arrived:
                arrived[event.ticket] = event
        elif isinstance(event, Placeholder):
            arrived[event.ticket] = None
            held.append(timed)
        elif held:
            held.append(timed)
        else:
            yield timed
            continue
        yield from release(waiting=True)
    yield from release(waiting=False)
