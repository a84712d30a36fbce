"""The `--execute` and `--export` options of `tracerec replay`."""

import importlib
import os
from pathlib import Path

from ...replayer.capture import isolation
from ...replayer.capture.selection import select
from ...replayer.reexecute.outcome import SCRIPT_START, Result
from ...replayer.reexecute.select_window import select_window
from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from .. import progress, terminal
from ..reports.replay import capture as capture_report
from ..reports.replay import execution

_EXIT_REPRODUCED = 1


def execute(
    traces: tuple[Path, ...],
    *,
    rank: int | None,
    step: int | None,
    form: str,
    export: Path | None,
    run: bool,
) -> int:
    """Re-execute an op window, print the outcome, and return the exit status.

    The window is executed even for `--export` alone, so that a script is written only if it behaves
    as the recorded run did.
    """
    with progress.reading(trace := Trace(traces)):
        window = select_window(trace, rank, step)
    terminal.warn_incomplete(window.missing_data)
    _require_torch("--execute" if run else "--export")
    from ...replayer.reexecute import interpreter, script

    if export is not None:
        _refuse_to_overwrite(export)
    module, outcome = interpreter.re_execute(window)
    is_replayed = outcome.result is not Result.NOT_REPRODUCED
    fails = outcome.result is Result.REPRODUCED
    written = export if is_replayed else None
    if written is not None:
        terminal.write(script.render(module, fails), written)
    render = execution.as_json if form == "json" else execution.as_text
    terminal.write(render(outcome, written))
    return _exit_status(outcome.result, outcome.reason, "window", export, run)


def execute_capture(
    traces: tuple[Path, ...],
    folder: Path,
    *,
    rank: int | None,
    step: int | None,
    form: str,
    export: Path | None,
    run: bool,
) -> int:
    """Replay a captured step with its values, print the outcome, and return the exit status."""
    with progress.reading(trace := Trace(traces)):
        selection = select(trace, folder, rank, step)
    terminal.warn_incomplete(selection.missing_data)
    _require_torch("--capture")
    if export is not None:
        _refuse_to_overwrite(export)
    outcome = isolation.replay(selection, with_script=export is not None)
    written = None if outcome.result is Result.NOT_REPRODUCED else export
    if written is not None:
        terminal.write(outcome.script, written)
    capture = next(each for each in selection.candidates if each.rank == outcome.rank)
    render = capture_report.as_json if form == "json" else capture_report.as_text
    terminal.write(render(capture, outcome, written))
    return _exit_status(outcome.result, outcome.reason, "step", export, run)


def _exit_status(result: Result, reason: str, what: str, export: Path | None, run: bool) -> int:
    if result is Result.NOT_REPRODUCED:
        unwritten = f", so {export} was not written" if export is not None else ""
        raise TracerecError(f"this {what} cannot be replayed{unwritten}: {reason}")
    return _EXIT_REPRODUCED if run and result is Result.REPRODUCED else 0


def _require_torch(option: str) -> None:
    try:
        importlib.import_module("torch.fx")
    except ImportError:
        raise TracerecError(
            f"{option} needs PyTorch; install it with `pip install torch` (a CPU build will do)"
        ) from None


def _refuse_to_overwrite(path: Path) -> None:
    """Raise unless the file is empty or an earlier export. It might be a trace or a script."""
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            start = file.read(len(SCRIPT_START))
    except OSError as error:
        raise TracerecError(
            f"{path} cannot be read: {error.strerror}; choose another name"
        ) from None
    if start not in (b"", SCRIPT_START.encode()):
        raise TracerecError(f"{path} exists, and --export would overwrite it; choose another name")
