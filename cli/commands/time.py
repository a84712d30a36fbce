"""The `tracerec time` command."""

from pathlib import Path

import click

from ...replayer import formatting
from ...replayer.engine.observer import Observer
from ...replayer.engine.run import Run
from ...replayer.locations import Locator
from ...replayer.state.timing import DEFAULT_SAMPLES
from ...replayer.state.training_state import State
from ...replayer.step_times import split_steps
from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from ...traces.summary import why_empty
from .. import options, progress, terminal
from ..reports import time as time_report

# The steps that are sampled, of all processes together.
_SAMPLES = 8192


@click.command()
@options.traces
@click.option(
    "--rank", type=click.IntRange(min=0), metavar="R", help="Show only this rank. Default: all."
)
@options.user_code
@options.report_format
def time(
    traces: tuple[Path, ...], rank: int | None, user_code: tuple[str, ...], format_name: str
) -> None:
    """Show where the time of a step goes, on each rank.

    Splits a step into data wait, forward, backward, waiting for peers, update and the rest. Gives
    the medians and the slowest steps, by the host's clock.

    \b
      tracerec time trace.zst
      tracerec time trace.zst --rank 1 --format json
    """
    run = Run(trace := Trace(traces))
    samples = max(DEFAULT_SAMPLES, _SAMPLES // max(1, len(run.streams())))

    def watch(state: State) -> Observer:
        state.timing.kept.max_samples = samples
        return Observer()

    with progress.reading(trace):
        for _ in run.replay(watch):
            pass
    run.refuse_other_runs()
    if not run.ranks:
        raise TracerecError(
            f"nothing was recorded in {traces[0]}: {why_empty(run.recordings[0].end)}"
        )
    if rank is not None and rank not in run.ranks:
        raise TracerecError(f"the trace has no rank {rank}; it has {formatting.ranks(run.ranks)}")
    locator = Locator(user_code)
    rows = [
        time_report.summarize(times, locator)
        for group in run.groups()
        for times in split_steps(group)
        if times.samples and rank in (None, times.process.rank)
    ]
    terminal.warn_incomplete(run.missing_data(), run.caveats())
    if not rows:
        raise TracerecError(
            "no step could be timed: the first step and those with op windows are left out; "
            "record more steps, or use `tracerec run --ops off`"
        )
    rows.sort(key=lambda row: row.rank)
    render = time_report.as_json if format_name == "json" else time_report.as_text
    terminal.write(render(rows, run.missing_data()))
