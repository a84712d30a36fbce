"""Records to msgpack rows and back. A row is `[kind, ticks since the last row, *fields]`."""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import msgpack

from . import definitions, events, ops  # noqa: F401  (importing them registers their kinds)
from .errors import DamagedFrame
from .kinds import NUMBERS, TYPES, Record

# Finer times would be noise, and noise does not compress.
TICK_MICROSECONDS = 10

# Steady training repeats a few dozen rows, so each is checked once.
_REMEMBERED_ROWS = 4096

_Reader = Callable[[Any], Any]


class Encoder:
    """Not thread-safe: msgpack's packer keeps a buffer."""

    def __init__(self) -> None:
        self._pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack

    def encode(self, record: Record, ticks: int = 0) -> bytes:
        return self._pack((NUMBERS[type(record)], ticks, *record))


def decode(payload: bytes) -> list[tuple[int, Record | None]]:
    """Each row's ticks and record. A record of a kind that this version does not know is None."""
    unpacker = msgpack.Unpacker(
        use_list=False, unicode_errors="replace", max_buffer_size=max(len(payload), 1)
    )
    unpacker.feed(payload)
    rows = []
    end = 0
    try:
        for row in unpacker:
            number, ticks = row[:2]
            if type(ticks) is not int:
                raise TypeError("a row's time is not an integer")
            rows.append((ticks, _record(number, row[2:])))
            end = unpacker.tell()
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise DamagedFrame(f"it holds a malformed record ({error})") from error
    if end != len(payload):
        raise DamagedFrame("it ends inside a record")
    return rows


def _record(number: int, fields: tuple[Any, ...]) -> Record | None:
    if number not in TYPES:
        return None
    # Fields that a later version added are cut off first: they may be of any type, maps included.
    return _checked_record(number, fields[: len(TYPES[number]._fields)])


@functools.lru_cache(_REMEMBERED_ROWS)
def _checked_record(number: int, fields: tuple[Any, ...]) -> Record:
    readers = _field_readers(number)
    record: Record = TYPES[number](*[read(f) for read, f in zip(readers, fields, strict=False)])
    return record


@functools.cache
def _field_readers(number: int) -> list[_Reader]:
    return [_reader(hint) for hint in typing.get_type_hints(TYPES[number]).values()]


def _reader(hint: Any) -> _Reader:
    """A function that returns its argument if that fits the annotation, and raises otherwise."""
    if hint is Any:
        return lambda value: value
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is not tuple:
        allowed = set(parts) if isinstance(hint, types.UnionType) else {hint}
        return functools.partial(_expect, allowed | {int} if float in allowed else allowed)
    if parts[-1] is Ellipsis:
        read_item = _reader(parts[0])
        return lambda value: tuple(map(read_item, _expect({tuple}, value)))
    readers = [_reader(part) for part in parts]
    return lambda value: tuple(
        read(item) for read, item in zip(readers, _expect({tuple}, value), strict=True)
    )


def _expect(allowed: set[type], value: Any) -> Any:
    if type(value) not in allowed:
        raise TypeError(f"unexpected {type(value).__name__}")
    return value
