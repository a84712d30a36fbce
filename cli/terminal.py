"""Writes to stdout and stderr. Text from a trace is untrusted, so it is escaped first."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ..traces.errors import TracerecError

_MAX_MISSING_PARTS_SHOWN = 5

# The Unicode categories of control, formatting (such as a change of direction), separator,
# surrogate and unassigned characters. XML cannot hold some of the unassigned ones.
_UNPRINTABLE = ("Cc", "Cf", "Zl", "Zp", "Cs", "Cn")

# CI servers execute commands that appear in a job's log. GitHub reads `::error` at the start of a
# line and `##[error]` anywhere, Azure reads `##vso[...]`, and TeamCity `##teamcity[...]`.
_LEADING_COMMAND = re.compile(r"^(\s*):(?=:)")
_INLINE_COMMAND = re.compile(r"#(?=#(?:vso|teamcity)?\[)", re.IGNORECASE)


def printable(text: str) -> str:
    """Escape everything that a terminal, or a CI server that reads the log, would act on."""
    if not text.isprintable():
        text = "".join(
            ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
            for character in text
        )
    if "##" in text:
        text = _INLINE_COMMAND.sub(r"\\x23", text)
    return _LEADING_COMMAND.sub(r"\1\\x3a", text) if "::" in text else text


def wants_color() -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and sys.stdout is not None and sys.stdout.isatty()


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
            text = _INLINE_COMMAND.sub(r"\\u0023", text)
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
