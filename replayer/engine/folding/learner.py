"""Replays a cycle with symbols in place of its numbers, to learn what every repeat of it does."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....traces.format.block import Timed
from .attribute_log import AttributeLog
from .compiler import Skip, compile_cycle
from .cycles import Cycle
from .state_graph import MUTABLE, Role, StateGraph, attributes_of
from .symbols import CallRecorder, Symbol, Tape, concrete

# Past these, compiling would take longer than it is likely to save.
_MAX_VALUES, _MAX_LINES = 50_000, 30_000


@dataclass(eq=False)
class _Hints:
    """The attributes that a cycle uses, by class, and the paths of the numbers that vary.

    Wrong hints cost only time, so all processes with the same kinds of event share them.
    """

    names: dict[type, set[str]] = field(default_factory=lambda: defaultdict(set))
    varying: set[int] = field(default_factory=set)
    has_all_names: bool = False

    def names_of(self, value: Any) -> set[str]:
        return self.names[type(value)]

    def add_names(self, value: Any, names: Iterable[str]) -> None:
        known = self.names_of(value)
        self.has_all_names &= known.issuperset(names)
        known.update(names)


@functools.lru_cache(64)
def _hints_for(kinds: tuple[type, ...], roots: tuple[type, ...]) -> _Hints:
    return _Hints()


class Learner:
    """The first attempts follow the attributes that the cycle uses, one level further each.

    The next finds the numbers that change, and the one after that usually succeeds.
    """

    def __init__(
        self, cycle: Cycle, roots: Sequence[Any], apply: Callable[[Iterable[Timed]], None]
    ) -> None:
        self._cycle, self._roots, self._apply = cycle, roots, apply
        self._hints = _hints_for(tuple(cycle.kinds), tuple(map(type, roots)))
        self._numbers: dict[int, Any] = {}  # as they were last, by path
        self.has_progressed = False  # whether the last attempt has made the next more promising
        self.size = 0  # of the last state that it looked at

    def attempt(self, numbers: Sequence[Any]) -> Skip | None:
        """Replay one repeat, and return the function that skips others if that is now known."""
        hints, self.has_progressed = self._hints, False
        before = StateGraph(self._roots, hints.names_of)
        self.size = len(before.nodes)
        if self.size > _MAX_VALUES:
            self._apply(self._cycle.events(numbers))
            return None
        # A number that only rare events change also becomes a symbol, once one has.
        self._note_numbers(before)
        if not hints.has_all_names:
            self._replay(before, numbers)
            self.has_progressed = True
            return None
        varying = {n for n in before.having(Role.NUMBER) if before.paths[n] in hints.varying}
        tape, log, after = self._replay_with_symbols(before, varying, numbers)
        if not hints.has_all_names or before.nodes != after.nodes:
            self.has_progressed = not hints.has_all_names
            return None
        self._note_numbers(after)
        is_new = (
            n not in varying and after.paths[n] in hints.varying for n in after.having(Role.NUMBER)
        )
        self.has_progressed = any(is_new)
        if self.has_progressed or not tape.is_complete or len(tape.lines) > _MAX_LINES:
            return None
        return compile_cycle(tape, log, before, after, varying, len(numbers))

    def _note_numbers(self, graph: StateGraph) -> None:
        earlier = self._numbers
        self._numbers = {graph.paths[n]: graph.values[n] for n in graph.having(Role.NUMBER)}
        for path, new in self._numbers.items():
            if type(new) is Symbol:
                self._numbers[path] = new.value
            if type(new) is Symbol or ((old := earlier.get(path, new)) is not new and old != new):
                self._hints.varying.add(path)

    def _replay(self, before: StateGraph, numbers: Sequence[Any]) -> AttributeLog:
        log = AttributeLog()
        with log.watching({before.nodes[n].kind for n in before.having(Role.OBJECT)}):
            self._apply(self._cycle.events(numbers))
        self._hints.has_all_names = True
        for value, names in log.objects():
            self._hints.add_names(value, names.intersection(attributes_of(value)))
        return log

    def _replay_with_symbols(
        self, before: StateGraph, varying: set[int], numbers: Sequence[Any]
    ) -> tuple[Tape, AttributeLog, StateGraph]:
        """Return also the graph of the state afterwards, which keeps its symbols."""
        tape, values, hints = Tape(), before.values, self._hints
        before.replace(
            {n: Symbol(tape, f"n{n}", values[n]) for n in varying}
            | {n: CallRecorder(tape, n, values[n]) for n in before.having(Role.ACCUMULATOR)}
        )
        tape.begin()
        inputs = [x if x is None else Symbol(tape, f"i{k}", x) for k, x in enumerate(numbers)]
        log = self._replay(before, inputs)
        after = StateGraph(self._roots, hints.names_of)
        # Symbols may also be in the objects that have left the state, and anywhere in new ones.
        old = {id(values[n]): values[n] for n in before.having(*MUTABLE)}
        for value in (after.values[n] for n in after.having(Role.OBJECT)):
            if id(value) not in old and hints.has_all_names:
                hints.add_names(value, attributes_of(value))
        whole = StateGraph(
            old.values(), lambda v: hints.names_of(v) if id(v) in old else attributes_of(v)
        )
        leaves = whole.having(Role.NUMBER, Role.ACCUMULATOR)
        found = {n: concrete(whole.values[n]) for n in leaves}
        whole.replace({n: value for n, value in found.items() if value is not whole.values[n]})
        return tape, log, after
