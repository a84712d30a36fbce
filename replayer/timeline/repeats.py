"""Folds a stream of items into nested repeats, in bounded memory.

A run of a million steps has few distinct ones, in loops within loops: 99 plain steps and then one
that evaluates, over and over. Folding recovers those loops as the items arrive, so that the
timeline fits on a screen.

Equal neighbours are first counted into a run. Each finished run is appended to a short tail, and
two rules are applied to the end of the tail until neither fits. If the last N pieces equal the body
of the `Repeat` just before them, its count goes up. If they equal the N pieces before them, both
become a new `Repeat` of two. A `Repeat` is itself a piece, so outer loops fold in the same way.
Runs are counted first because `a a a b a a a b` would otherwise match cycles that begin in the
middle of a run.

Pieces that are too old to be part of a cycle leave the tail. The first few are kept, and the others
are only counted, as one `Omitted`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

# The longest cycle that is recognised, in pieces that are themselves folded.
_MAX_CYCLE_LENGTH = 32

# Cycles of cycles could otherwise grow without limit.
_MAX_LINES_IN_CYCLE = 512


class Item(Protocol):
    """Something that can be folded. Items are compared with `==`."""

    @property
    def span(self) -> int:
        """The number of steps or calls that the item stands for."""

    @property
    def lines(self) -> int:
        """The number of lines that it takes to show the item."""


_Item = TypeVar("_Item", bound=Item)


@dataclass(frozen=True, slots=True)
class Repeat(Generic[_Item]):
    """A sequence of pieces that occurred several `times` in a row."""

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
    """The middle of a sequence that would not fold."""

    span: int

    @property
    def lines(self) -> int:
        return 1


def span_of(pieces: Iterable[Item]) -> int:
    return sum(piece.span for piece in pieces)


def lines_of(pieces: Iterable[Item]) -> int:
    return sum(piece.lines for piece in pieces)


class RepeatFolder(Generic[_Item]):
    """Folds the items that are added.

    Of the resulting pieces, the `first` and `last` few are kept, and the rest are only counted.
    """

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
        """Return the folded sequence."""
        self._end_run()
        self._shorten_tail(keep=self._last)
        middle = [Omitted(self._omitted)] if self._omitted else []
        return (*self._head, *middle, *self._tail)

    def _end_run(self) -> None:
        if (item := self._running) is None:
            return
        self._tail.append(item if self._times == 1 else Repeat(self._times, (item,)))
        self._running, self._times = None, 0
        while self._fold_tail():
            pass
        self._shorten_tail(keep=max(self._last, 2 * _MAX_CYCLE_LENGTH))

    def _fold_tail(self) -> bool:
        """Fold the shortest cycle at the end of the tail, and return whether there was one."""
        tail = self._tail
        newest = tail[-1]
        for length in range(1, min(_MAX_CYCLE_LENGTH, len(tail) - 1) + 1):
            before = tail[-length - 1]
            # Each rule makes a cheap test first, so that most lengths need no slice.
            if isinstance(before, Repeat) and len(before.body) == length:
                extends_repeat = before.body == tuple(tail[-length:])
                if extends_repeat:
                    tail[-length - 1 :] = [Repeat(before.times + 1, before.body)]
                    return True
            if before == newest:
                body = tail[-length:]
                occurs_twice = tail[-2 * length : -length] == body
                if occurs_twice and lines_of(body) <= _MAX_LINES_IN_CYCLE:
                    tail[-2 * length :] = [Repeat(2, tuple(body))]
                    return True
        return False

    def _shorten_tail(self, keep: int) -> None:
        """Move all but the last `keep` pieces out of the tail."""
        while len(self._tail) > keep:
            oldest = self._tail.pop(0)
            if len(self._head) < self._first:
                self._head.append(oldest)
            else:
                self._omitted += oldest.span
