"""Consecutive events as parallel lists, which can be searched and sliced without a Python loop."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, product
from typing import Any

from ..records.kinds import Record

# An event with its time, in microseconds since the Unix epoch.
Timed = tuple[int, Record]

_FEW = 16


@dataclass(eq=False, slots=True)
class Block:
    """`kinds` has the type of each record."""

    times: list[int]
    records: list[Any]
    kinds: list[type]

    @classmethod
    def of(cls, events: Iterable[Timed]) -> "Block":
        pairs = list(events)
        records = [record for _, record in pairs]
        return cls([time for time, _ in pairs], records, list(map(type, records)))

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Timed]:
        return zip(self.times, self.records, strict=True)

    def __getitem__(self, part: slice) -> "Block":
        return Block(self.times[part], self.records[part], self.kinds[part])

    def extend(self, other: "Block") -> None:
        self.times += other.times
        self.records += other.records
        self.kinds += other.kinds

    def positions(self, kind: type) -> Iterator[int]:
        """Yield the index of each record of this type."""
        find, position = self.kinds.index, -1
        try:
            while True:
                yield (position := find(kind, position + 1))
        except ValueError:
            return

    def remove(self, positions: Collection[int]) -> None:
        """Remove the events at some positions, in a time that is linear however many they are."""
        columns: list[list[Any]] = [self.times, self.records, self.kinds]
        if len(positions) <= _FEW:
            for position, column in product(sorted(positions, reverse=True), columns):
                del column[position]
            return
        kept = bytearray([True]) * len(self)
        for position in positions:
            kept[position] = False
        self.times, self.records, self.kinds = (list(compress(each, kept)) for each in columns)
