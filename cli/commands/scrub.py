"""The `tracerec scrub` command."""

import getpass
from pathlib import Path

import click

from ...analyzers.scrub import records
from ...traces.sources.trace import Trace
from .. import atomic_file, options, progress, terminal


@click.command()
@options.traces
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the copy here.",
)
def scrub(traces: tuple[Path, ...], output: Path) -> None:
    """Copy a trace without its private text, for a public bug report.

    Removes source text, exception text, arguments, and host and user names. The names of files,
    functions, classes and parameters stay, and findings keep their rules and lines. Several files
    of one run are merged.

    \b
      tracerec scrub trace.zst -o public.zst
      tracerec scrub traces/ -o public.zst
    """
    trace = Trace(traces)
    with progress.reading(trace), atomic_file.writing(output, [*traces, *trace.files]) as copy:
        records.scrub(trace, copy, _current_user())
    if trace.missing_data or any(stream.missing_data for stream in trace.streams):
        terminal.log("warning: the trace is incomplete, and so is the copy")
    terminal.log(
        f"wrote {output}, which still names files, functions, classes and parameters; "
        "`tracerec export --format jsonl` shows everything in it"
    )


def _current_user() -> list[str]:
    """Return the current user's name, if any, since that user most likely recorded the trace."""
    try:
        return [getpass.getuser()]
    except (KeyError, OSError, ImportError):  # the user has no name, or the system no `pwd`
        return []
