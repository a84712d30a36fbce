"""Reading a trace's events and state from Python."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..traces.api import IncompleteTraceWarning
from ..traces.records import events
from ..traces.records.definitions import Site
from ..traces.records.kinds import KIND_NAMES
from ..traces.sources.trace import Trace
from .engine import reorder_async
from .engine.observer import Observer
from .engine.ranks import RankProcess, RankProcesses
from .snapshot.seek import seek
from .snapshot.types import Snapshot
from .state.definitions import DefinitionTable

_CLASS_NAMES = {kind: record_type.__name__ for record_type, kind in KIND_NAMES.items()}


@dataclass(frozen=True)
class Event:
    """One record of the trace format: its `kind`, such as "Backward", and its `fields` by name.

    `time` is in seconds since the Unix epoch, by the rank's own clock. `stack` is innermost first,
    and empty for a kind that has none.
    """

    rank: int
    step: int
    time: float
    kind: str
    fields: dict[str, Any]
    stack: tuple[Site, ...]

    @property
    def name(self) -> str:
        """The record's descriptive name. It differs from `kind` for a few, such as "Census"."""
        return _CLASS_NAMES.get(self.kind, self.kind)


def iter_events(trace: Trace, *, rank: int | None = None) -> Iterator[Event]:
    """The events of one rank, or of each rank in turn, in order and in bounded memory.

    A value that a device delivered late stands where it was asked for.
    """
    trainers = RankProcesses(trace)
    chosen = trainers.all if rank is None else trainers.of(rank)

    def generate() -> Iterator[Event]:
        for trainer in chosen:
            yield from _events(trainer)
        _warn(trainers)

    return generate()  # so that a wrong rank raises here, and not at the first event


def state_at(trace: Trace, step: int | None = None, *, rank: int | None = None) -> Snapshot:
    """The state just after a step's update. By default, as the events of the lowest rank end.

    Each call replays the rank from its start. Raises `TracerecError` for a step or a rank that the
    trace does not hold.
    """
    trainers = RankProcesses(trace)
    snapshot, _ = seek(trainers.of(rank), step, lambda state: Observer())
    _warn(trainers)
    return snapshot


def _events(trainer: RankProcess) -> Iterator[Event]:
    catalog, step = DefinitionTable(trainer.stream.definitions()), 0
    record: Any
    for time, record in reorder_async.in_order(trainer.stream.events()):
        fields = record._asdict()
        stack = catalog.stack(fields.pop("stack", 0))
        yield Event(trainer.rank, step, time / 1e6, KIND_NAMES[type(record)], fields, stack)
        if isinstance(record, events.StepEnd):
            step = record.step


def _warn(trainers: RankProcesses) -> None:
    if losses := trainers.missing_data():
        warnings.warn(f"the trace is incomplete: {losses[0]}", IncompleteTraceWarning, stacklevel=3)
