"""The timeline for people."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from ....replayer import formatting
from ....replayer.timeline.entries import Calls, Entry
from ....replayer.timeline.folding import Omitted, Repeat, span_of
from ....replayer.timeline.view import RankTimeline, TimelineView
from ....traces.records.definitions import Site
from ...terminal import printable
from . import state
from .step_ranges import Stretch, stretches

_INDENT = "  "

# Ranks that each went their own way would fill a terminal's history.
_COURSES_SHOWN = 8

# One long name should not push every source line off the screen.
_WIDEST_COLUMN = 56


class _Row(NamedTuple):
    depth: int
    text: str
    site: Site | None = None


def render(inspection: TimelineView) -> str:
    courses = inspection.timelines
    blocks = ["\n".join(_aligned(list(_course(course)))) for course in courses[:_COURSES_SHOWN]]
    if others := [rank for course in courses[_COURSES_SHOWN:] for rank in course.ranks]:
        blocks.append(f"Not shown: {formatting.ranks(others)}. Choose one with --rank.")
    if inspection.snapshot is not None:
        blocks.append(state.render(inspection.snapshot, inspection.locator, inspection.narrowed))
    return "\n\n".join(blocks) + "\n"


def _course(course: RankTimeline) -> Iterator[_Row]:
    timeline = course.timeline
    end = timeline.first + span_of(timeline.steps)
    title = formatting.ranks(course.ranks)
    if course.ending is not None:
        title += f": {course.ending} after {formatting.plural(end, 'step')}"
    yield _Row(0, title)
    yield from _steps(stretches(timeline), 0)
    if timeline.rest:
        yield _Row(0, f"step {end}, with no finished update")
        yield from _calls(timeline.rest, 1)


def _steps(found: Iterable[Stretch], depth: int) -> Iterator[_Row]:
    for stretch in found:
        first, last = stretch.first, stretch.last
        name = f"step {first}" if first == last else f"steps {first}-{last}"
        if stretch.calls is not None:
            yield _Row(depth, name)
            yield from _calls(stretch.calls, depth + 1)
        elif stretch.same_as is not None:
            yield _Row(depth, f"{name} as step {stretch.same_as}")
        elif stretch.cycle:
            length = (last - first + 1) // stretch.times
            yield _Row(depth, f"{name}: {stretch.times:,} times this cycle of {length:,} steps")
            yield from _steps(stretch.cycle, depth + 1)
        else:
            yield _Row(depth, f"{name} left out, as they form no cycle; see one with --step")


def _calls(calls: Calls, depth: int) -> Iterator[_Row]:
    for piece in calls:
        if isinstance(piece, Omitted):
            yield _Row(depth, f"({formatting.plural(piece.span, 'call')} left out)")
        elif not isinstance(piece, Repeat):
            yield from _entry(piece, depth, "")
        elif len(piece.body) == 1 and isinstance(only := piece.body[0], Entry):
            yield from _entry(only, depth, f"{piece.times:,} times ")
        else:
            yield _Row(depth, f"{piece.times:,} times")
            yield from _calls(piece.body, depth + 1)


def _entry(entry: Entry, depth: int, prefix: str) -> Iterator[_Row]:
    yield _Row(depth, prefix + entry.what, entry.site)
    yield from _calls(entry.inside, depth + 1)


def _aligned(rows: list[_Row]) -> Iterator[str]:
    texts = [_INDENT * row.depth + printable(row.text) for row in rows]
    places = [f"{printable(row.site.file)}:{row.site.line}" if row.site else "" for row in rows]
    text_width = _width(text for text, place in zip(texts, places, strict=True) if place)
    place_width = _width(places)
    for row, text, place in zip(rows, texts, places, strict=True):
        if row.site is None:
            yield text
        else:
            source = printable(row.site.source.strip())
            yield f"{_padded(text, text_width)}  {_padded(place, place_width)}  {source}".rstrip()


def _width(texts: Iterable[str]) -> int:
    return max((width for width in map(cell_len, texts) if width <= _WIDEST_COLUMN), default=0)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
