"""Reads one stream of a trace, and yields whatever in it is intact."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from ..errors import DamagedFrame
from ..records.events import Clock, Gap
from ..records.kinds import Record
from . import codec
from .frames import Content, Frame

_SPECIAL = frozenset({Clock, Gap, type(None)})

_Rows = list[tuple[int, Record | None]]
_Copies = dict[int, list[Frame]]


class Stream:
    """One process's records, or a supervisor's. Reading it unpacks no other stream.

    `losses` says what is missing from it, and is final once it has been read to the end.
    """

    def __init__(self, recording: int, number: int) -> None:
        self.recording = recording
        self.number = number
        self.missing_data: list[str] = []
        self.on_read: Callable[[int], None] | None = None  # told the size of each frame of events
        self._frames: dict[int, _Copies] = {content: defaultdict(list) for content in Content}

    def add(self, frame: Frame) -> None:
        if frame.header.content in self._frames:
            self._frames[frame.header.content][frame.header.sequence].append(frame)

    @property
    def size(self) -> int:
        """The compressed bytes of its events."""
        return sum(copies[0].header.length for copies in self._frames[Content.EVENTS].values())

    def definitions(self) -> Iterator[Record]:
        for rows in self._read(Content.DEFINITIONS):
            yield from (record for _, record in rows or () if record is not None)

    def events(self) -> Iterator[tuple[int, Record]]:
        """Each event with its time, in microseconds since the Unix epoch."""
        time, tick = 0, codec.TICK_MICROSECONDS
        for rows in self._read(Content.EVENTS):
            if rows is None:
                yield time, Gap("part of the trace file is damaged or missing")
                continue
            for ticks, event in rows:
                time += ticks * tick
                if type(event) not in _SPECIAL:
                    yield time, event  # type: ignore[misc]
                elif type(event) is Clock:
                    time = event.time
                elif type(event) is Gap:
                    self._lose(event.reason)
                    yield time, event
        if not self.closed:
            self._lose("its end is missing (the file was cut, or is still being written)")

    @property
    def closed(self) -> bool:
        return any(copies[0].header.last for copies in self._frames[Content.EVENTS].values())

    def _read(self, content: Content) -> Iterator[_Rows | None]:
        """The rows of each frame in order, with None wherever frames are lost."""
        expected = 0
        for sequence, copies in sorted(self._frames[content].items()):
            if sequence != expected:
                self._lose(f"some of its {content.name.lower()} are missing")
                yield None
            expected = sequence + 1
            yield self._first_intact(copies, content)
            if self.on_read is not None and content is Content.EVENTS:
                self.on_read(copies[0].header.length)

    def _first_intact(self, copies: list[Frame], content: Content) -> _Rows | None:
        for frame in copies:
            try:
                return codec.decode(frame.unpack())
            except DamagedFrame as error:
                self._lose(f"a frame of its {content.name.lower()} is damaged: {error}")
        return None

    def _lose(self, what: str) -> None:
        if what not in self.missing_data:
            self.missing_data.append(what)
