"""Copies a trace record by record, with the same times and as incomplete as it was.

Only what the reader understood is copied: no unknown kind or field, and no byte of a damaged frame.
"""

from collections.abc import Callable, Iterable
from typing import BinaryIO

from ..records.events import Clock, Gap
from ..records.kinds import Record
from .codec import TICK_MICROSECONDS, Encoder
from .reader import Stream
from .writer import StreamWriter

# As when recording, since times are off from a lost frame to the next clock.
_MICROSECONDS_BETWEEN_CLOCKS = 1_000_000

# What msgpack can hold. Only forged ticks add up to more.
_LATEST = (1 << 63) - 1

# An empty skippable frame. zstd accepts it, and a reader counts it as damage.
_DAMAGE = b"\x50\x2a\x4d\x18\x00\x00\x00\x00"


def rewrite(
    streams: Iterable[Stream],
    copy: BinaryIO,
    edit: Callable[[Record], Record],
    is_damaged: bool = False,
) -> None:
    """Write the streams to `copy`, passing each record through `edit`.

    `is_damaged` says that the original had damage between its frames, which the copy must show too.
    """
    is_damage_hidden = is_damaged
    for stream in streams:
        writer = StreamWriter(copy, stream.recording, stream.number)
        has_gaps = _copy(stream, writer, edit)
        if stream.closed:
            writer.close()
        else:
            writer.flush()
        is_damage_hidden |= bool(stream.missing_data) and stream.closed and not has_gaps
    if is_damage_hidden:
        copy.write(_DAMAGE)


def _copy(stream: Stream, writer: StreamWriter, edit: Callable[[Record], Record]) -> bool:
    """Returns whether its events have gaps."""
    encode = Encoder().encode
    for definition in stream.definitions():
        writer.append(definitions=encode(edit(definition)))
    # A stream with nothing intact still leaves a frame, and so is still known to be cut.
    writer.append(events=encode(Clock(0)))
    previous, clock, has_gaps = 0, 0, False
    for recorded, event in stream.events():
        time = max(-_LATEST, min(recorded, _LATEST))
        ticks, rest = divmod(time - previous, TICK_MICROSECONDS)
        if rest or abs(time - clock) >= _MICROSECONDS_BETWEEN_CLOCKS:
            rows, clock = encode(Clock(time)) + encode(edit(event)), time
        else:
            rows = encode(edit(event), ticks)
        writer.append(events=rows)
        previous = time
        has_gaps |= type(event) is Gap
    return has_gaps
