"""Moves values that a device delivered late back to where the job produced them.

Reading a CUDA tensor at once would synchronize the device and slow the job. So the recorder starts
an asynchronous copy, and writes a `Placeholder` with a ticket number. The events with that ticket
follow when the copy is done, often several steps later. Applied in file order, a loss would belong
to the wrong backward, and a weight sample to the wrong step.

So from the first unanswered placeholder on, events are buffered. When its values arrive, they take
the placeholder's position and time, and the buffer drains up to the next unanswered one. A
placeholder whose value never comes, as after a crash, stays. A value whose placeholder was lost
is dropped. The rest of the replayer can then treat CPU and CUDA traces alike.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from ...traces.records.events import LearningRates, Placeholder, Scalar, Values
from ...traces.records.kinds import Record

# Bounds the buffer: a value that has not arrived this many events later is given up on.
_MAX_BUFFERED_EVENTS = 100_000

_TICKETED_TYPES = frozenset({Placeholder, Scalar, Values, LearningRates})

_Timed = tuple[int, Record]


class Reorderer:
    """Takes a stream in parts, and puts each answered placeholder's values in its place."""

    def __init__(self) -> None:
        self._buffer: deque[_Timed] = deque()
        self._arrived: dict[int, list[Record]] = {}  # by ticket, for each buffered placeholder

    def add(self, stream: Iterable[_Timed]) -> Iterator[_Timed]:
        buffer, arrived = self._buffer, self._arrived
        for timed in stream:
            event = timed[1]
            if not buffer and type(event) not in _TICKETED_TYPES:
                yield timed
            elif isinstance(event, Scalar | Values | LearningRates) and event.ticket:
                # Nothing is released yet, since more may follow under the same ticket.
                arrived.get(event.ticket, []).append(event)
            elif buffer or isinstance(event, Placeholder):
                if isinstance(event, Placeholder):
                    arrived[event.ticket] = []
                buffer.append(timed)
                yield from self.release(may_wait=True)
            else:
                yield timed

    def release(self, may_wait: bool = False) -> Iterator[_Timed]:
        buffer, arrived = self._buffer, self._arrived
        while buffer:
            time, event = buffer[0]
            if not isinstance(event, Placeholder):
                yield buffer.popleft()
                continue
            if may_wait and not arrived.get(event.ticket) and len(buffer) < _MAX_BUFFERED_EVENTS:
                return
            buffer.popleft()
            for value in arrived.pop(event.ticket, None) or [event]:
                yield time, value


def in_order(stream: Iterable[_Timed]) -> Iterator[_Timed]:
    """Reorder a whole stream."""
    reorderer = Reorderer()
    return chain(reorderer.add(stream), reorderer.release())


def without_placeholders(stream: Iterable[_Timed]) -> Iterator[_Timed]:
    """Like `in_order`, for a reader that wants only what happened."""
    return (timed for timed in in_order(stream) if type(timed[1]) is not Placeholder)
