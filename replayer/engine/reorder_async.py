"""Moves values that a device delivered late back to where the job produced them.

Reading a CUDA tensor at once would synchronize the device and slow the job. So the recorder starts
an asynchronous copy, and writes a `Placeholder` with a ticket number. The events with that ticket
follow when the copy is done, often several steps later. Applied in file order, a loss would belong
to the wrong backward, and a weight sample to the wrong step.

So from the first unanswered placeholder on, events are held back. When its values arrive, they take
the placeholder's position and time. A placeholder whose value never comes, as after a crash, stays.
A value whose placeholder was lost is dropped. The rest of the replayer can then treat CPU and CUDA
traces alike.
"""

from collections.abc import Iterator
from itertools import chain, compress, count

from ...traces.format.block import Block, Timed
from ...traces.format.reader import Position, Stream
from ...traces.records.events import Gap, LearningRates, Placeholder, Scalar, Values
from ...traces.records.kinds import Record

# Bounds what is held back: a value that has not arrived this many events later is given up on.
_MAX_HELD_EVENTS = 100_000

_TICKETED_TYPES = frozenset({Placeholder, Scalar, Values, LearningRates})


class Reorderer:
    """Takes a stream in blocks, and puts each answered placeholder's values in its place."""

    def __init__(self, kinds: set[type]) -> None:
        """`kinds` grows to hold the types of all the events that are added."""
        self._kinds, self._held = kinds, Block.of(())

    def add(self, block: Block, is_last: bool = False) -> Block:
        """Return the events that are now settled."""
        if self._kinds.isdisjoint((Placeholder, Gap)):  # a gap may have held placeholders
            return block
        self._held.extend(block)
        block = self._held
        answers, late = _match(block)
        stop = len(block) if is_last else _settled(block, answers, late)
        self._held = block[stop:]
        return _answered(block[:stop], answers, late)


def _match(block: Block) -> tuple[dict[int, list[Record]], dict[int, int | None]]:
    """Return the values for each placeholder, and the placeholder of each value, by position."""
    answers: dict[int, list[Record]] = {}
    late: dict[int, int | None] = {}
    by_ticket: dict[int, int] = {}
    records = block.records
    for position in compress(count(), map(_TICKETED_TYPES.__contains__, block.kinds)):
        record = records[position]
        if type(record) is Placeholder:
            by_ticket[record.ticket], answers[position] = position, []
        elif record.ticket:
            late[position] = placeholder = by_ticket.get(record.ticket)
            if placeholder is not None:
                answers[placeholder].append(record)
    return answers, late


def _settled(block: Block, answers: dict[int, list[Record]], late: dict[int, int | None]) -> int:
    """Return the position of the first placeholder for which a value may yet come."""
    waiting = [position for position, values in answers.items() if not values]
    if (last := late.get(len(block) - 1)) is not None:
        waiting.append(last)  # more may follow under the same ticket
    return min((p for p in waiting if len(block) - p < _MAX_HELD_EVENTS), default=len(block))


def _answered(block: Block, answers: dict[int, list[Record]], late: dict[int, int | None]) -> Block:
    times, records, kept = block.times, block.records, bytearray([True]) * len(block)
    for position in late:
        if position < len(kept):
            kept[position] = False
    # From the end, so that an insertion moves no position that is still needed.
    for position, values in reversed(answers.items()):
        if len(values) == 1 and position < len(kept):
            records[position] = values[0]
        elif values and position < len(kept):
            records[position : position + 1] = values
            times[position:position] = [times[position]] * (len(values) - 1)
            kept[position:position] = [True] * (len(values) - 1)
    records = list(compress(records, kept))
    return Block(list(compress(times, kept)), records, list(map(type, records)))


def blocks_in_order(stream: Stream) -> Iterator[Block]:
    """Read and reorder a whole stream."""
    reorderer = Reorderer(stream.kinds_read)
    yield from map(reorderer.add, stream.blocks(Position()))
    stream.check_end()
    yield reorderer.add(Block.of(()), is_last=True)


def in_order(stream: Stream) -> Iterator[Timed]:
    return chain.from_iterable(blocks_in_order(stream))


def without_placeholders(stream: Stream) -> Iterator[Timed]:
    """Like `in_order`, for a reader that wants only what happened."""
    return (timed for timed in in_order(stream) if type(timed[1]) is not Placeholder)
