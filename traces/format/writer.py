"""Writes streams of encoded rows into a trace file, which stays readable while it grows."""

import secrets
from typing import BinaryIO

from ..errors import DamagedFrame
from . import frames
from .frames import Buffer, Content, Frame

# Large enough to compress well, small enough that damage costs little.
_FRAME_SIZE = 1 << 20

# Definitions are written several times, so that one damaged frame does not make later events
# unreadable. They are repeated when a stream ends, and whenever events have added this multiple of
# their size, which bounds the overhead.
_REPEAT_RATIO = 16


def recordings_in(content: Buffer) -> set[int]:
    """Return the ids of the recordings in a trace file's bytes."""
    return {piece.header.recording for piece in frames.scan(content) if isinstance(piece, Frame)}


class TraceWriter:
    """Writes the streams of one recording. `streams` is the number opened so far."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.recording = secrets.randbits(64)
        self._streams: dict[int, StreamWriter] = {}
        self.streams = 0

    @classmethod
    def resume(cls, file: BinaryIO, content: Buffer, recording: int) -> "TraceWriter":
        """Return a writer that appends to `recording` in a file that already holds `content`."""
        writer = cls(file)
        writer.recording = recording
        for frame in frames.scan(content):
            if isinstance(frame, Frame) and frame.header.recording == recording:
                writer.stream(frame.header.stream).resume_after(frame)
        return writer

    def open_stream(self) -> "StreamWriter":
        """Open the next stream. The first one is the supervisor's."""
        return self.stream(self.streams)

    def stream(self, number: int) -> "StreamWriter":
        """Return the writer of the stream with this number, creating it if needed."""
        if number not in self._streams:
            self._streams[number] = StreamWriter(self._file, self.recording, number)
            self.streams = max(self.streams, number + 1)
        return self._streams[number]

    def release_stream(self, stream: "StreamWriter") -> None:
        """Drop a finished stream's writer. A long run may have thousands of short streams."""
        del self._streams[stream.id]

    def move_to(self, file: BinaryIO, event_frames: dict[int, int]) -> None:
        """Continue in a trimmed copy of the file, given each stream's frame count there."""
        self._file = file
        for stream in self._streams.values():
            stream.move_to(file, event_frames.get(stream.id, 0))


class StreamWriter:
    """Buffers one stream's encoded rows, and writes a frame on `flush` or when one is full."""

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
        self._last_existing_frame: Frame | None = None

    @property
    def is_flushed(self) -> bool:
        return not self._definitions and not self._events

    @property
    def last_events(self) -> bytes:
        """The rows of the last frame of events that the file held when writing was resumed."""
        try:
            return self._last_existing_frame.unpack() if self._last_existing_frame else b""
        except DamagedFrame:
            return b""

    def resume_after(self, frame: Frame) -> None:
        """Account for a frame that an earlier writer wrote, so that the numbering continues."""
        header = frame.header
        if header.content == Content.EVENTS:
            self._event_frames, self._last_existing_frame = header.sequence + 1, frame
            self.is_closed = bool(header.last)
        elif header.sequence == len(self._definition_frames):
            self._definition_frames.append(frame.renumbered(header.sequence))

    def append(self, definitions: bytes = b"", events: bytes = b"") -> None:
        """Buffer encoded rows. Each argument must consist of complete rows."""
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
        """Mark the stream as complete. A stream that is never closed reads as truncated."""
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
