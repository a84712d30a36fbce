"""Encodes records as msgpack rows, and decodes and validates them.

A row is `[kind, ticks since the previous row, *fields]`. A trace may come from anyone, so the
decoder checks every field against its record's type annotations, and later code can rely on those
types.

Checking field by field would dominate the time to read a trace, so two caches skip it. Within one
frame, a row that repeats an earlier one reuses its record, because steady training repeats a few
dozen rows. Across frames, `_SIGNATURES` remembers which combinations of kind and field types have
passed, so that only the insides of tuples are checked again.
"""

import functools
import itertools
import operator
import os
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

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

_new = tuple.__new__


class _Layout(NamedTuple):
    """A record's type, a check for each field that is a tuple, and whether no field is absent."""

    kind: Any
    nested: list[tuple[int, Callable[[Any], bool]]]
    is_exact: bool


# By the kind and the types of the rows that have passed.
_SIGNATURES: dict[tuple[Any, ...], _Layout] = {}
_MAX_SIGNATURES = 4096


class Encoder:
    """Encodes records as rows. It is not thread-safe, because msgpack's packer keeps a buffer."""

    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack

    def encode(self, record: Record, ticks: int = 0) -> bytes:
        return self.pack((NUMBERS[type(record)], ticks, *record))


def decode(payload: bytes) -> list[tuple[int, Record | None]]:
    """Return `(ticks, record)` for each row of a frame."""
    return list(zip(*decode_columns(payload), strict=True))


def decode_columns(payload: bytes) -> tuple[list[int], list[Any]]:
    """Return the ticks and the records of a frame's rows, or raise `DamagedFrame`.

    A record is None if this version does not know its kind.
    """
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
    try:
        rows = list(itertools.islice(unpacker, _MAX_ROWS_PER_FRAME + 1))
        if not rows or rows.pop() != _END:
            raise DamagedFrame("it ends inside a record, or holds too many")
        records = list(map(_RecordCache().__getitem__, rows))
        ticks = list(map(operator.itemgetter(1), rows))
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise DamagedFrame(f"it holds a malformed record ({error})") from error
    return ticks, records


class _RecordCache(dict[Any, Record | None]):
    """Maps rows to records. Rows that differ only in their ticks get the same object."""

    def __init__(self) -> None:
        self._by_fields: dict[tuple[int, Any], Record] = {}

    def __missing__(self, row: Any) -> Record | None:
        number = row[0]
        if type(row[1]) is not int or type(row) is not tuple:
            raise TypeError("a row has no time")
        if number not in _CACHED_KINDS:
            return _validated_record(row) if number in TYPES else None
        if (record := self._by_fields.get(key := (number, row[2:]))) is None:
            record = self._by_fields[key] = _validated_record(row)
        self[row] = record
        return record


def _validated_record(row: tuple[Any, ...]) -> Record:
    """Fields that a later version of the format added are dropped."""
    signature = (row[0], *map(type, row))
    kind, nested, is_exact = _SIGNATURES.get(signature) or _check_signature(signature)
    for position, is_valid in nested:
        if not is_valid(row[position]):
            raise TypeError(f"a {kind.__name__} has a list of the wrong kind")
    record: Record = _new(kind, row[2:]) if is_exact else kind(*row[2 : 2 + len(kind._fields)])
    return record


def _check_signature(signature: tuple[Any, ...]) -> _Layout:
    """Check the types of a row's fields, and return what remains to be checked in each such row."""
    number, _, _, *found = signature
    hints = _hints(number)
    for hint, given in zip(hints, found, strict=False):
        if hint is not Any and given not in _allowed_types(hint):
            raise TypeError(f"unexpected {given.__name__}")
    nested = [(n, _validator(h)) for n, h in enumerate(hints[: len(found)], 2) if _is_tuple(h)]
    layout = _Layout(TYPES[number], nested, len(found) == len(hints))
    if len(_SIGNATURES) < _MAX_SIGNATURES and len(found) <= 2 * len(hints):
        _SIGNATURES[signature] = layout
    return layout


@functools.cache
def _hints(number: int) -> list[Any]:
    return list(typing.get_type_hints(TYPES[number]).values())


@functools.cache
def _validator(hint: Any) -> Callable[[Any], bool]:
    """Return a function that says whether a value fits an annotation."""
    if hint is Any:
        return lambda value: True
    if not _is_tuple(hint):
        allowed = _allowed_types(hint)
        return lambda value: type(value) in allowed
    parts = typing.get_args(hint)
    if parts[-1] is not Ellipsis:
        validators = [_validator(part) for part in parts]
        return lambda value: (
            type(value) is tuple
            and len(value) == len(validators)
            and all(is_valid(item) for is_valid, item in zip(validators, value, strict=True))
        )
    if parts[0] is Any or _is_tuple(parts[0]):
        is_valid = _validator(parts[0])
        return lambda value: type(value) is tuple and all(map(is_valid, value))
    allows = _allowed_types(parts[0]).issuperset
    return lambda value: type(value) is tuple and allows(map(type, value))


def _is_tuple(hint: Any) -> bool:
    return typing.get_origin(hint) is tuple


def _allowed_types(hint: Any) -> set[type]:
    if _is_tuple(hint):
        return {tuple}
    allowed = set(typing.get_args(hint)) if isinstance(hint, types.UnionType) else {hint}
    return allowed | {int} if float in allowed else allowed
