"""The frames of a trace file: a zstd skippable frame as a header, then a zstd frame of rows."""

import enum
import mmap
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import zstandard

from .errors import DamagedFrame

MAJOR_VERSION = 1
MINOR_VERSION = 0

# Writers stay under a quarter of this, so only a forged frame reaches it.
LARGEST_PAYLOAD = 64 << 20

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

    def unpack(self) -> bytes:
        packed = self.buffer[self.start : self.start + self.header.length]
        try:
            parameters = zstandard.get_frame_parameters(packed)
            if not parameters.has_checksum or parameters.content_size > LARGEST_PAYLOAD:
                raise DamagedFrame("it has no checksum, or an impossible size")
            return zstandard.ZstdDecompressor().decompress(packed)
        except zstandard.ZstdError as error:
            raise DamagedFrame("it fails its checksum") from error


class Rubble(NamedTuple):
    """Bytes that belong to no whole frame."""

    start: int
    end: int


def pack(
    payload: bytes, content: Content, recording: int, stream: int, sequence: int, last: bool = False
) -> bytes:
    packed = zstandard.ZstdCompressor(write_checksum=True).compress(payload)
    header = Header(
        MAJOR_VERSION, MINOR_VERSION, content, last, recording, stream, sequence, len(packed)
    )
    fields = _FIELDS.pack(*header)
    return SYNC + fields + _CHECKSUM.pack(zlib.crc32(fields)) + packed


def scan(buffer: Buffer) -> Iterator[Frame | Rubble]:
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
            yield Rubble(covered, position)
        yield Frame(header, buffer, start)
        covered = start + header.length
    if covered < len(buffer):
        yield Rubble(covered, len(buffer))


def _next_header(buffer: Buffer, position: int) -> tuple[int, Header] | None:
    while (position := buffer.find(SYNC, position)) >= 0:
        body = buffer[position + len(SYNC) : position + HEADER_SIZE]
        fields, checksum = body[: _FIELDS.size], body[_FIELDS.size :]
        if checksum == _CHECKSUM.pack(zlib.crc32(fields)):
            return position, Header(*_FIELDS.unpack(fields))
        position += 1
    return None
