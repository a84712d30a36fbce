"""The `tracerec run` command."""

import importlib.metadata
import os
import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from ...recorder.settings import CORE_VARIABLE, CORES, PROBES
from ...recorder.supervisor import size_cap
from ...recorder.supervisor.output import trace_path
from ...recorder.supervisor.supervise import (
    CAPTURE_LIMIT,
    STALL_SECONDS,
    Outcome,
    Request,
    supervise,
)
from ...traces.errors import TracerecError
from ...traces.summary import why_empty
from .. import options, param_types, terminal
from ..live.beside_job import Watcher
from ..main import EXIT_ERROR

_EXIT_FINDING = 1

_SECONDS = click.FloatRange(min=0, min_open=True)
_COMPLETE_FILES = click.Path().shell_complete
_STEPS = re.compile(r"(\d{1,15}):(\d{1,15})")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=_COMPLETE_FILES,
    help="Where to write the trace; {host} and {pid} are filled in. Default: trace.zst, or "
    "trace-{host}-{pid}.zst under a job scheduler such as Slurm.",
)
@click.option(
    "--check",
    is_flag=True,
    help="Then analyze the trace, and fail if either the command or the analysis does.",
)
@click.option("--watch", is_flag=True, help="Print each finding to stderr as it arises.")
@click.option(
    "--stop-on",
    type=click.Choice(["error", "warning"]),
    help="Watch, and at a finding this severe end the job and exit 1.",
)
@options.on_finding
@click.option(
    "--ops",
    default="auto",
    metavar="auto|off|A:B",
    help="When to record every op: briefly on each new code path (auto, the default), never (off), "
    "or also throughout steps A to B-1.",
)
@click.option(
    "--stall-after",
    type=_SECONDS,
    default=STALL_SECONDS,
    metavar="SECONDS",
    help=f"Record every stack after this long without progress. Default: {STALL_SECONDS:g}.",
)
@click.option(
    "--timeout",
    type=_SECONDS,
    metavar="SECONDS",
    help="After this long without progress, record every stack, end the job and exit 124.",
)
@click.option(
    "--max-size",
    metavar="SIZE",
    help="Keep the trace under this size, such as 500MB, by dropping the middle of the run.",
)
@click.option(
    "--capture",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Save the batch, weights and ops of the first step with a NaN, a spike or an exception, "
    "for `tracerec replay --execute --capture`.",
)
@click.option(
    "--capture-limit",
    metavar="SIZE",
    help=f"The most that one rank's capture may hold. Default: {CAPTURE_LIMIT >> 30}GiB.",
)
@click.option(
    "--capture-step",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="N",
    help="Also capture this step. May be repeated.",
)
@click.option("--run-id", default="", metavar="ID", help="Name the run that this trace is part of.")
@click.option(
    "--journal-dir",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="A folder on a local disk for the ring buffers. Default: the temporary folder.",
)
@click.option(
    "--disable",
    multiple=True,
    type=click.Choice(PROBES),
    metavar="PROBE",
    help="Turn off a probe; the rules that need it are then not checked. May be repeated.",
)
@click.argument(
    "command",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="-- COMMAND...",
    shell_complete=_COMPLETE_FILES,
)
def run(
    output: str | None,
    check: bool,
    watch: bool,
    stop_on: str | None,
    on_finding: str | None,
    ops: str,
    stall_after: float,
    timeout: float | None,
    max_size: str | None,
    capture: Path | None,
    capture_limit: str | None,
    capture_step: tuple[int, ...],
    run_id: str,
    journal_dir: Path | None,
    disable: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Record COMMAND and every Python process under it.

    Exits with COMMAND's status, or 128+N if signal N ended it.

    \b
      tracerec run -- python train.py
      tracerec run --check -- python train.py
      tracerec run --stop-on error -- python train.py
      tracerec run -o runs/a.zst -- torchrun --nproc-per-node 8 train.py
    """
    if not command:
        raise TracerecError(
            "no command to record; give one, as in: tracerec run -- python train.py"
        )
    if (core := os.environ.get(CORE_VARIABLE)) and core not in CORES:
        raise TracerecError(f"{CORE_VARIABLE} is {core!r}; set it to c or python, or unset it")
    request = Request(
        command,
        trace_path(output),
        importlib.metadata.version("torch-tracerec"),
        run_id,
        journal_dir,
        disabled=(*disable, "windows") if ops == "off" else disable,
        full_window=None if ops in ("auto", "off") else _parse_window(ops),
        stall_after=stall_after,
        timeout=timeout,
        max_size=None if max_size is None else _parse_max_size(max_size),
        capture=capture,
        capture_limit=_parse_capture_limit(capture_limit),
        capture_steps=capture_step,
    )
    if capture is None and (capture_limit or capture_step):
        raise TracerecError("--capture-limit and --capture-step need --capture FOLDER; add that")
    # Load the settings first, so that a mistake in them shows now and not after hours of training.
    watcher = (
        Watcher(request.output, stop_on, on_finding) if watch or stop_on or on_finding else None
    )
    analyze = _prepare_analysis() if check or watcher else None
    if capture is not None:
        _prepare_captures(capture, disable)
    outcome = supervise(request, terminal.log, watcher.should_stop if watcher else lambda: False)
    stopped = f"no progress for {timeout:g} s, so the job was ended; " if outcome.timed_out else ""
    if watcher is not None:
        watcher.finish()
        if outcome.was_stopped or (watcher.has_stopping_finding and not outcome.status):
            outcome = replace(outcome, status=_EXIT_FINDING)
    if outcome.was_stopped:
        stopped = f"the job was ended for a finding (--stop-on {stop_on}); "
    terminal.log(stopped + _closing_message(request.output, outcome, advise=not check))
    if analyze is None or not check:
        return outcome.status
    status = EXIT_ERROR
    try:
        if request.output.is_file() and not _recorded_nothing(outcome):
            status = analyze([request.output])
    except TracerecError as error:
        terminal.log(f"error: {error}")
    return outcome.status or status


def _prepare_analysis() -> Callable[[list[Path]], int]:
    # Imported here, so that a plain `run` does not pay for importing the analyzers.
    from .. import config
    from ..run_analysis import AnalysisCommand

    return AnalysisCommand(config.load()).run


def _recorded_nothing(outcome: Outcome) -> bool:
    return outcome.end is not None and not (outcome.end.streams or outcome.nested)


def _parse_window(text: str) -> tuple[int, int]:
    match = _STEPS.fullmatch(text)
    if match is None or int(match[1]) >= int(match[2]):
        raise TracerecError(
            f"--ops {text} is not auto, off or a range of steps; 100:102 means steps 100 and 101"
        )
    return int(match[1]), int(match[2])


def _parse_max_size(text: str) -> int:
    if (size := param_types.parse_size(text, "--max-size")) < size_cap.SMALLEST:
        raise TracerecError(f"--max-size {text} is too small for any trace; give 1MB or more")
    return size


def _parse_capture_limit(text: str | None) -> int:
    return CAPTURE_LIMIT if text is None else param_types.parse_size(text, "--capture-limit")


def _prepare_captures(folder: Path, disabled: tuple[str, ...]) -> None:
    """Make sure now that a capture could be made, and not when the job has gone wrong."""
    if needed := {"modules", "backward"}.intersection(disabled):
        raise TracerecError(f"--capture needs the {min(needed)} probe; do not disable it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TracerecError(
            f"cannot write captures to {folder}: {error.strerror}; choose another folder"
        ) from None


def _closing_message(path: Path, outcome: Outcome, advise: bool) -> str:
    if _recorded_nothing(outcome):
        return f"nothing was recorded in {path}: {why_empty(outcome.end)}"
    if not path.exists():
        return f"{path} was removed while the job ran, so there is no trace; record again"
    what = "trace" if outcome.end is not None else "an incomplete trace was"
    name = f"./{path}" if str(path).startswith("-") else str(path)
    trimmed = ", without the middle of the run (--max-size)" if outcome.is_trimmed else ""
    advice = f"; next: tracerec analyze {shlex.quote(name)}" if advise else ""
    return f"{what} written to {path}{trimmed}{advice}"
