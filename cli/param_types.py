"""Parses the sizes and step ranges in command-line options."""

import re
import sys
from decimal import Decimal

from ..traces.errors import TracerecError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(b|ib?)?|b)?", re.IGNORECASE | re.ASCII)
_STEPS = re.compile(r"(\d{0,15}):(\d{0,15})")


def parse_size(text: str, option: str) -> int:
    """Return a size in bytes. `GB` is decimal; `GiB` and a bare `G` are binary, as in Slurm."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or not Decimal(match[1]):
        raise TracerecError(f"{option} {text!r} is not a size; use 80GiB, 500MB or plain bytes")
    base = 1000 if (match[3] or "").lower() == "b" else 1024
    return int(Decimal(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))


def parse_steps(text: str, option: str) -> range:
    """Parse `A:B` as the steps from A to B-1. Either end may be omitted."""
    match = _STEPS.fullmatch(text.strip())
    steps = match and range(int(match[1] or 0), int(match[2] or sys.maxsize))
    if not steps:
        raise TracerecError(
            f"{option} {text} is not a range of steps; 100:102 means steps 100 and 101, "
            "and either end may be omitted"
        )
    return steps
