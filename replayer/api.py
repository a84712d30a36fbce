"""The Python API for reading a trace's events and its state at a step."""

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
        """The record's descriptive name, such as "ModelLayouts" for the `kind` "Census"."""
        return _CLASS_NAMES.get(self.kind, self.kind)


def iter_events(trace: Trace, *, rank: int | None = None) -> Iterator[Event]:
    """Yield the events of one rank, or of each rank in turn, in order and in bounded memory.

    A value that a device delivered late is yielded at the point where the job asked for it.
    """
    processes = RankProcesses(trace)
    chosen = processes.all if rank is None else processes.of(rank)

    def generate() -> Iterator[Event]:
        for process in chosen:
            yield from _events(process)
        _warn_if_incomplete(processes)

    return generate()  # so that a wrong rank raises here, and not at the first event


def state_at(trace: Trace, step: int | None = None, *, rank: int | None = None) -> Snapshot:
    """Return the state just after a step's update.

    The defaults are the lowest rank, and the end of its events. Each call replays the rank from its
    start. Raises `TracerecError` for a step or a rank that the trace does not hold.
    """
    processes = RankProcesses(trace)
    snapshot, _ = seek(processes.of(rank), step, lambda state: Observer())
    _warn_if_incomplete(processes)
    return snapshot


def _events(process: RankProcess) -> Iterator[Event]:
    table, step = DefinitionTable(process.stream.definitions()), 0
    record: Any
    for time, record in reorder_async.without_placeholders(process.stream):
        fields = record._asdict()
        stack = table.stack(fields.pop("stack", 0))
        yield Event(process.rank, step, time / 1e6, KIND_NAMES[type(record)], fields, stack)
        if isinstance(record, events.StepEnd):
            step = record.step


def _warn_if_incomplete(processes: RankProcesses) -> None:
    if missing := processes.missing_data():
        warnings.warn(
            f"the trace is incomplete: {missing[0]}", IncompleteTraceWarning, stacklevel=3
        )
