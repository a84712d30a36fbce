"""The registry that maps each record type to its number in the file format.

Numbers and field order are part of the format. A number is never reused, and a new field is always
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

# What `Event.kind` and the JSON Lines export call each record type. These names are public.
KIND_NAMES: dict[type[Any], str] = {}


def kind(number: int, released_as: str = "") -> Callable[[_Type], _Type]:
    """Register a record type. If its class was renamed after a release, give the old name too."""

    def register(record_type: _Type) -> _Type:
        if number in TYPES:
            raise ValueError(f"kind {number} already stands for {TYPES[number].__name__}")
        TYPES[number] = record_type
        NUMBERS[record_type] = number
        KIND_NAMES[record_type] = released_as or record_type.__name__
        return record_type

    return register
