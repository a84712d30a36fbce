"""Records to msgpack rows and back. A row is `[kind, ticks since the last row, *fields]`."""

import functools
import itertools
import types
import typing
from collections.abc import Callable
from typing import Any

import msgpack

from ..errors import DamagedFrame
from ..records import definitions, events, ops  # noqa: F401  (importing them registers their kinds)
from ..records.kinds import NUMBERS, TYPES, Record

# Finer times would be noise, and noise does not compress.
TICK_MICROSECONDS = 10

# In one frame. The shortest row has three bytes, and a writer's frame at most nine mebibytes.
MAX_ROWS = 3 << 20

# The kinds whose rows recur.
_REPEATED = frozenset(
    NUMBERS[kind]
    for kind in (*typing.get_args(events.CallEvent), events.Return, events.Gradients, events.Thread)
)

# Kinds with the types of their fields, where those alone have shown a row to be well formed.
_FLAT_SIGNATURES: set[tuple[Any, ...]] = set()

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
        use_list=False,
        unicode_errors="replace",
        max_buffer_size=max(len(payload), 1),
        # No field of this version is a map, and those of later ones are skipped.
        object_pairs_hook=lambda pairs: None,
        strict_map_key=False,
    )
    unpacker.feed(payload)
    rows: list[tuple[int, Record | None]] = []
    known: dict[int, dict[tuple[Any, ...], Record]] = {number: {} for number in TYPES}
    end = 0
    try:
        for row in itertools.islice(unpacker, MAX_ROWS):
            number, ticks, fields = row[0], row[1], row[2:]
            if type(ticks) is not int or type(row) is not tuple:
                raise TypeError("a row has no time")
            # Steady training repeats a few dozen rows, so each is checked once.
            if (seen := known.get(number)) is None:
                record = None
            elif (record := seen.get(fields)) is None:
                record = _record(number, fields)
                if number in _REPEATED:
                    seen[fields] = record
            rows.append((ticks, record))
            end = unpacker.tell()
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise DamagedFrame(f"it holds a malformed record ({error})") from error
    if end != len(payload):
        raise DamagedFrame("it ends inside a record, or holds too many")
    return rows


def _record(number: int, fields: tuple[Any, ...]) -> Record:
    kind, signature = TYPES[number], (number, *map(type, fields))
    if signature in _FLAT_SIGNATURES:
        return tuple.__new__(kind, fields)  # type: ignore[no-any-return]
    # Fields that a later version added are left out.
    readers = _field_readers(number)
    record: Record = kind(*[read(field) for read, field in zip(readers, fields, strict=False)])
    if tuple not in signature and len(fields) == len(readers):
        _FLAT_SIGNATURES.add(signature)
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
