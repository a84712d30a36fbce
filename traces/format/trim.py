"""Drops the middle of a growing trace, to keep it under `--max-size`."""

from collections import defaultdict
from typing import BinaryIO

from ..records.events import Gap, StepEnd
from . import codec, frames
from .frames import SUPERVISOR_STREAM, Buffer, Content, Frame

_Frames = dict[int, list[Frame]]  # by stream


def trim(trace: Buffer, copy: BinaryIO, start_size: int, end_size: int) -> dict[int, int]:
    """Copy about `start_size` bytes from the start of a trace and `end_size` bytes from its end.

    The start holds the model's setup and the end holds whatever went wrong, so the middle is the
    part to lose. The start is copied unchanged, so repeated trims always keep the same start.
    Definitions are kept wherever they occur, because later events refer to them, and so is the
    supervisor's stream.

    In each stream, one frame with a `Gap` that names the lost steps replaces the dropped frames.
    The frames after it are renumbered, or the reader would report the jump in sequence numbers as
    damage. The return value is each stream's new number of event frames, from which its writer must
    continue. `trace` must hold a single recording.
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

    # Processes that started and ended in the middle, such as loader workers, are omitted entirely.
    ended = {stream for stream, dropped in middle.items() if dropped[-1].header.last}
    omitted = ended - start.keys()
    for (stream, _), frame in definitions.items():
        if frame.start >= start_size and stream not in omitted:
            copy.write(frame.renumbered(frame.header.sequence))
    counts = {}
    for stream in sorted({*start, *middle, *end} - omitted):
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


def _last_step(event_frames: list[Frame]) -> int:
    """Return the step number of the last `StepEnd` in the frames, or 0."""
    for frame in reversed(event_frames):
        for _, event in reversed(codec.decode(frame.unpack())):
            if isinstance(event, StepEnd):
                return event.step
    return 0
