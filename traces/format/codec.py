"""Encodes records as msgpack rows, and decodes and validates them.

A row is `[kind, ticks since the previous row, *fields]`. A trace may come from anyone, so the
decoder checks every field against its record's type annotations, and later code can rely on those
types.

Checking row by row would dominate the time to read a trace. So a row that repeats an earlier one
reuses its record, and the others are checked a column at a time.
"""

import functools
import os
import types
import typing
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, count, islice, repeat, starmap
from operator import is_, itemgetter
from typing import Any

import msgpack

from ..errors import DamagedFrame
from ..records import captures, definitions, events, ops  # noqa: F401  (this registers their kinds)
from ..records.kinds import NUMBERS, TYPES, Record

# Finer times would be noise, and noise does not compress.
TICK_MICROSECONDS = 10

# The shortest row has three bytes, and the writer's frames hold at most 9 MiB.
_MAX_ROWS_PER_FRAME = 3 << 20

# The kinds whose rows repeat from step to step, and so are worth caching.
_CACHED_KINDS = frozenset(
    NUMBERS[kind]
    for kind in (*typing.get_args(events.CallEvent), events.Return, events.Gradients, events.Thread)
)

# Follows the rows, to show that the last one was whole. No file can guess it.
_END = os.urandom(16)

_MAX_CACHED_ROWS = 1 << 14


class Encoder:
    """Encodes records as rows. It is not thread-safe, because msgpack's packer keeps a buffer."""

    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack

    def encode(self, record: Record, ticks: int = 0) -> bytes:
        return self.pack((NUMBERS[type(record)], ticks, *record))


class Decoder:
    """Decodes the frames of one stream. Rows that differ only in their ticks give one object."""

    def __init__(self) -> None:
        self._by_row: dict[Any, Record] = {}
        self._by_fields: dict[tuple[int, Record], Record] = {}

    def decode(self, payload: bytes) -> tuple[list[int], list[Any]]:
        """Return the ticks and the records of a frame's rows, or raise `DamagedFrame`.

        A record is None if this version does not know its kind.
        """
        if len(self._by_row) > _MAX_CACHED_ROWS:
            self._by_row, self._by_fields = {}, {}
        try:
            rows = _unpack(payload)
            ticks = list(map(itemgetter(1), rows))
            if not _fit(int, ticks):
                raise TypeError("a row has no time")
            records = list(map(self._by_row.get, rows))
            new: dict[tuple[int, int], list[int]] = defaultdict(list)  # by kind and length
            for position in compress(count(), map(is_, records, repeat(None))):
                new[rows[position][0], len(rows[position])].append(position)
            for (number, _), positions in new.items():
                found = self._records(number, [rows[position] for position in positions])
                deque(map(records.__setitem__, positions, found), maxlen=0)
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise DamagedFrame(f"it holds a malformed record ({error})") from error
        return ticks, records

    def _records(self, number: int, rows: list[Any]) -> Iterable[Record | None]:
        if not _have_types({tuple}, rows):
            raise TypeError("a row is no list")
        if number not in _CACHED_KINDS:
            return _validated(number, rows) if number in TYPES else ()
        distinct = list(dict.fromkeys(rows))
        for row, record in zip(distinct, _validated(number, distinct), strict=True):
            self._by_row[row] = self._by_fields.setdefault((number, record), record)
        return map(self._by_row.get, rows)


def decode(payload: bytes) -> list[tuple[int, Record | None]]:
    """Return `(ticks, record)` for each row of one frame."""
    return list(zip(*Decoder().decode(payload), strict=True))


def _unpack(payload: bytes) -> list[Any]:
    payload += msgpack.packb(_END)
    unpacker = msgpack.Unpacker(
        use_list=False,
        unicode_errors="replace",
        max_buffer_size=len(payload),
        # No field is a map in this version, so the maps of later versions are discarded.
        object_pairs_hook=lambda pairs: None,
        strict_map_key=False,
    )
    unpacker.feed(payload)
    rows = list(islice(unpacker, _MAX_ROWS_PER_FRAME + 1))
    if not rows or rows.pop() != _END:
        raise DamagedFrame("it ends inside a record, or holds too many")
    return rows


def _validated(number: int, rows: list[Any]) -> Iterable[Record]:
    """The rows have one kind and length. Fields that a later version added are dropped."""
    kind, hints = TYPES[number], _hints(number)[: len(rows[0]) - 2]
    for position, hint in enumerate(hints, 2):
        if not _fit(hint, list(map(itemgetter(position), rows))):
            raise TypeError(f"{kind.__name__}.{kind._fields[position - 2]} has another type")
    fields = map(itemgetter(slice(2, 2 + len(hints))), rows)
    if len(hints) < len(kind._fields):
        return starmap(kind, fields)  # which fills in the defaults
    return map(tuple.__new__, repeat(kind), fields)


def _fit(hint: Any, values: Sequence[Any]) -> bool:
    """Return whether all the values fit an annotation."""
    allowed, parts = _parse(hint)
    if hint is Any or not values:
        return True
    if not (has_types := _have_types(allowed, values)) or not parts:
        return has_types
    if parts[-1] is Ellipsis:
        return _fit(parts[0], list(chain.from_iterable(values)))
    columns = zip(*values, strict=True)
    return all(starmap(_fit, zip(parts, columns, strict=True)))


def _have_types(allowed: set[type], values: Iterable[Any]) -> bool:
    return allowed.issuperset(map(type, values))


@functools.cache
def _parse(hint: Any) -> tuple[set[type], tuple[Any, ...]]:
    """Return the types that an annotation allows, and for a tuple the annotations of its items."""
    if typing.get_origin(hint) is tuple:
        return {tuple}, typing.get_args(hint)
    allowed = set(typing.get_args(hint)) if isinstance(hint, types.UnionType) else {hint}
    return allowed | {int} if float in allowed else allowed, ()


@functools.cache
def _hints(number: int) -> list[Any]:
    return list(typing.get_type_hints(TYPES[number]).values())
