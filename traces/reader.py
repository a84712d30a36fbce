"""Opens trace files, and yields whatever in them is intact."""

import mmap
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import codec, frames
from .errors import DamagedFrame, TracerecError
from .events import Clock, Gap
from .frames import Buffer, Content, Frame
from .kinds import Record

# Real traces unpack to some 5 to 30 times their size.
_MOST_EXPANSION = 500
_SMALL_UNPACKED = 32 << 20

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
        self.losses: list[str] = []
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
        if what not in self.losses:
            self.losses.append(what)


class Trace:
    """The streams in some files, or in folders of them. `losses` is the damage between frames."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = [file for path in paths for file in _files_at(path)]
        self.losses: list[str] = []
        self._streams: dict[tuple[int, int], Stream] = {}
        for file in self.files:
            self._index(file)

    @property
    def streams(self) -> list[Stream]:
        return list(self._streams.values())

    def _index(self, path: Path) -> None:
        buffer = _contents(path)
        unreadable = unpacked = 0
        for piece in frames.scan(buffer):
            if not isinstance(piece, Frame):
                unreadable += piece.end - piece.start
                continue
            header = piece.header
            if header.major != frames.MAJOR_VERSION:
                raise TracerecError(
                    f"{path} is in trace format {header.major}.{header.minor}, and this tracerec "
                    f"reads format {frames.MAJOR_VERSION}; upgrade tracerec to open it"
                )
            key = (header.recording, header.stream)
            if key not in self._streams:
                self._streams[key] = Stream(*key)
            self._streams[key].add(piece)
            unpacked += piece.claimed_size
        if unpacked > max(_SMALL_UNPACKED, _MOST_EXPANSION * len(buffer)):
            raise TracerecError(
                f"{path} would unpack to over {_MOST_EXPANSION} times its size, which no recording "
                "does; it is forged or damaged, so get another copy"
            )
        if unreadable == len(buffer):
            raise TracerecError(_why_no_frames(path, buffer))
        if unreadable:
            self.losses.append(f"{path}: {unreadable:,} bytes are cut short or damaged")


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(frames.SYNC)) == frames.SYNC


def _files_at(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    files = sorted(file for file in path.glob("*.zst") if file.is_file())
    if not files:
        raise TracerecError(f"{path} holds no .zst file; name a trace, or the folder it is in")
    return files


def _contents(path: Path) -> Buffer:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return file.read() if stat.S_ISFIFO(status.st_mode) else b""
    except FileNotFoundError:
        raise TracerecError(
            f"{path} does not exist; check the path, or record a trace with `tracerec run`"
        ) from None
    except OSError as error:
        raise TracerecError(f"{path} cannot be read: {error.strerror}") from None


def _why_no_frames(path: Path, buffer: Buffer) -> str:
    if not len(buffer):
        return f"{path} is empty; copy it again, or record a trace with `tracerec run`"
    if frames.SYNC.startswith(buffer[: len(frames.SYNC)]):
        return f"{path} is cut or damaged before its first record; copy it again"
    return f"{path} is not a tracerec trace; pass the file that `tracerec run` wrote"
