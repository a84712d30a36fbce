"""Finds which gradients were written or removed since the last look.

Looking at every gradient costs about a microsecond each, several times a step. A training loop does
the same at the same place on every trip, so once a place has a habit, a few witnesses confirm it.
Any surprise, and a regular audit, bring back full looks, which correct what a habit got wrong.
"""

import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import compress, repeat
from typing import NamedTuple

from .parameters import Parameters

_GRADIENT = operator.attrgetter("grad")
_VERSION = operator.attrgetter("_version")

# Every parameter whose id is a multiple of this is a witness. A prime fits no layer's pattern.
_WITNESS_SPACING = 61
_FEWEST_FOR_A_HABIT = 64  # parameters; fewer are as quick to look at in full

_LOOKS_TO_FORM_A_HABIT = 4
_FULL_LOOKS_AFTER_A_SURPRISE = 32
_GLANCES_BETWEEN_AUDITS = 1024
_FULL_LOOKS_IN_AN_AUDIT = 16
_MOST_HABITS = 1024

# The stamp of a gradient that exists, and that was last written when only witnesses were read.
_UNREAD = -1


class Change(NamedTuple):
    written: tuple[int, ...]
    removed: tuple[int, ...]


@dataclass
class _Habit:
    ids: list[int]
    change: Change
    looks: int = 1

    def __post_init__(self) -> None:
        self.witnesses = _witnesses(self.ids)
        self.positions = [n for n, p in enumerate(self.ids) if p % _WITNESS_SPACING == 0]
        self.witnessed = Change(*(tuple(_witnesses(part)) for part in self.change))
        self.unread = dict.fromkeys(self.change.written, _UNREAD)
        parts = zip((self.ids, *self.change), (self.witnesses, *self.witnessed), strict=True)
        self.is_visible = all(seen or not part for part, seen in parts)


class ChangeFinder:
    """`stamps` has an entry for each gradient that exists: its address plus its version."""

    def __init__(self) -> None:
        self.stamps: dict[int, int] = {}
        self._habits: dict[Hashable, _Habit] = {}
        self._full_looks_due = 0
        self._glances = 0

    def find(self, parameters: Parameters, place: Hashable) -> Change:
        if len(parameters.ids) < _FEWEST_FOR_A_HABIT:
            return self._look(parameters)[0]
        key = (place, len(self.stamps))
        habit = self._habits.get(key)
        if habit is not None and habit.ids != parameters.ids:
            habit = None
        if habit is None or habit.looks < _LOOKS_TO_FORM_A_HABIT or not habit.is_visible:
            self._full_looks_due = _FULL_LOOKS_AFTER_A_SURPRISE
        elif self._full_looks_due:
            self._full_looks_due -= 1
        elif self._glance(parameters, habit):
            return habit.change
        else:
            self._full_looks_due = _FULL_LOOKS_AFTER_A_SURPRISE
        change, is_exact = self._look(parameters)
        if habit is not None and habit.change == change:
            habit.looks += is_exact
        elif is_exact:
            if len(self._habits) >= _MOST_HABITS:
                self._habits.clear()
            self._habits[key] = _Habit(list(parameters.ids), change)
        return change

    def _glance(self, parameters: Parameters, habit: _Habit) -> bool:
        """If the witnesses did as usual, take it that all did."""
        witnesses = Parameters(habit.witnesses, [parameters.at(habit.positions)])
        stamps = _stamps(witnesses)
        if self._compare(witnesses, stamps) != habit.witnessed:
            return False
        self.stamps.update(habit.unread)
        self._apply(stamps, habit.change.removed)
        self._glances += 1
        if self._glances % _GLANCES_BETWEEN_AUDITS == 0:
            self._full_looks_due = _FULL_LOOKS_IN_AN_AUDIT
        return True

    def _look(self, parameters: Parameters) -> tuple[Change, bool]:
        """Also whether that is exact. Unread gradients count as written if a witness was."""
        stamps = _stamps(parameters)
        change = self._compare(parameters, stamps)
        is_exact = _UNREAD not in map(self.stamps.get, change.written)
        if not is_exact and not _witnesses(change.written):
            written = tuple(p for p in change.written if self.stamps.get(p) != _UNREAD)
            change = change._replace(written=written)
        self._apply(stamps, change.removed)
        return change, is_exact

    def _compare(self, parameters: Parameters, stamps: dict[int, int]) -> Change:
        known, removed = self.stamps, []
        if len(stamps) < len(parameters.ids):
            removed = sorted((known.keys() & parameters.ids).difference(stamps))
        differs = map(operator.ne, stamps.values(), map(known.get, stamps))
        return Change(tuple(compress(stamps, differs)), tuple(removed))

    def _apply(self, stamps: dict[int, int], removed: tuple[int, ...]) -> None:
        self.stamps.update(stamps)
        if len(removed) == len(self.stamps) and not stamps:
            self.stamps.clear()
        else:
            for parameter in removed:
                self.stamps.pop(parameter, None)


def _witnesses(parameters: Iterable[int]) -> list[int]:
    return [parameter for parameter in parameters if parameter % _WITNESS_SPACING == 0]


def _stamps(parameters: Parameters) -> dict[int, int]:
    """Of the gradients that exist. Every loop here runs in C."""
    gradients = list(map(_GRADIENT, parameters.tensors()))
    exists = list(map(operator.is_not, gradients, repeat(None)))
    gradients = list(compress(gradients, exists))
    try:
        versions = list(map(_VERSION, gradients))
    except RuntimeError:  # one that was made in inference mode has none
        versions = [0 if gradient.is_inference() else gradient._version for gradient in gradients]
    stamps = map(operator.add, map(id, gradients), versions)
    return dict(zip(compress(parameters.ids, exists), stamps, strict=False))
