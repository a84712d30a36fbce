"""Writes to stdout and stderr. Text from a trace is untrusted, so it is escaped first."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from ..traces.errors import TracerecError
from ..traces.untrusted_text import INLINE_COMMAND, printable

_MAX_MISSING_PARTS_SHOWN = 5


def wants_color(stream: TextIO | None = None) -> bool:
    """Ask of stdout, unless another stream is given."""
    stream = stream or sys.stdout
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and stream is not None and stream.isatty()


def log(message: str) -> None:
    """Print one line to stderr. Errors are ignored, because a job may outlive its terminal."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"tracerec: {printable(message)}", file=sys.stderr, flush=True)


def warn_incomplete(
    missing_data: Sequence[str],
    caveats: Sequence[str] = (),
    run: str = "",
    preamble: str = "the trace is incomplete: ",
) -> None:
    """Print a trace's caveats and missing data. `run` is a prefix that names the run."""
    for warning in (
        *caveats,
        *(preamble + part for part in missing_data[:_MAX_MISSING_PARTS_SHOWN]),
    ):
        log(f"warning: {run}{warning}")
    if len(missing_data) > _MAX_MISSING_PARTS_SHOWN:
        log(f"warning: {run}more is missing; `tracerec info` lists it all")


def write(text: str, destination: Path | None = None) -> None:
    """Write a report to a file, or to stdout if `destination` is None."""
    try:
        if destination is not None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_text(text, encoding="utf-8")
        elif sys.stdout is not None:
            # Only JSON has not been through `printable`, and this escape does not change a JSON
            # value.
            text = INLINE_COMMAND.sub(r"\\u0023", text)
            encoding = sys.stdout.encoding or "utf-8"
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"to {destination}" if destination else "the output"
        raise TracerecError(
            f"cannot write {where}: {error.strerror}; choose another place"
        ) from None
