"""Opens trace files, and yields whatever in them is intact."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import codec, frames, inputs
from .errors import DamagedFrame, TracerecError
from .events import Clock, Gap
from .frames import Buffer, Content, Frame
from .inputs import TraceFile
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
    """The streams in some files, folders or zips. `losses` is the damage between frames.

    `files` are names for people: that of a zip's member is nowhere on disk.
    """

    def __init__(self, paths: Sequence[Path | TraceFile]) -> None:
        found = [
            file
            for path in paths
            for file in ([path] if isinstance(path, TraceFile) else inputs.find([path]))
        ]
        refuse_bombs(found)
        self.files = [file.path for file in found]
        self.losses: list[str] = []
        self._streams: dict[tuple[int, int], Stream] = {}
        for file in found:
            self._index(file.path, file.contents)

    @property
    def streams(self) -> list[Stream]:
        return list(self._streams.values())

    def _index(self, path: Path, buffer: Buffer) -> None:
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
        _refuse_expansion(path, len(buffer), unpacked)
        if unreadable == len(buffer):
            raise TracerecError(_why_no_frames(path, buffer))
        if unreadable:
            self.losses.append(f"{path}: {unreadable:,} bytes are cut short or damaged")


def is_trace(path: Path) -> bool:
    """Whether writing over this file might destroy a trace. Any zip might hold one."""
    with path.open("rb") as file:
        return file.read(len(frames.SYNC)).startswith((frames.SYNC, inputs.ZIP_MAGIC))


def refuse_bombs(files: Sequence[TraceFile]) -> None:
    """A zip is held to the limit of a single trace, or the two compressions would multiply."""
    unpacked: Counter[inputs.Archive] = Counter()
    for file in files:
        if file.archive is not None:
            for piece in frames.scan(file.contents):
                unpacked[file.archive] += piece.claimed_size if isinstance(piece, Frame) else 0
            _refuse_expansion(*file.archive, unpacked[file.archive])


def _refuse_expansion(path: Path, size: int, unpacked: int) -> None:
    if unpacked > max(_SMALL_UNPACKED, _MOST_EXPANSION * size):
        raise TracerecError(
            f"{path} would unpack to over {_MOST_EXPANSION} times its size, which no recording "
            "does; it is forged or damaged, so get another copy"
        )


def _why_no_frames(path: Path, buffer: Buffer) -> str:
    if not len(buffer):
        return f"{path} is empty; copy it again, or record a trace with `tracerec run`"
    if frames.SYNC.startswith(buffer[: len(frames.SYNC)]):
        return f"{path} is cut or damaged before its first record; copy it again"
    return f"{path} is not a tracerec trace; pass the file that `tracerec run` wrote"
