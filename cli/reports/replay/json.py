"""The timeline and the state as JSON. Keys may be added to it; none is ever removed."""

import dataclasses
import json
import math
from typing import Any

from ....replayer.locations import Locator
from ....replayer.snapshot.types import Place
from ....replayer.timeline.entries import Calls
from ....replayer.timeline.folding import Omitted, Repeat, span_of
from ....replayer.timeline.view import RankTimeline, TimelineView
from ....traces.records.definitions import Site
from .step_ranges import Stretch, stretches

SCHEMA_VERSION = 1


def render(inspection: TimelineView) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "timelines": [_course(course) for course in inspection.timelines],
        "state": _plain(inspection.snapshot, inspection.locator),
        "complete": not inspection.missing_data,
        "warnings": inspection.missing_data + inspection.caveats,
    }
    return json.dumps(document, indent=2) + "\n"


def location(site: Site | None) -> dict[str, Any] | None:
    return {"file": site.file, "line": site.line, "source": site.source} if site else None


def _course(course: RankTimeline) -> dict[str, Any]:
    timeline = course.timeline
    end = timeline.first + span_of(timeline.steps)
    return {
        "ranks": course.ranks,
        "ending": course.ending,
        "steps": [_stretch(stretch) for stretch in stretches(timeline)],
        "unfinished": {"step": end, "calls": _calls(timeline.rest)} if timeline.rest else None,
    }


def _stretch(stretch: Stretch) -> dict[str, Any]:
    steps = {"first": stretch.first, "last": stretch.last}
    if stretch.calls is not None:
        return {**steps, "calls": _calls(stretch.calls)}
    if stretch.same_as is not None:
        return {**steps, "same_as": stretch.same_as}
    if stretch.cycle:
        return {**steps, "times": stretch.times, "cycle": list(map(_stretch, stretch.cycle))}
    return {**steps, "omitted": stretch.last - stretch.first + 1}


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


def _plain(value: Any, locator: Locator) -> Any:
    """A snapshot's fields are its keys."""
    if isinstance(value, Place):
        site = locator.line(value.stack) if value.stack else None
        return {"step": value.step, "location": location(site)}
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: _plain(getattr(value, field.name), locator) for field in fields}
    if isinstance(value, tuple):
        return [_plain(item, locator) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return value
