"""Copies a growing trace without its middle, for a run that must stay under a size."""

from collections import defaultdict
from typing import BinaryIO

from ..records.events import Gap, StepEnd
from . import codec, frames
from .frames import SUPERVISOR_STREAM, Buffer, Content, Frame

_Frames = dict[int, list[Frame]]  # by stream


def trim(trace: Buffer, copy: BinaryIO, start_size: int, end_size: int) -> dict[int, int]:
    """Keep about so many bytes at each end. Returns each stream's number of event frames.

    The trace is one recording's. Its start is copied as it is, so it stays the same at every trim.
    """
    start: _Frames = defaultdict(list)
    middle: _Frames = defaultdict(list)
    end: _Frames = defaultdict(list)
    definitions: dict[tuple[int, int], Frame] = {}
    for frame in frames.scan(trace):
        if not isinstance(frame, Frame):
            continue
        header = frame.header
        if is_early := frame.start < start_size:
            copy.write(frame.renumbered(header.sequence))
        if header.content == Content.DEFINITIONS:
            definitions.setdefault((header.stream, header.sequence), frame)
        elif is_early:
            start[header.stream].append(frame)
        elif frame.start >= len(trace) - end_size or header.stream == SUPERVISOR_STREAM:
            end[header.stream].append(frame)
        else:
            middle[header.stream].append(frame)

    # Processes that came and went in the middle, such as loader workers, are left out whole.
    ended = {stream for stream, dropped in middle.items() if dropped[-1].header.last}
    gone = ended - start.keys()
    for (stream, _), frame in definitions.items():
        if frame.start >= start_size and stream not in gone:
            copy.write(frame.renumbered(frame.header.sequence))
    counts = {}
    for stream in sorted({*start, *middle, *end} - gone):
        count = len(start[stream])
        if dropped := middle[stream]:
            row = codec.Encoder().encode(_gap(start[stream], dropped, end[stream]))
            recording = dropped[0].header.recording
            copy.write(frames.pack(row, Content.EVENTS, recording, stream, count, stream in ended))
            count += 1
        copy.writelines(frame.renumbered(n) for n, frame in enumerate(end[stream], count))
        counts[stream] = count + len(end[stream])
    return counts


def _gap(start: list[Frame], dropped: list[Frame], end: list[Frame]) -> Gap:
    first, last = _last_step(start), _last_step(dropped) or _last_step(end[:1])
    what = f"steps {first:,} to {last:,}" if last > first else "some events"
    return Gap(f"{what} were dropped to keep the trace under --max-size")


def _last_step(stretch: list[Frame]) -> int:
    for frame in reversed(stretch):
        for _, event in reversed(codec.decode(frame.unpack())):
            if isinstance(event, StepEnd):
                return event.step
    return 0
