"""The `tracerec diff` command."""

from pathlib import Path

import click

from ...analyzers.diff.any_seed import changes_between
from ...analyzers.diff.compare import compare
from ...replayer.locations import Locator
from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from .. import options, progress, terminal
from ..main import EXIT_ERROR
from ..reports import changes
from ..reports import diff as diff_report

_EXIT_DIFFERENT = 1


@click.command()
@click.argument("good", type=click.Path(path_type=Path))
@click.argument("bad", type=click.Path(path_type=Path))
@click.option(
    "--tolerance",
    type=float,
    default=0.0,
    metavar="X",
    help="Let losses and gradient norms differ by this fraction, and do not compare weights.",
)
@click.option("--any-seed", is_flag=True, help="List all differences that a seed does not explain.")
@options.user_code
@options.report_format
def diff(
    good: Path,
    bad: Path,
    tolerance: float,
    any_seed: bool,
    user_code: tuple[str, ...],
    format_name: str,
) -> int:
    """Find the first step at which two runs diverge.

    Each run is a trace, or a folder of them. Exits 0 if they match, 1 if they do not, and 2 if
    they could not be compared to the end.

    \b
      tracerec diff good.zst bad.zst
      tracerec diff monday/ tuesday/ --tolerance 1e-4
      tracerec diff good.zst bad.zst --any-seed
    """
    if not 0 <= tolerance < 1:
        raise TracerecError(f"--tolerance is {tolerance}; give a fraction below 1, such as 1e-4")
    if any_seed and tolerance:
        raise TracerecError("--any-seed compares no single values; remove --tolerance")
    runs = Trace([good]), Trace([bad])
    if any_seed:
        with progress.reading(*runs):
            found = changes_between(*runs, Locator(user_code))
        terminal.write((changes.as_json if format_name == "json" else changes.as_text)(found))
        terminal.warn_incomplete(found.missing_data, found.not_compared, preamble="")
        return _EXIT_DIFFERENT if found.changes else EXIT_ERROR if found.missing_data else 0
    with progress.reading(*runs):
        comparison = compare(*runs, Locator(user_code), tolerance)
    terminal.write(
        (diff_report.as_json if format_name == "json" else diff_report.as_text)(comparison)
    )
    terminal.warn_incomplete(comparison.missing_data, preamble="")
    if comparison.difference is not None:
        return _EXIT_DIFFERENT
    return EXIT_ERROR if comparison.missing_data else 0
