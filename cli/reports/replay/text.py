"""Renders the timeline as text."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from ....analyzers.phrases import step_range
from ....replayer import formatting
from ....replayer.timeline.entries import Calls, Entry
from ....replayer.timeline.repeats import Omitted, Repeat, span_of
from ....replayer.timeline.view import RankTimeline, TimelineView
from ....traces.records.definitions import Site
from ....traces.untrusted_text import printable
from . import state
from .step_groups import StepGroup, step_groups

_INDENT = "  "

# Ranks with the same calls share a timeline. If all ranks differ, they would flood the terminal.
_MAX_TIMELINES_SHOWN = 8

# One long name should not push every source line off the screen.
_MAX_COLUMN_WIDTH = 56


class _Row(NamedTuple):
    depth: int
    text: str
    site: Site | None = None


def render(view: TimelineView) -> str:
    timelines = view.timelines
    blocks = [
        "\n".join(_aligned(list(_rank_rows(rank_timeline))))
        for rank_timeline in timelines[:_MAX_TIMELINES_SHOWN]
    ]
    if others := [
        rank for rank_timeline in timelines[_MAX_TIMELINES_SHOWN:] for rank in rank_timeline.ranks
    ]:
        blocks.append(f"Not shown: {formatting.ranks(others)}. Choose one with --rank.")
    if view.snapshot is not None:
        blocks.append(state.render(view.snapshot, view.locator, view.narrowed))
    return "\n\n".join(blocks) + "\n"


def _rank_rows(rank_timeline: RankTimeline) -> Iterator[_Row]:
    timeline = rank_timeline.timeline
    end = timeline.first + span_of(timeline.steps)
    title = formatting.ranks(rank_timeline.ranks)
    if rank_timeline.ending is not None:
        title += f": {rank_timeline.ending} after {formatting.plural(end, 'step')}"
    yield _Row(0, title)
    yield from _steps(step_groups(timeline), 0)
    if timeline.rest:
        yield _Row(0, f"step {end}, with no finished update")
        yield from _calls(timeline.rest, 1)


def _steps(groups: Iterable[StepGroup], depth: int) -> Iterator[_Row]:
    for group in groups:
        first, last = group.first, group.last
        name = step_range(first, last)
        if group.calls is not None:
            yield _Row(depth, name)
            yield from _calls(group.calls, depth + 1)
        elif group.same_as is not None:
            yield _Row(depth, f"{name} same as step {group.same_as}")
        elif group.cycle:
            length = (last - first + 1) // group.times
            yield _Row(depth, f"{name}: {group.times:,} times this cycle of {length:,} steps")
            yield from _steps(group.cycle, depth + 1)
        else:
            yield _Row(depth, f"{name} not shown, as they do not repeat; see one with --step")


def _calls(calls: Calls, depth: int) -> Iterator[_Row]:
    for piece in calls:
        if isinstance(piece, Omitted):
            yield _Row(depth, f"({formatting.plural(piece.span, 'call')} not shown)")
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
    return max((width for width in map(cell_len, texts) if width <= _MAX_COLUMN_WIDTH), default=0)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
