"""The frames of a trace file: a zstd skippable frame as a header, then a zstd frame of rows."""

import enum
import mmap
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import zstandard

from ..errors import DamagedFrame

MAJOR_VERSION = 1
MINOR_VERSION = 0

# A writer's frame holds a mebibyte and at most one full journal, so only a forged one reaches this.
LARGEST_PAYLOAD = 12 << 20

# At this level the supervisor still needs a thousandth of a core for a step of a millisecond.
_LEVEL = 6
_LONGEST_ZSTD_HEADER = 18

SUPERVISOR_STREAM = 0

Buffer = bytes | mmap.mmap

# Every version of the format keeps the header's size, its sync bytes, the two version bytes after
# them and the checksum at its end, so that any reader can name the version that it refuses.
_FIELDS = struct.Struct("<BBBBQIII")
_CHECKSUM = struct.Struct("<I")
_MARKER = b"\x89trcrec\n"
_SKIPPABLE_MAGIC = 0x184D2A5C
SYNC = struct.pack("<II", _SKIPPABLE_MAGIC, len(_MARKER) + _FIELDS.size + _CHECKSUM.size) + _MARKER
HEADER_SIZE = len(SYNC) + _FIELDS.size + _CHECKSUM.size


class Content(enum.IntEnum):
    EVENTS = 0
    DEFINITIONS = 1


class Header(NamedTuple):
    """`sequence` counts a stream's frames of one content; a repeated frame keeps its number."""

    major: int
    minor: int
    content: int
    last: int
    recording: int
    stream: int
    sequence: int
    length: int


class Frame(NamedTuple):
    header: Header
    buffer: Buffer
    start: int

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes its own bytes along, since another machine may not have the file."""
        return Frame, (self.header, self.packed, 0)

    @property
    def packed(self) -> bytes:
        return self.buffer[self.start : self.start + self.header.length]

    @property
    def claimed_size(self) -> int:
        """Of its rows, without unpacking them."""
        try:
            start = self.buffer[self.start : self.start + _LONGEST_ZSTD_HEADER]
            return min(max(zstandard.frame_content_size(start), 0), LARGEST_PAYLOAD)
        except zstandard.ZstdError:
            return 0

    def renumbered(self, sequence: int) -> bytes:
        return seal(self.header._replace(sequence=sequence)) + self.packed

    def unpack(self) -> bytes:
        packed = self.packed
        try:
            parameters = zstandard.get_frame_parameters(packed)
            if not parameters.has_checksum or parameters.content_size > LARGEST_PAYLOAD:
                raise DamagedFrame("it has no checksum, or an impossible size")
            return zstandard.ZstdDecompressor().decompress(packed)
        except zstandard.ZstdError as error:
            raise DamagedFrame("it fails its checksum") from error


class DamagedBytes(NamedTuple):
    """Bytes that belong to no whole frame."""

    start: int
    end: int


def pack(
    payload: bytes, content: Content, recording: int, stream: int, sequence: int, last: bool = False
) -> bytes:
    packed = zstandard.ZstdCompressor(_LEVEL, write_checksum=True).compress(payload)
    header = Header(
        MAJOR_VERSION, MINOR_VERSION, content, last, recording, stream, sequence, len(packed)
    )
    return seal(header) + packed


def seal(header: Header) -> bytes:
    fields = _FIELDS.pack(*header)
    return SYNC + fields + _CHECKSUM.pack(zlib.crc32(fields))


def scan(buffer: Buffer) -> Iterator[Frame | DamagedBytes]:
    """Split a file into frames and the rubble between them, without unpacking anything.

    A frame's length is not trusted to lead to the next header: after a cut and a `cat`, the next
    file begins inside it.
    """
    covered = 0
    found = _next_header(buffer, 0)
    while found is not None:
        position, header = found
        found = _next_header(buffer, position + 1)
        start = position + HEADER_SIZE
        if start + header.length > (found[0] if found else len(buffer)):
            continue
        if position > covered:
            yield DamagedBytes(covered, position)
        yield Frame(header, buffer, start)
        covered = start + header.length
    if covered < len(buffer):
        yield DamagedBytes(covered, len(buffer))


def _next_header(buffer: Buffer, position: int) -> tuple[int, Header] | None:
    while (position := buffer.find(SYNC, position)) >= 0:
        body = buffer[position + len(SYNC) : position + HEADER_SIZE]
        fields, checksum = body[: _FIELDS.size], body[_FIELDS.size :]
        if checksum == _CHECKSUM.pack(zlib.crc32(fields)):
            return position, Header(*_FIELDS.unpack(fields))
        position += 1
    return None
