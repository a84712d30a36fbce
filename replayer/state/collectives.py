"""The collectives that one rank issued on each process group."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ...traces.records import definitions, events
from .calls import Call
from .definitions import DefinitionTable
from .rolling_hash import RollingHash

POINT_TO_POINT = ("send", "recv", "recv_any_source")

# On some backends, ranks may pass tensors of different sizes to these operations.
_UNEVEN_OPERATIONS = (
    "allgather",
    "alltoall",
    "alltoall_base",
    "gather",
    "scatter",
    "reduce_scatter",
)

_JOIN_MODULE = "torch.distributed.algorithms.join"
_MAX_RECENT_CALLS = 8
_MAX_LINES = 4096


class GroupKey(NamedTuple):
    """Identifies a process group in the same way on all its members.

    Group names start again with each `init_process_group`, so `generation` counts those calls.
    """

    generation: int
    name: str
    ranks: tuple[int, ...]


class Signature(NamedTuple):
    """The properties of a collective that all members of its group must agree on."""

    operation: str
    elements: int | None
    dtype: str
    root: int | None


@dataclass(eq=False)
class GroupHistory:
    """One rank's collectives on one group: a hash of all signatures, and the latest calls."""

    timeout: float = 0
    history: RollingHash = field(default_factory=RollingHash)
    recent: deque[Call[events.Collective]] = field(
        default_factory=lambda: deque(maxlen=_MAX_RECENT_CALLS)
    )

    def call_at(self, position: int) -> Call[events.Collective] | None:
        """Return the collective at this position in the sequence, if it is recent enough."""
        index = position - self.history.count
        return self.recent[index] if -len(self.recent) <= index < 0 else None


class Collectives:
    """One rank's history on every process group.

    `lines` holds the user's lines that have issued a collective. `progress` holds the backend's own
    counts at the last stall, by group name.
    """

    def __init__(self) -> None:
        self.groups: dict[GroupKey, GroupHistory] = {}
        self.lines: set[tuple[str, int]] = set()
        self.generation = 0
        self.uses_join = self.sends_or_receives = False
        self.progress: dict[str, events.GroupProgress] = {}

    @property
    def has_joined(self) -> bool:
        """Whether it was in a group. Format 1.0 misses the start of one by `init_device_mesh`."""
        return bool(self.generation or self.groups)

    def key(self, group: int, table: DefinitionTable) -> GroupKey | None:
        found = table.get(definitions.ProcessGroup, group)
        return GroupKey(self.generation, found.name, found.ranks) if found else None

    def on_collective(self, call: Call[events.Collective], table: DefinitionTable) -> None:
        key = self.key(call.event.group, table)
        self.sends_or_receives |= call.event.operation in POINT_TO_POINT
        if key is None or call.event.operation in POINT_TO_POINT:
            return
        if (group := self.groups.get(key)) is None:
            found = table.get(definitions.ProcessGroup, call.event.group)
            group = self.groups[key] = GroupHistory(found.timeout if found else 0)
        if all(earlier.event.stack != call.event.stack for earlier in group.recent):
            self.uses_join |= any(site.module == _JOIN_MODULE for site in call.stack)
            if len(self.lines) < _MAX_LINES:
                self.lines.update((s.file, s.line) for s in call.stack if not s.installed)
        group.history.add(signature(call.event))
        group.recent.append(call)


def elements(event: events.Collective) -> int:
    """Return the total number of elements in a collective's tensors."""
    return sum(map(math.prod, event.shapes))


def signature(event: events.Collective) -> Signature:
    """Return what must match across ranks, without the parts that may legitimately differ."""
    if "barrier" in event.operation:
        return Signature(event.operation, None, "", None)
    if event.operation in _UNEVEN_OPERATIONS:
        dtype = "" if event.peer is not None else event.dtype  # only the root rank passes tensors
        return Signature(event.operation, None, dtype, event.peer)
    return Signature(event.operation, elements(event), event.dtype, event.peer)
