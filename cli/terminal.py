"""Writing for people. Text from a trace is a stranger's, and must stay text."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ..traces.errors import TracerecError

_LOSSES_SHOWN = 5

# Control, formatting (such as a change of direction), separator, surrogate and unassigned
# characters. XML cannot hold some of the last.
_UNPRINTABLE = ("Cc", "Cf", "Zl", "Zp", "Cs", "Cn")

# CI servers obey commands in a job's output: GitHub `::error` at the start of a line, and anywhere
# in one `##[error]`, as Azure does `##vso[...]` and TeamCity `##teamcity[...]`.
_LEADING_COMMAND = re.compile(r"^(\s*):(?=:)")
_INLINE_COMMAND = re.compile(r"#(?=#(?:vso|teamcity)?\[)", re.IGNORECASE)


def printable(text: str) -> str:
    """With whatever a terminal, or a CI server that reads the log, would act on spelled out."""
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


def tell(message: str) -> None:
    """One line on stderr, if there still is one: a job may outlive its terminal."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"tracerec: {printable(message)}", file=sys.stderr, flush=True)


def warn_of(
    losses: Sequence[str],
    doubts: Sequence[str] = (),
    run: str = "",
    preamble: str = "the trace is incomplete: ",
) -> None:
    """What a trace lacks, and why it may not be of one run. `run` tells it from other runs."""
    for warning in (*doubts, *(preamble + loss for loss in losses[:_LOSSES_SHOWN])):
        tell(f"warning: {run}{warning}")
    if len(losses) > _LOSSES_SHOWN:
        tell(f"warning: {run}more is missing; `tracerec info` lists it all")


def write(text: str, destination: Path | None = None) -> None:
    try:
        if destination is not None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_text(text, encoding="utf-8")
        elif sys.stdout is not None:
            # What has not been through `printable` is JSON, where this escape changes no value.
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
