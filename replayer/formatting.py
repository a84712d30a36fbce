"""Formats counts, sizes, ranks and the names of calls for people."""

import itertools
import re
from collections.abc import Iterable

from ..traces.records import events
from ..traces.records.definitions import Site
from .state.calls import Call, Failure
from .state.training_state import State

_MAX_QUOTE_LENGTH = 160

_CELL = re.compile(r"cell \d+")

_BINARY_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")

# The operations that c10d and `torch.distributed` spell differently.
_PUBLIC_NAMES = {"allgather": "all_gather", "allreduce": "all_reduce", "alltoall": "all_to_all"}


def plural(count: int, noun: str, nouns: str = "") -> str:
    """Return a count with its noun, as in "1,024 ranks". `nouns` is an irregular plural."""
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def size(count: float) -> str:
    """Format a number of bytes, as in "1.5 GiB"."""
    for unit in _BINARY_UNITS:
        if abs(count) < 1024 or unit == _BINARY_UNITS[-1]:
            break
        count /= 1024
    return f"{count:.1f} {unit}" if abs(count) < 10 and unit != "bytes" else f"{count:.0f} {unit}"


def duration(seconds: float) -> str:
    """Format a length of time, as in "8 s" or "30 min"."""
    return f"{seconds / 60:,.0f} min" if seconds >= 120 else f"{seconds:.0f} s"


def seconds(count: float) -> str:
    """Format the time of a step or of a part of one, as in "0.42 ms" or "1.30 s"."""
    value, unit = (count, "s") if count >= 1 else (count * 1000, "ms")
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def place(site: Site) -> str:
    """Name a line, as in "train.py:5" or "cell 3, line 5"."""
    is_cell = _CELL.fullmatch(site.file)
    return f"{site.file}, line {site.line}" if is_cell else f"{site.file}:{site.line}"


def quote(failure: Failure) -> str:
    """Return an exception's name and the start of its message."""
    text = next((line.strip() for line in failure.message.splitlines() if line.strip()), "")
    if len(text) > _MAX_QUOTE_LENGTH:
        text = text[:_MAX_QUOTE_LENGTH].rstrip() + "..."
    return f"{failure.name}: {text}" if text else failure.name


def clear(state: State, call: Call[events.ZeroGrad]) -> str:
    """Name a `zero_grad` call by its module or optimizer, as in "Adam.zero_grad()"."""
    event = call.event
    owner = (
        state.module_name(event.module) if event.module else state.optimizers[event.optimizer].name
    )
    return f"{owner}.zero_grad()"


def ranks(numbers: Iterable[int | None]) -> str:
    """Format a set of ranks, as in "ranks 0-3, 7"."""
    known = sorted({number for number in numbers if number is not None})
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(known), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if len(known) == 1 else f"ranks {listed}"


def collective(operation: str) -> str:
    """Return the `torch.distributed` name of one of c10d's operations."""
    name = operation.strip("_").removesuffix("_base")
    return _PUBLIC_NAMES.get(name, name)
