"""Writes streams of encoded rows into a trace file, which stays readable while it grows."""

import secrets
from typing import BinaryIO

from . import frames
from .frames import Content

# Large enough to compress well, small enough that damage costs little.
_FRAME_SIZE = 1 << 20

# Definitions are repeated once events have added this many times their size, which bounds what
# the repeats cost, and again when a stream ends.
_REPEAT_RATIO = 16


class TraceWriter:
    """One recording's streams."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._recording = secrets.randbits(64)
        self._open: list[StreamWriter] = []
        self.streams = 0

    def open_stream(self) -> "StreamWriter":
        """The first stream is the supervisor's."""
        self._open = [stream for stream in self._open if not stream.is_closed]
        self._open.append(StreamWriter(self._file, self._recording, self.streams))
        self.streams += 1
        return self._open[-1]

    def move_to(self, file: BinaryIO, event_frames: dict[int, int]) -> None:
        """Go on in a copy, in which each stream has so many frames of events."""
        self._file = file
        for stream in self._open:
            stream.move_to(file, event_frames.get(stream.id, 0))


class StreamWriter:
    """Takes whole rows, and holds them back until a flush or a frame's worth."""

    def __init__(self, file: BinaryIO, recording: int, stream: int) -> None:
        self.id = stream
        self.is_closed = False
        self._file = file
        self._recording = recording
        self._definitions = bytearray()
        self._events = bytearray()
        self._definition_frames: list[bytes] = []
        self._definitions_size = 0
        self._event_frames = 0
        self._written_since_repeat = 0

    def append(self, definitions: bytes = b"", events: bytes = b"") -> None:
        self._definitions += definitions
        self._events += events
        if len(self._definitions) + len(self._events) >= _FRAME_SIZE:
            self.flush()

    def move_to(self, file: BinaryIO, event_frames: int) -> None:
        self._file, self._event_frames = file, event_frames

    def flush(self) -> None:
        self._write_definitions()
        if self._events:
            self._write_events(last=False)
        if self._written_since_repeat > _REPEAT_RATIO * self._definitions_size:
            self._repeat_definitions()
        self._file.flush()

    def close(self) -> None:
        """Mark the stream as whole. One that is never closed reads as cut short."""
        self.flush()
        self._repeat_definitions()
        self._write_events(last=True)
        self.is_closed = True
        self._file.flush()

    def _write_definitions(self) -> None:
        if self._definitions:
            frame = self._pack(self._definitions, Content.DEFINITIONS, len(self._definition_frames))
            self._definition_frames.append(frame)
            self._definitions_size += len(frame)
            self._file.write(frame)

    def _write_events(self, last: bool) -> None:
        frame = self._pack(self._events, Content.EVENTS, self._event_frames, last)
        self._event_frames += 1
        self._written_since_repeat += len(frame)
        self._file.write(frame)

    def _repeat_definitions(self) -> None:
        self._file.writelines(self._definition_frames)
        self._written_since_repeat = 0

    def _pack(self, rows: bytearray, content: Content, sequence: int, last: bool = False) -> bytes:
        frame = frames.pack(bytes(rows), content, self._recording, self.id, sequence, last)
        rows.clear()
        return frame
