"""Copies a trace record by record, preserving its times and any incompleteness.

Only what the reader understood is copied: no unknown kind or field, and no byte of a damaged frame.
"""

from collections.abc import Callable, Iterable
from typing import BinaryIO

from ..records.events import Clock, Gap
from ..records.kinds import Record
from .codec import TICK_MICROSECONDS, Encoder
from .reader import Stream
from .writer import StreamWriter

# The same interval as when recording: after a lost frame, times are wrong until the next `Clock`.
_MICROSECONDS_BETWEEN_CLOCKS = 1_000_000

# The largest signed integer that msgpack can hold. Only forged ticks add up to more.
_MAX_TIME = (1 << 63) - 1

# An empty skippable frame. zstd accepts it, and a reader counts it as damage.
_DAMAGE_MARKER = b"\x50\x2a\x4d\x18\x00\x00\x00\x00"


def rewrite(
    streams: Iterable[Stream],
    copy: BinaryIO,
    edit: Callable[[Record], Record],
    is_damaged: bool = False,
) -> None:
    """Write the streams to `copy`, passing each record through `edit`.

    `is_damaged` says that the original had damage between its frames, which the copy must show too.
    """
    needs_damage_marker = is_damaged
    for stream in streams:
        writer = StreamWriter(copy, stream.recording, stream.number)
        has_gaps = _copy_stream(stream, writer, edit)
        if stream.closed:
            writer.close()
        else:
            writer.flush()
        copy_looks_complete = stream.closed and not has_gaps
        if stream.missing_data and copy_looks_complete:
            needs_damage_marker = True
    if needs_damage_marker:
        copy.write(_DAMAGE_MARKER)


def _copy_stream(stream: Stream, writer: StreamWriter, edit: Callable[[Record], Record]) -> bool:
    """Copy one stream, and return whether its events contain a `Gap`."""
    encode = Encoder().encode
    for definition in stream.definitions():
        writer.append(definitions=encode(edit(definition)))
    # Always write one row, so that a stream with no intact events still appears, as truncated.
    writer.append(events=encode(Clock(0)))
    previous, clock, has_gaps = 0, 0, False
    for recorded, event in stream.events():
        time = max(-_MAX_TIME, min(recorded, _MAX_TIME))
        ticks, remainder = divmod(time - previous, TICK_MICROSECONDS)
        if remainder or abs(time - clock) >= _MICROSECONDS_BETWEEN_CLOCKS:
            rows, clock = encode(Clock(time)) + encode(edit(event)), time
        else:
            rows = encode(edit(event), ticks)
        writer.append(events=rows)
        previous = time
        has_gaps |= type(event) is Gap
    return has_gaps
