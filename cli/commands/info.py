"""The `tracerec info` command."""

from pathlib import Path

import click

from ...replayer.engine.observer import Observer
from ...replayer.engine.run import Run
from ...traces.sources.trace import Trace
from .. import options, progress, terminal
from ..reports import info as info_report


@click.command()
@options.traces
@options.report_format
def info(traces: tuple[Path, ...], format_name: str) -> None:
    """Show what was recorded, and how each process ended.

    \b
      tracerec info trace.zst
    """
    run = Run(Trace(traces))
    with progress.reading(run.trace):
        for _ in run.replay(lambda state: Observer()):
            pass
    terminal.write(info_report.as_json(run) if format_name == "json" else info_report.as_text(run))
    if run.missing_data():
        terminal.log("warning: the trace is incomplete")
