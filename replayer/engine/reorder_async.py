"""Moves values that a device delivered late back to where the job produced them.

Reading a CUDA tensor at once would synchronize the device and slow the job. So the recorder starts
an asynchronous copy, and writes a `Placeholder` with a ticket number. The `Scalar` or `Values`
event with that ticket follows when the copy is done, often several steps later. Applied in file
order, a loss would belong to the wrong backward, and a weight sample to the wrong step.

So from the first unanswered placeholder on, events are buffered. When its value arrives, the value
takes the placeholder's position and time, and the buffer drains up to the next unanswered one. A
placeholder whose value never comes, as after a crash, is dropped. So is a value whose placeholder
was lost. The rest of the replayer can then treat CPU and CUDA traces alike.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from ...traces.records.events import Placeholder, Scalar, Values
from ...traces.records.kinds import Record

# Bounds the buffer: a value that has not arrived this many events later is given up on.
_MAX_BUFFERED_EVENTS = 100_000

_TICKETED_TYPES = frozenset({Placeholder, Scalar, Values})

_Timed = tuple[int, Record]


def in_order(stream: Iterable[_Timed]) -> Iterator[_Timed]:
    """Yield the events of a stream, with each placeholder replaced by its value."""
    buffer: deque[_Timed] = deque()
    arrived: dict[int, Record | None] = {}  # by ticket, for each buffered placeholder

    def release(may_wait: bool) -> Iterator[_Timed]:
        while buffer:
            time, event = buffer[0]
            if not isinstance(event, Placeholder):
                yield buffer.popleft()
                continue
            if (
                may_wait
                and arrived.get(event.ticket) is None
                and len(buffer) < _MAX_BUFFERED_EVENTS
            ):
                return
            buffer.popleft()
            if (value := arrived.pop(event.ticket, None)) is not None:
                yield time, value

    for timed in stream:
        event = timed[1]
        if not buffer and type(event) not in _TICKETED_TYPES:
            yield timed
            continue
        if isinstance(event, (Scalar, Values)) and event.ticket:
            if event.ticket in arrived:
                arrived[event.ticket] = event
        elif isinstance(event, Placeholder):
            arrived[event.ticket] = None
            buffer.append(timed)
        elif buffer:
            buffer.append(timed)
        else:
            yield timed
            continue
        yield from release(may_wait=True)
    yield from release(may_wait=False)
