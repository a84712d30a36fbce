"""The `tracerec export` command."""

from pathlib import Path

import click

from ...replayer.engine.selection import select
from ...replayer.locations import Locator
from ...traces.sources.trace import Trace
from .. import atomic_file, options, param_types, progress, terminal
from ..reports.export import jsonl, perfetto

_RENDERERS = {"perfetto": perfetto.render, "jsonl": jsonl.render}


@click.command()
@options.traces
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(_RENDERERS)),
    help="A timeline for ui.perfetto.dev, or every record as a line of JSON. "
    "Default: jsonl if FILE ends in .jsonl, and otherwise perfetto.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write here instead of to stdout.",
)
@click.option("--steps", metavar="A:B", help="Only steps A to B-1. Either end may be omitted.")
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="R",
    help="Only this rank and its DataLoader workers. May be repeated.",
)
@options.user_code
def export(
    traces: tuple[Path, ...],
    format_name: str | None,
    output: Path | None,
    steps: str | None,
    ranks: tuple[int, ...],
    user_code: tuple[str, ...],
) -> None:
    """Export the events for Perfetto or your own scripts.

    \b
      tracerec export trace.zst --format perfetto -o timeline.json
      tracerec export trace.zst --steps 100:110 --rank 0 -o timeline.json
      tracerec export trace.zst --format jsonl -o events.jsonl
    """
    format_name = format_name or (
        "jsonl" if output is not None and output.suffix == ".jsonl" else "perfetto"
    )
    chosen_steps = None if steps is None else param_types.parse_steps(steps, "--steps")
    trace = Trace(traces)
    selection = select(trace, ranks, chosen_steps)
    pieces = _RENDERERS[format_name](selection, Locator(user_code))
    if output is None:
        for piece in pieces:
            terminal.write(piece)
    else:
        with progress.reading(trace), atomic_file.writing(output, [*traces, *trace.files]) as file:
            file.writelines(piece.encode() for piece in pieces)
    terminal.warn_incomplete(selection.run.missing_data(), selection.run.caveats())
