"""What one rank did on each process group."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ...traces.records import definitions, events
from .calls import Call
from .definitions import DefinitionTable
from .rolling_hash import RollingHash

POINT_TO_POINT = ("send", "recv", "recv_any_source")

# Their members may pass tensors of different sizes, on some backends.
_RAGGED = ("allgather", "alltoall", "alltoall_base", "gather", "scatter", "reduce_scatter")

_JOIN = "torch.distributed.algorithms.join"
_RECENT = 8
_MAX_LINES = 4096


class GroupKey(NamedTuple):
    """The same on all members. Names start again with each default group, hence `generation`."""

    generation: int
    name: str
    ranks: tuple[int, ...]


class Signature(NamedTuple):
    """What the members of a group must agree on."""

    operation: str
    elements: int | None
    dtype: str
    root: int | None


@dataclass(eq=False)
class GroupHistory:
    history: RollingHash = field(default_factory=RollingHash)
    recent: deque[Call[events.Collective]] = field(default_factory=lambda: deque(maxlen=_RECENT))

    def call_at(self, position: int) -> Call[events.Collective] | None:
        index = position - self.history.count
        return self.recent[index] if -len(self.recent) <= index < 0 else None


class Collectives:
    """`lines` are the user's that have issued one, and `progress` is from the last stall."""

    def __init__(self) -> None:
        self.groups: dict[GroupKey, GroupHistory] = {}
        self.lines: set[tuple[str, int]] = set()
        self.generation = 0
        self.uses_join = False
        self.progress: dict[str, events.GroupProgress] = {}

    def key(self, group: int, catalog: DefinitionTable) -> GroupKey | None:
        found = catalog.get(definitions.ProcessGroup, group)
        return GroupKey(self.generation, found.name, found.ranks) if found else None

    def on_collective(self, call: Call[events.Collective], catalog: DefinitionTable) -> None:
        key = self.key(call.event.group, catalog)
        if key is None or call.event.operation in POINT_TO_POINT:
            return
        group = self.groups.get(key) or self.groups.setdefault(key, GroupHistory())
        if all(earlier.event.stack != call.event.stack for earlier in group.recent):
            self.uses_join |= any(site.module == _JOIN for site in call.stack)
            if len(self.lines) < _MAX_LINES:
                self.lines.update((s.file, s.line) for s in call.stack if not s.installed)
        group.history.add(signature(call.event))
        group.recent.append(call)


def elements(event: events.Collective) -> int:
    return sum(map(math.prod, event.shapes))


def signature(event: events.Collective) -> Signature:
    if "barrier" in event.operation:
        return Signature(event.operation, None, "", None)
    if event.operation in _RAGGED:
        dtype = "" if event.peer is not None else event.dtype  # only a root passes any
        return Signature(event.operation, None, dtype, event.peer)
    return Signature(event.operation, elements(event), event.dtype, event.peer)
