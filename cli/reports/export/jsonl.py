"""Every record of a trace, as one JSON object a line."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ....replayer.engine import reorder_async
from ....replayer.engine.selection import Selection
from ....replayer.locations import Locator
from ....replayer.state.definitions import DefinitionTable
from ....traces.format.frames import SUPERVISOR_STREAM
from ....traces.format.reader import Stream
from ....traces.records import events
from ....traces.records.kinds import KIND_NAMES

# Real fields are nested four deep at most. A forged one could exhaust the stack.
_MAX_DEPTH = 16

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def render(selection: Selection, locator: Locator) -> Iterator[str]:
    for stream in selection.trace.streams:
        if stream.number == SUPERVISOR_STREAM:
            yield from _definitions(stream, None)
            if selection.is_whole:
                yield from _events(stream, None, selection, locator)
    for process, rank in selection.ranks.items():
        yield from _definitions(process.stream, rank)
        yield from _events(process.stream, rank, selection, locator, process.rank is not None)


def _json_value(value: Any, depth: int = 0) -> Any:
    """Convert a field to strict JSON, in which NaN and the infinities must be strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, tuple):
        return [_json_value(item, depth + 1) for item in value] if depth < _MAX_DEPTH else None
    return value if isinstance(value, int | str) else None


def _definitions(stream: Stream, rank: int | None) -> Iterator[str]:
    context = {
        **_stream_fields(stream, rank),
        **dict.fromkeys(("time", "step", "thread", "location")),
    }
    for definition in stream.definitions():
        yield _line(definition, context)


def _events(
    stream: Stream,
    rank: int | None,
    selection: Selection,
    locator: Locator,
    has_steps: bool = False,
) -> Iterator[str]:
    table, stream_fields = DefinitionTable(stream.definitions()), _stream_fields(stream, rank)
    locations: dict[int, dict[str, object] | None] = {0: None}
    step = thread = 0
    for time, event in reorder_async.without_placeholders(stream):
        if isinstance(event, events.Thread):
            thread = event.id
        if selection.covers(step):
            if (stack := getattr(event, "stack", 0)) not in locations:
                site = locator.line(frames) if (frames := table.stack(stack)) else None
                locations[stack] = {"file": site.file, "line": site.line} if site else None
            when = {"time": time, "step": step if has_steps else None, "thread": thread}
            yield _line(event, {**stream_fields, **when, "location": locations[stack]})
        if isinstance(event, events.StepEnd):
            step = event.step
            if selection.is_past(step):
                return


def _stream_fields(stream: Stream, rank: int | None) -> dict[str, object]:
    return {"recording": f"{stream.recording:016x}", "stream": stream.number, "rank": rank}


def _line(record: Any, context: dict[str, object]) -> str:
    fields = dict(zip(record._fields, map(_json_value, record), strict=True))
    names = {"kind": KIND_NAMES[type(record)], "name": type(record).__name__}
    return _encode({**names, **context, "fields": fields}) + "\n"
