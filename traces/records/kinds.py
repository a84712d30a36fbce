"""Gives each record type the number that stands for it in a trace.

Numbers and field order are the file format. A number is never reused, and a field is only ever
added at the end of its record, with a default.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Record = tuple[Any, ...]
Plain = bool | int | float | str | None
Settings = tuple[tuple[str, Plain], ...]

_Type = TypeVar("_Type", bound=type)

TYPES: dict[int, type[Any]] = {}
NUMBERS: dict[type[Any], int] = {}


def kind(number: int) -> Callable[[_Type], _Type]:
    def register(record_type: _Type) -> _Type:
        if number in TYPES:
            raise ValueError(f"kind {number} already stands for {TYPES[number].__name__}")
        TYPES[number] = record_type
        NUMBERS[record_type] = number
        return record_type

    return register
