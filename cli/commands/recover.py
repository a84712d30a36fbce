"""The `tracerec recover` command."""

import shlex
from pathlib import Path

import click

from ...recorder.supervisor import recovery
from ...traces.sources.trace import Trace
from .. import terminal


@click.command()
@click.argument("trace", type=click.Path(path_type=Path, dir_okay=False))
@click.option(
    "--journal-dir",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="As it was given to `tracerec run`. Default: the temporary folder.",
)
def recover(trace: Path, journal_dir: Path | None) -> None:
    """Complete a trace whose `tracerec run` was killed.

    Appends what the job's processes wrote to their journals and nobody collected. Run it on the
    host that recorded the trace.

    \b
      tracerec recover trace.zst
    """
    Trace([trace])  # raises a clear error if the file is not a trace
    journals, running = recovery.recover(trace, journal_dir)
    advice = f"next: tracerec analyze {shlex.quote(str(trace))}"
    if running:
        advice = f"{running} still being written, so recover again when the job has ended"
    noun = "journal" if journals == 1 else "journals"
    terminal.log(f"added {journals} {noun} to {trace}; {advice}")
