"""Finds which gradients were written or removed since the last scan.

A full scan costs about a microsecond for each gradient, several times a step. But a training loop
makes the same change at the same place in every iteration. Once full scans at a place have found
the same change several times, it is stored as a habit. From then on a glance reads only a few
parameters, the witnesses, and if they changed as usual the stored change is reported for all. A
mismatch brings back full scans, and so does a periodic audit.

With 64 or more parameters the result is therefore an inference: a change that no witness shares is
missed if it ends before the next full scan. Smaller models are always read in full.
"""

import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, repeat

import torch

from ...traces.records.events import Gradients
from .parameters import Parameters

_GRADIENT = operator.attrgetter("grad")
_VERSION = operator.attrgetter("_version")

# Every parameter whose id is a multiple of this is a witness. A prime fits no layer's pattern.
_WITNESS_SPACING = 61
_MIN_FOR_WITNESSES = 64  # parameters; of fewer, all are witnesses

_SCANS_TO_FORM_A_HABIT = 4
_FULL_SCANS_AFTER_A_MISMATCH = 32
_GLANCES_BETWEEN_AUDITS = 1024
_FULL_SCANS_IN_AN_AUDIT = 16
_MAX_HABITS = 1024

# The stamp of a gradient that exists, and that was last written when only witnesses were read.
_UNREAD = -1


@dataclass
class Change:
    """The ids of the parameters whose gradients were written and removed."""

    written: tuple[int, ...]
    removed: tuple[int, ...]
    # The event for this change, cached by the first caller that writes it.
    event: Gradients | None = field(default=None, compare=False)


class _Habit:
    """The change that is usually found at one place, after which `count` gradients exist."""

    def __init__(self, parameters: Parameters, change: Change, count: int) -> None:
        ids = self.ids = parameters.ids
        self.change, self.count = change, count
        self.scans = 1
        self.lengths = list(map(len, parameters.groups))
        self.is_exact = len(ids) < _MIN_FOR_WITNESSES
        written, removed = set(change.written), set(change.removed)
        places = [(g, n) for g, length in enumerate(self.lengths) for n in range(length)]
        # For each witness: its id, its group, its index there, whether its gradient changes, and
        # whether its gradient is removed.
        self.witnesses = [
            (parameter, *place, parameter in written or parameter in removed, parameter in removed)
            for parameter, place in zip(ids, places, strict=False)
            if self.is_exact or parameter % _WITNESS_SPACING == 0
        ]
        parts = (ids, change.written, change.removed)
        self.is_visible = self.is_exact or all(_witnesses(part) or not part for part in parts)


class ChangeFinder:
    """Compares each gradient's stamp, its address plus its version, with the last scan's.

    `count` is the number of gradients that exist.
    """

    def __init__(self) -> None:
        self.count = 0
        self._stamps: dict[int, int] = {}
        self._habits: dict[Hashable, _Habit] = {}
        # The habits that glances have confirmed since all stamps were last up to date, oldest
        # first.
        self._owed: dict[_Habit, None] = {}
        self._full_scans_due = 0
        self._glances = 0

    def existing(self, parameters: Iterable[int]) -> Iterator[int]:
        """Return those of the parameters that had a gradient at the last scan."""
        self._catch_up()
        return filter(self._stamps.__contains__, parameters)

    def any_exists(self, parameters: list[int]) -> bool:
        for parameter in parameters:
            if parameter in self._stamps and not (self._owed and parameter % _WITNESS_SPACING):
                return True
        return next(self.existing(parameters), None) is not None

    def find(self, parameters: Parameters, place: Hashable) -> Change:
        """Return what has changed since the last scan. `place` identifies the call site."""
        key = (place, self.count)
        habit = self._habits.get(key)
        if habit is not None and (
            (habit.ids is not parameters.ids and habit.ids != parameters.ids)
            or (len(habit.lengths) > 1 and habit.lengths != list(map(len, parameters.groups)))
        ):
            habit = None
        if len(parameters.ids) < _MIN_FOR_WITNESSES:
            if habit is not None and not self._owed and self._glance(parameters.groups, habit):
                return habit.change
        elif habit is None or habit.scans < _SCANS_TO_FORM_A_HABIT or not habit.is_visible:
            self._full_scans_due = _FULL_SCANS_AFTER_A_MISMATCH
        elif self._full_scans_due:
            self._full_scans_due -= 1
        elif self._glance(parameters.groups, habit):
            self._owed.pop(habit, None)
            self._owed[habit] = None
            self._glances += 1
            if self._glances % _GLANCES_BETWEEN_AUDITS == 0:
                self._full_scans_due = _FULL_SCANS_IN_AN_AUDIT
            return habit.change
        else:
            self._full_scans_due = _FULL_SCANS_AFTER_A_MISMATCH
        change, is_exact = self._full_scan(parameters)
        if habit is not None and (habit.change, habit.count) == (change, self.count):
            habit.scans += is_exact
        elif is_exact:
            if len(self._habits) >= _MAX_HABITS:
                self._habits.clear()
            self._habits[key] = _Habit(parameters, change, self.count)
        return change

    def _glance(self, groups: list[list[torch.Tensor]], habit: _Habit) -> bool:
        """Return whether the witnesses changed as the habit says, and if so update their stamps."""
        known, found = self._stamps, {}
        try:
            for parameter, group, index, changes, is_removed in habit.witnesses:
                if (gradient := groups[group][index].grad) is None:
                    if changes != is_removed or (parameter in known) != is_removed:
                        return False
                else:
                    stamp = found[parameter] = id(gradient) + gradient._version
                    if is_removed or (stamp != known.get(parameter)) != changes:
                        return False
        except (RuntimeError, IndexError):
            return False
        known.update(found)
        if habit.change.removed:
            for parameter, _, _, _, is_removed in habit.witnesses:
                if is_removed:
                    known.pop(parameter, None)  # a wrapper and its optimizer both list it
        self.count = len(known) if habit.is_exact else habit.count
        return True

    def _catch_up(self) -> None:
        """Apply the confirmed habits to the stamps of the parameters that are not witnesses."""
        for habit in self._owed:
            written, removed = habit.change.written, habit.change.removed
            self._stamps.update((p, _UNREAD) for p in written if p % _WITNESS_SPACING)
            for parameter in removed:
                if parameter % _WITNESS_SPACING:
                    self._stamps.pop(parameter, None)
        self._owed.clear()

    def _full_scan(self, parameters: Parameters) -> tuple[Change, bool]:
        """Read every gradient. Return the change, and whether it is exact.

        A gradient whose last stamp is `_UNREAD` counts as written only if a witness was written
        too.
        """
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
    """Return the stamp of each gradient that exists. Every loop here runs in C, for speed."""
    gradients = list(map(_GRADIENT, parameters.tensors()))
    exists = list(map(operator.is_not, gradients, repeat(None)))
    gradients = list(compress(gradients, exists))
    try:
        versions = list(map(_VERSION, gradients))
    except RuntimeError:
        versions = list(map(_version, gradients))
    stamps = map(operator.add, map(id, gradients), versions)
    return dict(zip(compress(parameters.ids, exists), stamps, strict=False))
