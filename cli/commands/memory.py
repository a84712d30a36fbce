"""The `tracerec memory` command."""

from pathlib import Path

import click

from ...replayer.engine.observer import Observer
from ...replayer.engine.run import Run
from ...replayer.locations import Locator
from ...replayer.peak_memory.estimate import Query, estimate_peak
from ...replayer.peak_memory.profile import LARGEST_BATCH
from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from .. import options, param_types, progress, terminal
from ..reports import memory as memory_report


@click.command()
@options.traces
@click.option("--batch-size", type=int, metavar="N", help="Predict the peak at this batch size.")
@click.option(
    "--capacity", metavar="SIZE", help="Find the largest batch that fits, as in 80GiB or 500MB."
)
@click.option(
    "--recorded-batch-size",
    type=int,
    metavar="N",
    help="The batch size of the recorded run. Default: read from the trace.",
)
@click.option("--rank", type=int, metavar="R", help="The rank to report on. Default: the lowest.")
@options.user_code
@options.report_format
def memory(
    traces: tuple[Path, ...],
    batch_size: int | None,
    capacity: str | None,
    recorded_batch_size: int | None,
    rank: int | None,
    user_code: tuple[str, ...],
    format_name: str,
) -> None:
    """Break down peak memory, and predict it for another batch size.

    The peak counts live tensors. It is a lower bound unless the run was recorded with --ops.

    \b
      tracerec run --ops 1:3 -- python train.py
      tracerec memory trace.zst
      tracerec memory trace.zst --batch-size 256
      tracerec memory trace.zst --capacity 80GiB --format json
    """
    _check_batch_size("--batch-size", batch_size)
    _check_batch_size("--recorded-batch-size", recorded_batch_size)
    limit = None if capacity is None else param_types.parse_size(capacity, "--capacity")
    run = Run(trace := Trace(traces))
    with progress.reading(trace):
        for _ in run.replay(lambda state: Observer()):
            pass
    run.refuse_other_runs()
    estimate = estimate_peak(run, Query(rank, batch_size, limit, recorded_batch_size))
    report = memory_report.MemoryReport(estimate, Locator(user_code), run)
    terminal.write(report.as_json() if format_name == "json" else report.as_text())
    for caveat in run.caveats():
        terminal.log(f"warning: {caveat}")
    if run.missing_data():
        terminal.log("warning: the trace is incomplete; `tracerec info` says what is missing")


def _check_batch_size(option: str, size: int | None) -> None:
    if size is not None and not 1 <= size <= LARGEST_BATCH:
        raise TracerecError(f"{option} {size} is out of range; give 1 to {LARGEST_BATCH:,}")
