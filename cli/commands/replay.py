"""The `tracerec replay` command."""

import functools
from pathlib import Path

import click

from ...replayer.locations import Locator
from ...replayer.timeline.view import build_view
from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from .. import options, progress, terminal
from ..reports.replay import json as replay_json
from ..reports.replay import text as replay_text


@click.command()
@options.traces
@click.option(
    "--step",
    type=click.IntRange(min=0),
    metavar="N",
    help="Show this step's calls, and the state after its update.",
)
@click.option(
    "--rank",
    type=click.IntRange(min=0),
    metavar="R",
    help="Show only this rank. Default: every rank's calls, and the lowest rank's state.",
)
@click.option("--parameter", metavar="NAME", help="Show this parameter, or those of this module.")
@options.user_code
@click.option(
    "--execute",
    "run",
    is_flag=True,
    help="Re-execute an op window on meta tensors, by default the failing one. Needs torch.",
)
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write that window as a script that needs only torch.",
)
@click.option(
    "--capture",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Re-execute or export a step that `run --capture` saved there, with its values.",
)
@options.report_format
def replay(
    traces: tuple[Path, ...],
    step: int | None,
    rank: int | None,
    parameter: str | None,
    user_code: tuple[str, ...],
    run: bool,
    export: Path | None,
    capture: Path | None,
    format_name: str,
) -> int:
    """Step through a recorded run, or re-execute part of it.

    Prints the calls of each step with their source lines, and collapses repeats. --execute exits 0
    if the window ran without error, 1 if a failure reproduced, and 2 if it cannot be replayed.

    \b
      tracerec replay trace.zst
      tracerec replay trace.zst --step 120 --rank 1
      tracerec replay trace.zst --parameter head.weight
      tracerec replay trace.zst --execute --export repro.py
      tracerec replay trace.zst --execute --capture captures
    """
    if run or export is not None:
        if parameter is not None or user_code:
            raise TracerecError(
                "--parameter and --user-code apply to the timeline, not to --execute or --export; "
                "remove them"
            )
        from .execute import execute, execute_capture

        command = functools.partial(execute_capture, folder=capture) if capture else execute
        return command(traces, rank=rank, step=step, form=format_name, export=export, run=run)
    if capture is not None:
        raise TracerecError("--capture needs --execute or --export; add one")

    with progress.reading(trace := Trace(traces)):
        view = build_view(trace, Locator(user_code), rank, step, parameter)
    terminal.write((replay_json if format_name == "json" else replay_text).render(view))
    terminal.warn_incomplete(view.missing_data, view.caveats)
    return 0
