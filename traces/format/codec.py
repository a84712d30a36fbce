"""Encodes records as msgpack rows, and decodes and validates them.

A row is `[kind, ticks since the previous row, *fields]`. A trace may come from anyone, so the
decoder checks every field against its record's type annotations, and later code can rely on those
types.

Checking field by field would dominate the time to read a trace, so two caches skip it. Within one
frame, a call event that repeats an earlier row reuses that row's record, because steady training
repeats a few dozen rows. Across frames, `_VALID_SIGNATURES` remembers which combinations of kind
and field types have passed. A row that contains a tuple never enters that cache, since the type
`tuple` says nothing about the elements.
"""

import functools
import itertools
import types
import typing
from collections.abc import Callable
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

# Each entry is `(kind number, *field types)` of a row that passed validation.
_VALID_SIGNATURES: set[tuple[Any, ...]] = set()

_Validator = Callable[[Any], Any]


class Encoder:
    """Encodes records as rows. It is not thread-safe, because msgpack's packer keeps a buffer."""

    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack

    def encode(self, record: Record, ticks: int = 0) -> bytes:
        return self.pack((NUMBERS[type(record)], ticks, *record))


def decode(payload: bytes) -> list[tuple[int, Record | None]]:
    """Return `(ticks, record)` for each row of a frame, or raise `DamagedFrame`.

    The record is None if this version does not know its kind.
    """
    unpacker = msgpack.Unpacker(
        use_list=False,
        unicode_errors="replace",
        max_buffer_size=max(len(payload), 1),
        # No field is a map in this version, so the maps of later versions are discarded.
        object_pairs_hook=lambda pairs: None,
        strict_map_key=False,
    )
    unpacker.feed(payload)
    rows: list[tuple[int, Record | None]] = []
    cache_by_kind: dict[int, dict[tuple[Any, ...], Record]] = {number: {} for number in TYPES}
    end = 0
    try:
        for row in itertools.islice(unpacker, _MAX_ROWS_PER_FRAME):
            number, ticks, fields = row[0], row[1], row[2:]
            if type(ticks) is not int or type(row) is not tuple:
                raise TypeError("a row has no time")
            if (cache := cache_by_kind.get(number)) is None:
                record = None
            elif (record := cache.get(fields)) is None:
                record = _validated_record(number, fields)
                if number in _CACHED_KINDS:
                    cache[fields] = record
            rows.append((ticks, record))
            end = unpacker.tell()
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise DamagedFrame(f"it holds a malformed record ({error})") from error
    if end != len(payload):
        raise DamagedFrame("it ends inside a record, or holds too many")
    return rows


def _validated_record(number: int, fields: tuple[Any, ...]) -> Record:
    kind, signature = TYPES[number], (number, *map(type, fields))
    if signature in _VALID_SIGNATURES:
        return tuple.__new__(kind, fields)  # type: ignore[no-any-return]
    # `zip` drops any fields that a later version of the format added.
    validators = _field_validators(number)
    record: Record = kind(
        *[validate(field) for validate, field in zip(validators, fields, strict=False)]
    )
    if tuple not in signature and len(fields) == len(validators):
        _VALID_SIGNATURES.add(signature)
    return record


@functools.cache
def _field_validators(number: int) -> list[_Validator]:
    return [_validator(hint) for hint in typing.get_type_hints(TYPES[number]).values()]


def _validator(hint: Any) -> _Validator:
    """Return a function that checks a value against the annotation `hint` and returns the value."""
    if hint is Any:
        return lambda value: value
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is not tuple:
        allowed = set(parts) if isinstance(hint, types.UnionType) else {hint}
        return functools.partial(_expect, allowed | {int} if float in allowed else allowed)
    if parts[-1] is Ellipsis:
        validate_item = _validator(parts[0])
        return lambda value: tuple(map(validate_item, _expect({tuple}, value)))
    validators = [_validator(part) for part in parts]
    return lambda value: tuple(
        validate(item) for validate, item in zip(validators, _expect({tuple}, value), strict=True)
    )


def _expect(allowed: set[type], value: Any) -> Any:
    if type(value) not in allowed:
        raise TypeError(f"unexpected {type(value).__name__}")
    return value
