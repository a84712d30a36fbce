"""The timeline and the state as JSON. Keys may be added to it; none is ever removed."""

import dataclasses
import json
import math
from typing import Any

from ....replayer.locations import Locator
from ....replayer.snapshot.types import Place
from ....replayer.timeline.entries import Calls
from ....replayer.timeline.repeats import Omitted, Repeat, span_of
from ....replayer.timeline.view import RankTimeline, TimelineView
from ....traces.records.definitions import Site
from .step_groups import StepGroup, step_groups

SCHEMA_VERSION = 1


def render(view: TimelineView) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "timelines": [_rank_timeline(rank_timeline) for rank_timeline in view.timelines],
        "state": _json_value(view.snapshot, view.locator),
        "complete": not view.missing_data,
        "warnings": view.missing_data + view.caveats,
    }
    return json.dumps(document, indent=2) + "\n"


def location(site: Site | None) -> dict[str, Any] | None:
    return {"file": site.file, "line": site.line, "source": site.source} if site else None


def _rank_timeline(rank_timeline: RankTimeline) -> dict[str, Any]:
    timeline = rank_timeline.timeline
    end = timeline.first + span_of(timeline.steps)
    return {
        "ranks": rank_timeline.ranks,
        "ending": rank_timeline.ending,
        "steps": [_step_group(group) for group in step_groups(timeline)],
        "unfinished": {"step": end, "calls": _calls(timeline.rest)} if timeline.rest else None,
    }


def _step_group(group: StepGroup) -> dict[str, Any]:
    steps = {"first": group.first, "last": group.last}
    if group.calls is not None:
        return {**steps, "calls": _calls(group.calls)}
    if group.same_as is not None:
        return {**steps, "same_as": group.same_as}
    if group.cycle:
        return {**steps, "times": group.times, "cycle": list(map(_step_group, group.cycle))}
    return {**steps, "omitted": group.last - group.first + 1}


def _calls(calls: Calls) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for piece in calls:
        if isinstance(piece, Omitted):
            found.append({"omitted": piece.span})
        elif isinstance(piece, Repeat):
            found.append({"times": piece.times, "calls": _calls(piece.body)})
        else:
            inside = _calls(piece.inside)
            found.append({"call": piece.what, "location": location(piece.site), "calls": inside})
    return found


def _json_value(value: Any, locator: Locator) -> Any:
    """Convert a snapshot to JSON values. The field names of its dataclasses become the keys."""
    if isinstance(value, Place):
        site = locator.line(value.stack) if value.stack else None
        return {"step": value.step, "location": location(site)}
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: _json_value(getattr(value, field.name), locator) for field in fields}
    if isinstance(value, tuple):
        return [_json_value(item, locator) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return value
