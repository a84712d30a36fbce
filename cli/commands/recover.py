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
    help="The --journal-dir that `tracerec run` was given. Default: the temporary folder.",
)
def recover(trace: Path, journal_dir: Path | None) -> None:
    """Complete a trace whose `tracerec run` was killed.

    Appends the events that are still in the job's ring buffers. Run it on the host that recorded
    the trace.

    \b
      tracerec recover trace.zst
    """
    Trace([trace])  # raises a clear error if the file is not a trace
    recovered, running = recovery.recover(trace, journal_dir)
    advice = f"next: tracerec analyze {shlex.quote(str(trace))}"
    if running:
        advice = f"{running} still being written, so recover again when the job has ended"
    noun = "ring buffer" if recovered == 1 else "ring buffers"
    terminal.log(f"added {recovered} {noun} to {trace}; {advice}")
