"""Packs and finds the frames of a trace file.

Each frame is a header, stored as a zstd skippable frame, followed by a zstd frame of rows.
"""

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

# The writer's frames hold 1 MiB plus at most one full ring buffer, so no real frame is this large.
_MAX_PAYLOAD_SIZE = 12 << 20

# At this level, compression costs the supervisor 0.2% of a core when a step takes a millisecond.
_COMPRESSION_LEVEL = 9
_MAX_ZSTD_HEADER_SIZE = 18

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
    """A frame's header.

    `sequence` numbers the frames of one stream and content, and a repeated frame keeps its number.
    `last` marks a stream's final frame of events. `length` is the compressed size of the rows.
    """

    major: int
    minor: int
    content: int
    last: int
    recording: int
    stream: int
    sequence: int
    length: int


class Frame(NamedTuple):
    """A frame whose compressed rows begin at offset `start` of `buffer`."""

    header: Header
    buffer: Buffer
    start: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only this frame's bytes, since a remote worker may not have the file."""
        return Frame, (self.header, self.packed, 0)

    @property
    def packed(self) -> bytes:
        return self.buffer[self.start : self.start + self.header.length]

    @property
    def claimed_size(self) -> int:
        """The uncompressed size that the zstd header states, which is not verified."""
        try:
            start = self.buffer[self.start : self.start + _MAX_ZSTD_HEADER_SIZE]
            return min(max(zstandard.frame_content_size(start), 0), _MAX_PAYLOAD_SIZE)
        except zstandard.ZstdError:
            return 0

    def renumbered(self, sequence: int) -> bytes:
        """Return the frame's bytes, header included, with the given sequence number."""
        return _encode_header(self.header._replace(sequence=sequence)) + self.packed

    def unpack(self) -> bytes:
        """Decompress the rows, or raise `DamagedFrame`."""
        packed = self.packed
        try:
            parameters = zstandard.get_frame_parameters(packed)
            if not parameters.has_checksum or parameters.content_size > _MAX_PAYLOAD_SIZE:
                raise DamagedFrame("it has no checksum, or an impossible size")
            return zstandard.ZstdDecompressor().decompress(packed)
        except zstandard.ZstdError as error:
            raise DamagedFrame("it fails its checksum") from error


class DamagedBytes(NamedTuple):
    """A range of bytes that belongs to no complete frame."""

    start: int
    end: int


def pack(
    payload: bytes, content: Content, recording: int, stream: int, sequence: int, last: bool = False
) -> bytes:
    """Compress encoded rows, and return them as a frame with its header."""
    packed = zstandard.ZstdCompressor(_COMPRESSION_LEVEL, write_checksum=True).compress(payload)
    header = Header(
        MAJOR_VERSION, MINOR_VERSION, content, last, recording, stream, sequence, len(packed)
    )
    return _encode_header(header) + packed


def _encode_header(header: Header) -> bytes:
    fields = _FIELDS.pack(*header)
    return SYNC + fields + _CHECKSUM.pack(zlib.crc32(fields))


def scan(buffer: Buffer) -> Iterator[Frame | DamagedBytes]:
    """Split a file into frames and the damaged bytes between them, without decompressing anything.

    Headers are found by searching for the sync marker and verifying the CRC, and never by skipping
    `length` bytes. This is how the reader resynchronises after damage. If a truncated file is
    concatenated with another, the second file begins inside the last frame of the first, and
    skipping by length would lose its first frames. So a frame counts as complete only if it ends
    before the next valid header. Damage within the compressed rows is detected later, by zstd's
    checksum in `Frame.unpack`.
    """
    parsed_until = 0
    following = _next_header(buffer, 0)
    while following is not None:
        position, header = following
        following = _next_header(buffer, position + 1)
        start = position + HEADER_SIZE
        limit = following[0] if following else len(buffer)
        if start + header.length > limit:
            continue
        if position > parsed_until:
            yield DamagedBytes(parsed_until, position)
        yield Frame(header, buffer, start)
        parsed_until = start + header.length
    if parsed_until < len(buffer):
        yield DamagedBytes(parsed_until, len(buffer))


def _next_header(buffer: Buffer, position: int) -> tuple[int, Header] | None:
    """Return the offset and fields of the first valid header at or after `position`."""
    while (position := buffer.find(SYNC, position)) >= 0:
        body = buffer[position + len(SYNC) : position + HEADER_SIZE]
        fields, checksum = body[: _FIELDS.size], body[_FIELDS.size :]
        if checksum == _CHECKSUM.pack(zlib.crc32(fields)):
            return position, Header(*_FIELDS.unpack(fields))
        position += 1
    return None
