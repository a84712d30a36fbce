"""The one policy that says when a broken promise is a habit of the loop, and no accident.

A rule states, for each occasion at a call site, whether the promise was kept. It then asks for the
`Pattern`, and keeps no counter of its own. The policy must hold for a run of two steps, in which
two faults are all there is to see, and for one of a million, in which a dozen prove nothing and a
fault may begin at any time.
"""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...replayer.state.definitions import Mask

# The fewest occasions from which a fault can be seen to recur.
MIN_OCCASIONS = 2

# A warm-up, or a stretch of bad batches, is shorter than this.
LONG_STREAK = 8

# Fractions of all occasions. A streak that has ended again counts only if it was not rare.
_RARE = 0.01
_MOST = 0.8
_SEVERAL = 3

_Example = TypeVar("_Example")


class Pattern(enum.IntEnum):
    """How a fault recurs, from the least suspicious to the most."""

    NEVER = enum.auto()
    ONCE = enum.auto()
    WARM_UP = enum.auto()  # on the first few occasions, and never again
    RARE = enum.auto()
    INTERMITTENT = enum.auto()
    AT_EPOCH_BOUNDARIES = enum.auto()
    PERSISTENT = enum.auto()  # on most occasions, or from some step on


@dataclass(eq=False)
class Recurrence(Generic[_Example]):
    """The history of one promise at one call site. Give `occasions` if some were kept before.

    `example` is the first fault of the longest streak.
    """

    occasions: int = 0
    count: int = 0
    streak: int = 0
    example: _Example | None = None
    _longest: int = 0
    _streak_example: _Example | None = None
    _last: int = 0  # the occasion of the last fault
    _only_at_boundaries: bool = True

    def kept(self) -> None:
        self.occasions += 1
        self.streak = 0

    def broken(self, example: _Example, at_epoch_boundary: bool = False) -> None:
        self.occasions += 1
        self.count += 1
        self.streak += 1
        if self.streak == 1:
            self._streak_example = example
        if self.streak > self._longest:
            self._longest, self.example = self.streak, self._streak_example
        self._last = self.occasions
        self._only_at_boundaries &= at_epoch_boundary

    def record(self, example: _Example | None) -> None:
        """Count an occasion, on which the promise was broken unless `example` is None."""
        if example is None:
            self.kept()
        else:
            self.broken(example)

    @property
    def pattern(self) -> Pattern:
        if self.count < MIN_OCCASIONS:
            return Pattern.ONCE if self.count else Pattern.NEVER
        if self._is_usual or self.lasts or self._had_long_streak:
            return Pattern.PERSISTENT
        if self._only_at_boundaries and self.count >= _SEVERAL:
            return Pattern.AT_EPOCH_BOUNDARIES
        if self._last <= min(LONG_STREAK, self.occasions / 2):
            return Pattern.WARM_UP
        is_rare = self.count < max(_SEVERAL, _RARE * self.occasions)
        return Pattern.RARE if is_rare else Pattern.INTERMITTENT

    @property
    def is_persistent(self) -> bool:
        return self.pattern is Pattern.PERSISTENT

    @property
    def lasts(self) -> bool:
        """Whether the fault was there on every occasion, or from some point to the end."""
        return self.streak >= LONG_STREAK or self.streak == self.occasions >= MIN_OCCASIONS

    @property
    def _is_usual(self) -> bool:
        return self.count >= max(_SEVERAL, _MOST * self.occasions)

    @property
    def _had_long_streak(self) -> bool:
        return self._longest >= max(LONG_STREAK, _RARE * self.occasions)


class Recurrences(dict[Hashable, Recurrence[_Example]]):
    """A rule's table of histories, by call site."""

    def __missing__(self, key: Hashable) -> Recurrence[_Example]:
        history = self[key] = Recurrence()
        return history

    def at_least(self, pattern: Pattern) -> list[tuple[_Example, int]]:
        """Return an example of each fault with such a pattern, and its number of occurrences."""
        found = (each for each in self.values() if each.pattern >= pattern)
        return [(each.example, each.count) for each in found if each.example is not None]


class ParameterTally:
    """Counts occasions for each parameter at once, as far as the policy needs."""

    def __init__(self) -> None:
        self._occasions = 0
        self._more_than: list[Mask] = [0] * _SEVERAL

    def add(self, parameters: Mask) -> None:
        """Count an occasion, on which the promise was broken for these parameters."""
        self._occasions += 1
        counts = self._more_than
        for times in reversed(range(1, _SEVERAL)):
            counts[times] |= parameters & counts[times - 1]
        counts[0] |= parameters

    @property
    def ever(self) -> Mask:
        return self._more_than[0]

    @property
    def recurring(self) -> Mask:
        """Those that were affected several times, or every time in a very short run."""
        return self._more_than[min(_SEVERAL, max(MIN_OCCASIONS, self._occasions)) - 1]
