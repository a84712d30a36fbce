"""Sizes as people write them."""

import re
from decimal import Decimal

from ..traces.errors import TracerecError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(b|ib?)?|b)?", re.IGNORECASE | re.ASCII)


def bytes_in(text: str, option: str) -> int:
    """`GB` is decimal. `GiB` is binary, and so is a bare `G`, as it is for Slurm and Docker."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or not Decimal(match[1]):
        raise TracerecError(f"{option} {text!r} is no size; write it as 80GiB, 500MB or in bytes")
    base = 1000 if (match[3] or "").lower() == "b" else 1024
    return int(Decimal(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))
