import os
from pathlib import Path

import click

from ...analyzers import analysis
from ...analyzers.findings import Report
from ...traces.errors import TracerecError
from ...traces.reader import Trace, is_trace
from .. import options, terminal
from ..main import COULD_NOT
from ..progress import progress_bar
from ..reports import json_report, text_report
from ..workers import workers_for

_FOUND = 1
_WARNINGS_SHOWN = 5


@click.command()
@options.traces
@options.form
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the report here instead of to stdout.",
)
@click.option(
    "--user-code",
    multiple=True,
    metavar="PACKAGE",
    help="Count this installed package as your own code. May be repeated.",
)
@click.option(
    "--allow-incomplete", is_flag=True, help="Exit 0 on an incomplete trace with no finding."
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Replay ranks in N processes. Default: one for each core, if the trace is large.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Replay ranks on this Dask cluster instead.")
@click.option(
    "-v", "--verbose", is_flag=True, help="List the rules that passed or were not checked."
)
def analyze(
    traces: tuple[Path, ...],
    form: str,
    output: Path | None,
    user_code: tuple[str, ...],
    allow_incomplete: bool,
    jobs: int | None,
    scheduler: str | None,
    verbose: bool,
) -> int:
    """Name the faulty line, the evidence and the fix.

    Several files, or a folder of them, are read as one run. Exits 0 if it is clean, 1 for an error
    or a warning, and 2 if it could not be judged.

    \b
      tracerec analyze trace.zst
      tracerec analyze traces/ --format json -o report.json
    """
    if output is not None and os.path.isfile(output) and is_trace(output):
        raise TracerecError(f"{output} is a trace, and -o would overwrite it; choose another name")
    trace = Trace(traces)
    with workers_for(trace, jobs, scheduler) as workers, progress_bar(trace) as on_read:
        report = analysis.analyze(trace, user_code, workers, on_read)
    if form == "json":
        text = json_report.render(report)
    else:
        text = text_report.render(report, verbose, color=output is None and terminal.wants_color())
    terminal.write(text, output)
    _warn(report)
    if report.has_alarms:
        return _FOUND
    return 0 if report.complete or allow_incomplete else COULD_NOT


def _warn(report: Report) -> None:
    for doubt in report.doubts:
        terminal.tell(f"warning: {doubt}")
    for loss in report.losses[:_WARNINGS_SHOWN]:
        terminal.tell(f"warning: the trace is incomplete: {loss}")
    if len(report.losses) > _WARNINGS_SHOWN:
        terminal.tell("warning: more is missing; `tracerec info` lists it all")
