"""The table of one stream's definitions, and sets of parameters as bit masks."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ...traces.records import definitions
from ...traces.records.definitions import Site
from ...traces.records.kinds import Record

# Innermost first.
Stack = tuple[Site, ...]

# A set of parameters: bit N stands for parameter N.
Mask = int

# Far above any real model. It bounds what a forged id or range can make us allocate.
MAX_PARAMETERS = 1 << 22

_Definition = TypeVar("_Definition")


class Ranks(tuple[int, ...]):
    """The members of a process group. Equal ones are one object, which knows its hash.

    Otherwise each rank's time and memory would grow with the number of ranks.
    """

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_ranks, (tuple(self),)


@functools.lru_cache(4096)
def shared_ranks(ranks: tuple[int, ...]) -> Ranks:
    return Ranks(ranks)


def mask_of(parameters: Iterable[int | None]) -> Mask:
    """Return the set of these parameter ids, ignoring None and impossible ids."""
    mask = 0
    for parameter in parameters:
        if parameter is not None and 0 <= parameter < MAX_PARAMETERS:
            mask |= 1 << parameter
    return mask


def union(masks: Iterable[Mask]) -> Mask:
    result = 0
    for mask in masks:
        result |= mask
    return result


def members(mask: Mask) -> Iterator[int]:
    """Yield the parameter ids in a set, in ascending order."""
    return (parameter for parameter, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")


class DefinitionTable:
    """Looks up the stacks, parameters, modules and so on that events refer to by id.

    An id whose definition was lost gives None, an empty stack or an empty set.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.process: definitions.Process | None = None
        self.recording: definitions.Recording | None = None
        self.libraries: dict[str, str] = {}
        self.probes: list[str] = []
        self._by_type: dict[type, dict[int, Any]] = defaultdict(dict)
        self._stacks: dict[int, Stack] = {}
        self._masks: dict[int, Mask] = {}
        self.extend(records)

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            self._add(record)

    def get(self, kind: type[_Definition], id: int | None) -> _Definition | None:
        return self._by_type[kind].get(id) if id is not None else None

    def all(self, kind: type[_Definition]) -> list[_Definition]:
        return list(self._by_type[kind].values())

    def stack(self, id: int) -> Stack:
        if id not in self._stacks:
            stack = self.get(definitions.Stack, id)
            sites = (self.get(Site, site) for site in stack.sites) if stack else ()
            self._stacks[id] = tuple(site for site in sites if site is not None)
        return self._stacks[id]

    def mask(self, id: int) -> Mask:
        if id not in self._masks:
            found = self.get(definitions.ParameterSet, id)
            mask = 0
            for start, stop in found.ranges if found else ():
                if 0 <= start < stop <= MAX_PARAMETERS:
                    mask |= (1 << stop) - (1 << start)
            self._masks[id] = mask
        return self._masks[id]

    def class_name(self, kind: type[Any], id: int) -> str:
        """Return an object's class name without its module, or a word such as "optimizer"."""
        found = self.get(kind, id)
        return str(found.type_name).rpartition(".")[2] if found else kind.__name__.lower()

    def _add(self, record: Any) -> None:
        if isinstance(record, definitions.Process):
            self.process = record
        elif isinstance(record, definitions.Recording):
            self.recording = record
        elif isinstance(record, definitions.Library):
            self.libraries[record.name] = record.version
        elif isinstance(record, definitions.ProbeOn):
            self.probes.append(record.probe)
        elif isinstance(record, definitions.ProcessGroup):
            self._by_type[type(record)][record.id] = record._replace(
                ranks=shared_ranks(record.ranks)
            )
        elif hasattr(record, "id"):
            self._by_type[type(record)][record.id] = record
