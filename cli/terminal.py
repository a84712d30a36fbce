"""Writing for people. Text from a trace is a stranger's, and must stay text."""

import contextlib
import os
import sys
import unicodedata
from pathlib import Path

from ..traces.errors import TracerecError

# Control, formatting (such as a change of direction), separator and surrogate characters.
_UNPRINTABLE = ("Cc", "Cf", "Zl", "Zp", "Cs")


def printable(text: str) -> str:
    """With whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
        for character in text
    )


def wants_color() -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and sys.stdout is not None and sys.stdout.isatty()


def tell(message: str) -> None:
    """One line on stderr, if there still is one: a job may outlive its terminal."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"tracerec: {printable(message)}", file=sys.stderr, flush=True)


def write(text: str, destination: Path | None = None) -> None:
    try:
        if destination is not None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_text(text, encoding="utf-8")
        elif sys.stdout is not None:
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
