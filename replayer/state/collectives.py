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
_MAX_CHANNELS = 256


class GroupKey(NamedTuple):
    """Identifies a process group in the same way on all its members.

    Group names start again with each `init_process_group`, so `generation` counts those calls.
    """

    generation: int
    name: str
    ranks: tuple[int, ...]


class Channel(NamedTuple):
    """The messages from one rank to another, which are matched in order. Its ranks are global."""

    group: GroupKey
    source: int
    destination: int
    tag: int


class Signature(NamedTuple):
    """The properties of a collective that all members of its group must agree on."""

    operation: str
    elements: int | None
    dtype: str
    root: int | None


@dataclass(eq=False)
class GroupHistory:
    """One rank's calls on one group or channel: a hash of all signatures, and the latest calls."""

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
    counts at the last stall, by group name. `unmatchable` says why `channels` lacks some messages.
    """

    def __init__(self) -> None:
        self.groups: dict[GroupKey, GroupHistory] = {}
        self.lines: set[tuple[str, int]] = set()
        self.generation = 0
        self.channels: dict[Channel, GroupHistory] = {}
        self.unmatchable = ""
        self.uses_join = False
        self.progress: dict[str, events.GroupProgress] = {}

    @property
    def has_joined(self) -> bool:
        """Whether it was in a group. Format 1.0 misses the start of one by `init_device_mesh`."""
        return bool(self.generation or self.groups)

    def key(self, group: int, table: DefinitionTable) -> GroupKey | None:
        found = table.get(definitions.ProcessGroup, group)
        return GroupKey(self.generation, found.name, found.ranks) if found else None

    def on_collective(
        self, call: Call[events.Collective], table: DefinitionTable, rank: int
    ) -> tuple[GroupKey, int] | None:
        """Add a call. Return its group and its position there, unless it is a send or a receive."""
        if (key := self.key(call.event.group, table)) is None:
            return None
        if call.event.operation in POINT_TO_POINT:
            self._on_message(call, key, table, rank)
            return None
        if (group := self.groups.get(key)) is None:
            found = table.get(definitions.ProcessGroup, call.event.group)
            group = self.groups[key] = GroupHistory(found.timeout if found else 0)
        if all(earlier.event.stack != call.event.stack for earlier in group.recent):
            self.uses_join |= any(site.module == _JOIN_MODULE for site in call.stack)
            if len(self.lines) < _MAX_LINES:
                self.lines.update((s.file, s.line) for s in call.stack if not s.installed)
        group.history.add(signature(call.event))
        group.recent.append(call)
        return key, group.history.count

    def _on_message(
        self, call: Call[events.Collective], key: GroupKey, table: DefinitionTable, rank: int
    ) -> None:
        event, group = call.event, table.get(definitions.ProcessGroup, call.event.group)
        if event.peer is None or not 0 <= event.peer < len(key.ranks) or group is None:
            self.unmatchable = "a rank receives from any source"
            return
        if event.tag is None:
            self.unmatchable = "the trace does not have the tags of its sends"
            return
        ends = (rank, key.ranks[event.peer])
        source, destination = ends if event.operation == "send" else ends[::-1]
        channel = Channel(key, source, destination, 0 if group.backend == "nccl" else event.tag)
        if channel not in self.channels and len(self.channels) >= _MAX_CHANNELS:
            self.unmatchable = f"a rank uses over {_MAX_CHANNELS} pairs of a peer and a tag"
            return
        calls = self.channels.get(channel) or self.channels.setdefault(
            channel, GroupHistory(group.timeout)
        )
        calls.history.add(message(event))
        calls.recent.append(call)


def elements(event: events.Collective) -> int:
    """Return the total number of elements in a collective's tensors."""
    return sum(map(math.prod, event.shapes))


def message(event: events.Collective) -> tuple[int, str]:
    """Return what a send and its receive must agree on."""
    return elements(event), event.dtype


def signature(event: events.Collective) -> Signature:
    """Return what must match across ranks, without the parts that may legitimately differ."""
    if "barrier" in event.operation:
        return Signature(event.operation, None, "", None)
    if event.operation in _UNEVEN_OPERATIONS:
        dtype = "" if event.peer is not None else event.dtype  # only the root rank passes tensors
        return Signature(event.operation, None, dtype, event.peer)
    return Signature(event.operation, elements(event), event.dtype, event.peer)
