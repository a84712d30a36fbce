"""Opens trace files as one set of streams, and refuses decompression bombs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import TracerecError
from ..format import frames
from ..format.frames import Buffer, Frame
from ..format.reader import Stream
from . import discover
from .files import ZIP_MAGIC, Archive, TraceFile

# Real traces decompress to between 5 and 30 times their size.
_MAX_EXPANSION = 500

# The ratio is not enforced for a file that decompresses to less than this.
_ALWAYS_SAFE_SIZE = 32 << 20


class Trace:
    """The streams in a set of trace files, folders or zips.

    `missing_data` describes damage between frames; each stream reports its own damage. `files` is
    only for display, because the path of a zip member does not exist on disk.
    """

    def __init__(self, paths: Sequence[Path | TraceFile]) -> None:
        found = [
            file
            for path in paths
            for file in ([path] if isinstance(path, TraceFile) else discover.find([path]))
        ]
        refuse_zip_bombs(found)
        self.files = [file.path for file in found]
        self.missing_data: list[str] = []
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
            self.missing_data.append(f"{path}: {unreadable:,} bytes are cut short or damaged")


def is_trace(path: Path) -> bool:
    """Return whether overwriting this file might destroy a trace. Any zip might hold one."""
    with path.open("rb") as file:
        return file.read(len(frames.SYNC)).startswith((frames.SYNC, ZIP_MAGIC))


def refuse_zip_bombs(files: Sequence[TraceFile]) -> None:
    """Apply the expansion limit to each zip as a whole.

    Otherwise the zip's compression ratio and that of its traces would multiply.
    """
    unpacked: Counter[Archive] = Counter()
    for file in files:
        if file.archive is not None:
            for piece in frames.scan(file.contents):
                unpacked[file.archive] += piece.claimed_size if isinstance(piece, Frame) else 0
            _refuse_expansion(*file.archive, unpacked[file.archive])


def _refuse_expansion(path: Path, size: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_SAFE_SIZE, _MAX_EXPANSION * size):
        raise TracerecError(
            f"{path} would unpack to over {_MAX_EXPANSION} times its size, which no recording "
            "does; it is forged or damaged, so get another copy"
        )


def _why_no_frames(path: Path, buffer: Buffer) -> str:
    if not len(buffer):
        return f"{path} is empty; copy it again, or record a trace with `tracerec run`"
    if frames.SYNC.startswith(buffer[: len(frames.SYNC)]):
        return f"{path} is cut or damaged before its first record; copy it again"
    return f"{path} is not a tracerec trace; pass the file that `tracerec run` wrote"
