"""Finds which gradients were written or removed since the last look.

Looking at every gradient costs about a microsecond each, several times a step. A training loop does
the same at the same place on every trip, so once a place has a habit, a few witnesses confirm it.
Any surprise, and a regular audit, bring back full looks, which correct what a habit got wrong.
"""

import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, repeat

import torch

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


@dataclass
class Change:
    written: tuple[int, ...]
    removed: tuple[int, ...]
    # The ids of both sets in the trace, kept here by whoever first looks them up.
    sets: tuple[int, int] | None = field(default=None, compare=False)


class _Habit:
    """What happens at one place. Afterwards, `count` gradients exist."""

    def __init__(self, ids: list[int], change: Change, count: int) -> None:
        self.ids, self.change, self.count = list(ids), change, count
        self.looks = 1
        self.witnesses = _witnesses(ids)
        self.positions = [n for n, p in enumerate(ids) if p % _WITNESS_SPACING == 0]
        written, removed = _witnesses(change.written), _witnesses(change.removed)
        self.writes = [p in written for p in self.witnesses]
        self.removes = [p in removed for p in self.witnesses]
        parts = ((ids, self.witnesses), (change.written, written), (change.removed, removed))
        self.is_visible = all(seen or not part for part, seen in parts)


class ChangeFinder:
    """A gradient's stamp is its address plus its version. `count` gradients exist."""

    def __init__(self) -> None:
        self.count = 0
        self._stamps: dict[int, int] = {}
        self._habits: dict[Hashable, _Habit] = {}
        self._owed: dict[
            _Habit, None
        ] = {}  # followed since all the stamps were right, oldest first
        self._full_looks_due = 0
        self._glances = 0

    def existing(self, parameters: Iterable[int]) -> Iterator[int]:
        self._catch_up()
        return filter(self._stamps.__contains__, parameters)

    def any_exists(self, parameters: list[int]) -> bool:
        witnessed = (p in self._stamps for p in parameters if p % _WITNESS_SPACING == 0)
        return any(witnessed) or next(self.existing(parameters), None) is not None

    def find(self, parameters: Parameters, place: Hashable) -> Change:
        if len(parameters.ids) < _FEWEST_FOR_A_HABIT:
            return self._look(parameters)[0]
        key = (place, self.count)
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
        if habit is not None and (habit.change, habit.count) == (change, self.count):
            habit.looks += is_exact
        elif is_exact:
            if len(self._habits) >= _MOST_HABITS:
                self._habits.clear()
            self._habits[key] = _Habit(parameters.ids, change, self.count)
        return change

    def _glance(self, parameters: Parameters, habit: _Habit) -> bool:
        """If the witnesses did as usual, take it that all did."""
        known, found = self._stamps, []
        tensors = parameters.at(habit.positions)
        for parameter, tensor, writes, removes in zip(
            habit.witnesses, tensors, habit.writes, habit.removes, strict=False
        ):
            gradient = tensor.grad
            stamp = None if gradient is None else id(gradient) + _version(gradient)
            if (stamp != known.get(parameter)) != (writes or removes):
                return False
            if writes or removes:
                if removes != (stamp is None):
                    return False
                found.append((parameter, stamp))
        for parameter, stamp in found:
            if stamp is None:
                known.pop(parameter, None)  # a wrapper and its optimizer both list it
            else:
                known[parameter] = stamp
        self._owed.pop(habit, None)
        self._owed[habit], self.count = None, habit.count
        self._glances += 1
        if self._glances % _GLANCES_BETWEEN_AUDITS == 0:
            self._full_looks_due = _FULL_LOOKS_IN_AN_AUDIT
        return True

    def _catch_up(self) -> None:
        """Apply to the other gradients what the witnesses were seen to do."""
        for habit in self._owed:
            written, removed = habit.change.written, habit.change.removed
            self._stamps.update((p, _UNREAD) for p in written if p % _WITNESS_SPACING)
            for parameter in removed:
                if parameter % _WITNESS_SPACING:
                    self._stamps.pop(parameter, None)
        self._owed.clear()

    def _look(self, parameters: Parameters) -> tuple[Change, bool]:
        """Also whether that is exact. Unread gradients count as written if a witness was."""
        if self._owed:
            self._catch_up()
        known, stamps, removed = self._stamps, _stamps(parameters), []
        if len(stamps) < len(parameters.ids):
            removed = sorted((known.keys() & parameters.ids).difference(stamps))
        written = tuple(compress(stamps, map(operator.ne, stamps.values(), map(known.get, stamps))))
        is_exact = _UNREAD not in map(known.get, written)
        if not is_exact and not _witnesses(written):
            written = tuple(p for p in written if known.get(p) != _UNREAD)
        known.update(stamps)
        for parameter in removed:
            del known[parameter]
        self.count = len(known)
        return Change(written, tuple(removed)), is_exact


def _version(gradient: torch.Tensor) -> int:
    try:
        return gradient._version
    except RuntimeError:  # one that was made in inference mode has none
        return 0


def _witnesses(parameters: Iterable[int]) -> list[int]:
    return [parameter for parameter in parameters if parameter % _WITNESS_SPACING == 0]


def _stamps(parameters: Parameters) -> dict[int, int]:
    """Of the gradients that exist. Every loop here runs in C."""
    gradients = list(map(_GRADIENT, parameters.tensors()))
    exists = list(map(operator.is_not, gradients, repeat(None)))
    gradients = list(compress(gradients, exists))
    try:
        versions = list(map(_VERSION, gradients))
    except RuntimeError:
        versions = list(map(_version, gradients))
    stamps = map(operator.add, map(id, gradients), versions)
    return dict(zip(compress(parameters.ids, exists), stamps, strict=False))
