"""A run in the Trace Event Format, which Perfetto and chrome://tracing open."""

import itertools
import json
from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.engine.selection import Selection
from ....replayer.locations import Locator
from ....replayer.timeline import tracks

_Event = dict[str, object]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def render(selection: Selection, locator: Locator) -> Iterator[str]:
    """Yield the JSON text in pieces. Times count from `otherData.started`, the earliest start."""
    started = (p.definition.started for p in selection.run.processes if p.definition)
    origin = min(started, default=0)
    other_data = {"started": origin, "complete": not selection.run.missing_data()}
    yield f'{{"otherData":{_encode(other_data)},"traceEvents":['
    # Real pids and thread ids repeat between hosts, so new ones are assigned. They start at 1,
    # because Perfetto takes 0 for the kernel's idle thread.
    ids = itertools.count(1)
    separator = "\n"
    for process in sorted(selection.ranks, key=lambda p: _order(p, selection)):
        for event in _events(
            process, tracks.track_events(process, selection, locator), ids, origin
        ):
            yield separator + _encode(event)
            separator = ",\n"
    yield "\n]}\n"


def _order(process: Process, selection: Selection) -> tuple[bool, int]:
    return process.rank is None, selection.ranks[process] or 0


def _events(
    process: Process, track_events: Iterator[tracks.TrackEvent], ids: Iterator[int], origin: int
) -> Iterator[_Event]:
    pid = next(ids)
    tids: dict[tracks.Track, int] = {}
    definition = process.definition
    name = (
        f"{process.name} (pid {definition.pid} on {definition.host})"
        if definition
        else process.name
    )
    yield _metadata("process_name", pid, pid, name=name)
    yield _metadata("process_sort_index", pid, pid, sort_index=pid)
    for item in track_events:
        at = {"ts": max(item.time - origin, 0), "pid": pid}
        if isinstance(item, tracks.CounterValue):
            yield {"ph": "C", "name": item.counter, **at, "tid": pid, "args": {"value": item.value}}
            continue
        if item.track not in tids:
            tids[item.track] = tid = next(ids) if item.track.id else pid
            yield _metadata("thread_name", pid, tid, name=item.track.name)
            yield _metadata("thread_sort_index", pid, tid, sort_index=item.track.id)
        event: _Event = {"ph": "E"}
        if isinstance(item, tracks.Begin):
            event = {"ph": "B", "name": item.name, "cat": item.category}
        elif isinstance(item, tracks.Mark):
            event = {"ph": "i", "name": item.name, "cat": "mark", "s": "t"}
        event |= {**at, "tid": tids[item.track]}
        yield {**event, "args": item.details} if item.details else event


def _metadata(kind: str, pid: int, tid: int, **args: object) -> _Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
