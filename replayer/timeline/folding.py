"""Folds a stream of items into nested repeats, in bounded memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

# The longest cycle that is recognised, in pieces that are themselves folded.
_LONGEST_CYCLE = 32

# Cycles of cycles could otherwise grow without limit.
_MAX_LINES_IN_CYCLE = 512


class Item(Protocol):
    @property
    def span(self) -> int:
        """How many steps or calls it stands for."""

    @property
    def lines(self) -> int:
        """How many it takes to show it."""


_Item = TypeVar("_Item", bound=Item)


@dataclass(frozen=True, slots=True)
class Repeat(Generic[_Item]):
    times: int
    body: tuple["_Item | Repeat[_Item] | Omitted", ...]

    @property
    def span(self) -> int:
        return self.times * span_of(self.body)

    @property
    def lines(self) -> int:
        return 1 + lines_of(self.body)


@dataclass(frozen=True, slots=True)
class Omitted:
    """The middle of a stretch that would not fold."""

    span: int

    @property
    def lines(self) -> int:
        return 1


def span_of(pieces: Iterable[Item]) -> int:
    return sum(piece.span for piece in pieces)


def lines_of(pieces: Iterable[Item]) -> int:
    return sum(piece.lines for piece in pieces)


class Folder(Generic[_Item]):
    """Of what does not fold, the `first` and `last` pieces are kept, and the rest is counted."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last = first, last
        self._head: list[_Item | Repeat[_Item] | Omitted] = []
        self._omitted = 0
        self._tail: list[_Item | Repeat[_Item] | Omitted] = []  # may still become part of a cycle
        # A run of equal items joins the tail only once its length is known.
        self._running: _Item | None = None
        self._times = 0

    def add(self, item: _Item) -> None:
        if item != self._running:
            self._end_run()
            self._running = item
        self._times += 1

    def close(self) -> tuple[_Item | Repeat[_Item] | Omitted, ...]:
        self._end_run()
        self._retire(keep=self._last)
        middle = [Omitted(self._omitted)] if self._omitted else []
        return (*self._head, *middle, *self._tail)

    def _end_run(self) -> None:
        if (item := self._running) is None:
            return
        self._tail.append(item if self._times == 1 else Repeat(self._times, (item,)))
        self._running, self._times = None, 0
        while self._fold_tail():
            pass
        self._retire(keep=max(self._last, 2 * _LONGEST_CYCLE))

    def _fold_tail(self) -> bool:
        tail = self._tail
        newest = tail[-1]
        for length in range(1, min(_LONGEST_CYCLE, len(tail) - 1) + 1):
            before = tail[-length - 1]
            if (
                isinstance(before, Repeat)
                and len(before.body) == length
                and before.body == tuple(tail[-length:])
            ):
                tail[-length - 1 :] = [Repeat(before.times + 1, before.body)]
                return True
            if (
                before == newest
                and tail[-2 * length : -length] == (body := tail[-length:])
                and lines_of(body) <= _MAX_LINES_IN_CYCLE
            ):
                tail[-2 * length :] = [Repeat(2, tuple(body))]
                return True
        return False

    def _retire(self, keep: int) -> None:
        while len(self._tail) > keep:
            oldest = self._tail.pop(0)
            if len(self._head) < self._first:
                self._head.append(oldest)
            else:
                self._omitted += oldest.span
