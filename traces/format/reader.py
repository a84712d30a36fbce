"""Reads the intact records of one stream, and notes which parts are missing."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice, repeat
from typing import Any

from ..errors import DamagedFrame
from ..records.definitions import KindWritten
from ..records.events import Clock, Gap
from ..records.kinds import KIND_NAMES, TYPES, Record
from . import codec
from .block import Block
from .frames import Content, Frame

# A slow job's frame holds a step or two. Frames are joined up to this many events.
_BLOCK_SIZE = 1 << 15

_Rows = tuple[list[int], list[Any]]
_CopiesBySequence = dict[int, list[Frame]]


@dataclass
class Position:
    """How far a reader has come in a stream's definitions, or in its events."""

    frame: int = 0
    time: int = 0
    decoder: codec.Decoder = field(default_factory=codec.Decoder)


class Stream:
    """The records of one process or supervisor. Reading a stream decompresses no other stream.

    `missing_data` describes what is lost. It is complete once the stream has been read to the end.
    """

    def __init__(self, recording: int, number: int) -> None:
        self.recording = recording
        self.number = number
        self.missing_data: list[str] = []
        # A progress callback, called with the compressed size of each frame of events.
        self.on_read: Callable[[int], None] | None = None
        self._kinds_written: set[type] = set()
        self.kinds_read: set[type] = set()
        self._frames: dict[int, _CopiesBySequence] = {
            content: defaultdict(list) for content in Content
        }

    def add(self, frame: Frame) -> None:
        if frame.header.content in self._frames:
            self._frames[frame.header.content][frame.header.sequence].append(frame)

    @property
    def size(self) -> int:
        """The compressed size of the stream's events, in bytes."""
        return sum(copies[0].header.length for copies in self._frames[Content.EVENTS].values())

    def definitions(self, position: Position | None = None) -> Iterator[Record]:
        for rows in self._read(Content.DEFINITIONS, position or Position()):
            for record in rows[1] if rows else ():
                self.kinds_read.add(type(record))
                if type(record) is KindWritten and record.number in TYPES:
                    self._kinds_written.add(TYPES[record.number])
                if record is not None:
                    yield record

    def events(self) -> Iterator[tuple[int, Record]]:
        """Yield `(time, event)`, with the time in microseconds since the Unix epoch.

        A `Gap` event takes the place of lost frames.
        """
        yield from self.events_from(Position())
        self.check_end()

    def events_from(self, position: Position) -> Iterator[tuple[int, Record]]:
        """Yield the events from a position to the last frame so far, and move it there."""
        for rows in self._read(Content.EVENTS, position):
            yield from self._block(rows, position)

    def blocks(self, position: Position) -> Iterator[Block]:
        """Like `events_from`, in large blocks."""
        block = Block.of(())
        for rows in self._read(Content.EVENTS, position):
            block.extend(self._block(rows, position))
            if len(block) >= _BLOCK_SIZE:
                yield block
                block = Block.of(())
        yield block

    def _block(self, rows: _Rows | None, position: Position) -> Block:
        """Give a frame's events their times, and leave out clocks and unknown records."""
        if rows is None:
            self.kinds_read.add(Gap)
            return Block.of([(position.time, Gap("part of the trace file is damaged or missing"))])
        ticks, records = rows
        block = Block([], records, list(map(type, records)))
        self.kinds_read |= (kinds := set(block.kinds))
        lengths = map(operator.mul, ticks, repeat(codec.TICK_MICROSECONDS))
        clocks, start = list(block.positions(Clock)) if Clock in kinds else [], 0
        for stop in (*clocks, len(records)):
            block.times += accumulate(islice(lengths, stop - start), initial=position.time)
            position.time = (
                records[stop].time if next(lengths, None) is not None else block.times[-1]
            )
            start = stop + 1
        del block.times[0]  # which leaves each clock's own row a time too
        for gap in block.positions(Gap) if Gap in kinds else ():
            self._report_missing(records[gap].reason)
        block.remove([*clocks, *(block.positions(type(None)) if type(None) in kinds else ())])
        return block

    def check_end(self) -> None:
        """Note what is missing, once all the events that there will be have been read."""
        if not self.closed:
            self._report_missing("its end is missing (the file was cut, or is still being written)")
        if not self.missing_data:
            for name in sorted(KIND_NAMES[kind] for kind in self._kinds_written - self.kinds_read):
                self._report_missing(f"its {name} records were removed when the trace was copied")

    @property
    def closed(self) -> bool:
        """Whether the stream's final frame is present."""
        return any(copies[0].header.last for copies in self._frames[Content.EVENTS].values())

    def _read(self, content: Content, position: Position) -> Iterator[_Rows | None]:
        """Yield the rows of each frame in order, and None wherever frames are lost."""
        unread = (item for item in self._frames[content].items() if item[0] >= position.frame)
        for sequence, copies in sorted(unread):
            if sequence != position.frame:
                self._report_missing(f"some of its {content.name.lower()} are missing")
                yield None
            position.frame = sequence + 1
            yield self._first_intact(copies, content, position.decoder)
            if self.on_read is not None and content is Content.EVENTS:
                self.on_read(copies[0].header.length)

    def _first_intact(
        self, copies: list[Frame], content: Content, decoder: codec.Decoder
    ) -> _Rows | None:
        for frame in copies:
            try:
                return decoder.decode(frame.unpack())
            except DamagedFrame as error:
                self._report_missing(f"a frame of its {content.name.lower()} is damaged: {error}")
        return None

    def _report_missing(self, description: str) -> None:
        if description not in self.missing_data:
            self.missing_data.append(description)
