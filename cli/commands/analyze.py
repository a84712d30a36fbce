"""The `tracerec analyze` command."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem

from ...analyzers import rules
from ...traces.errors import TracerecError
from .. import config, options, outputs
from ..run_analysis import AnalysisCommand

_FILE = click.Path(path_type=Path)


def _completer(*names: str) -> options.Completer:
    return lambda context, option, typed: [CompletionItem(n) for n in names if n.startswith(typed)]


_COMPLETE_RULES = _completer(*(rule.id for rule in rules.ALL))


@click.command()
@options.traces
@click.option(
    "--format",
    "formats",
    multiple=True,
    metavar="FORMAT[=FILE]",
    shell_complete=_completer(*outputs.FORMATS),
    help=f"One of {', '.join(outputs.FORMATS)}. Default: text. Repeat it as FORMAT=FILE to write "
    "several reports.",
)
@click.option(
    "-o",
    "--output",
    "files",
    multiple=True,
    type=_FILE,
    metavar="FILE",
    help="Write the report here instead of to stdout.",
)
@click.option("--each", is_flag=True, help="Analyze each trace as a separate run.")
@click.option(
    "--select",
    multiple=True,
    metavar="RULES",
    shell_complete=_COMPLETE_RULES,
    help="Report only these rules or families, separated by commas.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="RULES",
    shell_complete=_COMPLETE_RULES,
    help="Do not report these rules or families.",
)
@click.option("--steps", metavar="A:B", help="Report only on steps A to B-1.")
@click.option(
    "--fail-on",
    metavar="LEVEL",
    shell_complete=_completer(*config.FAIL_ON),
    help="The lowest severity that exits 1: error, warning (the default), note or never.",
)
@click.option("--baseline", type=_FILE, metavar="FILE", help="Suppress the findings in this file.")
@click.option("--update-baseline", is_flag=True, help="Write the current findings to the baseline.")
@click.option(
    "--config",
    "config_file",
    type=_FILE,
    metavar="FILE",
    help="Read [tool.tracerec] from here. Default: the nearest pyproject.toml that has it.",
)
@click.option("--no-config", is_flag=True, help="Do not read any pyproject.toml.")
@options.user_code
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
    "-v",
    "--verbose",
    is_flag=True,
    help="List the suppressed findings, and the outcome of every rule.",
)
def analyze(
    traces: tuple[Path, ...],
    formats: tuple[str, ...],
    files: tuple[Path, ...],
    each: bool,
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    steps: str | None,
    fail_on: str | None,
    baseline: Path | None,
    update_baseline: bool,
    config_file: Path | None,
    no_config: bool,
    user_code: tuple[str, ...],
    allow_incomplete: bool,
    jobs: int | None,
    scheduler: str | None,
    verbose: bool,
) -> int:
    """Report each fault with its line, evidence and fix.

    Several files, or a folder or zip of them, are read as one run. Exits 0 if it is clean, 1 for
    an error or a warning, and 2 if it could not be analyzed.

    \b
      tracerec analyze trace.zst
      tracerec analyze traces/ --format html -o report.html
      tracerec analyze artifact.zip --each --format github --format sarif=report.sarif
      tracerec analyze trace.zst --ignore memory,sampler/same-order --fail-on error
      tracerec analyze trace.zst --baseline baseline.json --update-baseline
    """
    if no_config and config_file is not None:
        raise TracerecError("--config and --no-config contradict each other; use only one")
    settings = (config.Config() if no_config else config.load(config_file)).with_overrides(
        "--", select, ignore, steps, fail_on, baseline, user_code, allow_incomplete
    )
    reports = outputs.plan(formats, files, each)
    return AnalysisCommand(settings, reports, each, update_baseline, jobs, scheduler, verbose).run(
        traces
    )
