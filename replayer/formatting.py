"""Formats counts, sizes, ranks and the names of calls for people."""

import itertools
from collections.abc import Iterable

from ..traces.records import events
from .state.calls import Call, Failure
from .state.training_state import State

_LONGEST_QUOTE = 160

_BINARY_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")

# c10d's names for what users call by another.
_PUBLIC_NAMES = {"allgather": "all_gather", "allreduce": "all_reduce", "alltoall": "all_to_all"}


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def size(count: float) -> str:
    for unit in _BINARY_UNITS:
        if abs(count) < 1024 or unit == _BINARY_UNITS[-1]:
            break
        count /= 1024
    return f"{count:.1f} {unit}" if abs(count) < 10 and unit != "bytes" else f"{count:.0f} {unit}"


def quote(failure: Failure) -> str:
    """The exception's name and the start of its message."""
    text = next((line.strip() for line in failure.message.splitlines() if line.strip()), "")
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE].rstrip() + "..."
    return f"{failure.name}: {text}" if text else failure.name


def clear(state: State, call: Call[events.ZeroGrad]) -> str:
    event = call.event
    owner = (
        state.module_name(event.module) if event.module else state.optimizers[event.optimizer].name
    )
    return f"{owner}.zero_grad()"


def ranks(numbers: Iterable[int | None]) -> str:
    """As in "ranks 0-3, 7"."""
    known = sorted({number for number in numbers if number is not None})
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(known), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if len(known) == 1 else f"ranks {listed}"


def collective(operation: str) -> str:
    name = operation.strip("_").removesuffix("_base")
    return _PUBLIC_NAMES.get(name, name)
