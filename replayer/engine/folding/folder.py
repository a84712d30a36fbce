"""Replays a stream, and skips what it can prove about the steps that repeat.

Nearly all steps of a run have the same events, apart from times, losses and rates (`cycles`). One
such cycle is replayed with symbols in place of those numbers, and of the counters in the state and
in the observers (`learner`, `symbols`). If the state then has the shape that it had before
(`state_graph`), the cycle's whole effect is a few hundred lines of arithmetic and comparisons.
These are compiled into a loop (`compiler`), which stops at the first repeat for which any
comparison would come out differently. That repeat is replayed in full.

So an observer needs no knowledge of this, and gets the same result. One that keeps a growing list,
or hands numbers to C, only prevents the skipping. It must keep its state in its attributes, and
have no other effects.
"""

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from ....traces.format.block import Block, Timed
from ...bounded_dict import BoundedDict
from ...state.training_state import State
from .compiler import MadeCall, Outcome, Skip
from .cycles import MAX_CYCLES, Cycle, CycleFinder, Repeat
from .learner import Learner

# Set it to 0 to replay every step.
VARIABLE = "TRACEREC_FOLD"

# A cycle is learned once this many of its events in a row could not be skipped. Learning costs as
# much as replaying `_LEARNING_COST` events, and is put off twice as long whenever it did not pay.
_EVENTS_BEFORE_LEARNING = 256
_LEARNING_COST = 2048
_MAX_ATTEMPTS_IN_A_ROW = 16

# All learning together has a budget, in events; each value of the state costs about one for each
# attempt. It starts with this much, and gains a share of the events that were replayed or skipped.
_FIRST_BUDGET = 20_000
_SHARE_OF_REPLAYED, _SHARE_OF_SKIPPED = 1 / 16, 1 / 4

_MAX_SKIPS_PER_CYCLE = 6

# While a cycle cannot be skipped, that is tried again after this fraction of the failures so far.
_RETRY_FRACTION = 8


class Folder:
    """`apply` replays events in full, and changes only what can be reached from `roots`."""

    def __init__(
        self, state: State, roots: Sequence[Any], apply: Callable[[Iterable[Timed]], None]
    ) -> None:
        self._state, self._roots, self._apply = state, roots, apply
        self._finder = CycleFinder() if os.environ.get(VARIABLE) != "0" else None
        self._skippers: BoundedDict[Cycle, _Skipper] = BoundedDict(MAX_CYCLES)
        self._budget: float = _FIRST_BUDGET

    def advance(self, block: Block) -> None:
        for part in self._finder.split(block) if self._finder else [block]:
            if isinstance(part, Block):
                self._apply(part)
                self._budget += _SHARE_OF_REPLAYED * len(part)
            else:
                self._fold(part)

    def _fold(self, repeat: Repeat) -> None:
        cycle, block, start, times = repeat
        if (skipper := self._skippers.get(cycle)) is None:
            skipper = self._skippers[cycle] = _Skipper(Learner(cycle, self._roots, self._apply))
        # A usual repeat must come first, since it may change what an unusual one kept as evidence.
        done, is_settled = 0, cycle.precedes(block, start)
        for first in (numbers := cycle.numbers(block, start, times)):
            outcome = None
            if is_settled and self._state.window is None:
                if skipper.is_learning or (skipper.wants_to_learn and self._budget > 0):
                    self._budget -= skipper.learn(first)
                    done += 1
                    continue
                outcome = skipper.skip(first, numbers, cycle.length)
            skipped = outcome.skipped if outcome else 0
            self._budget += cycle.length * (_SHARE_OF_REPLAYED + _SHARE_OF_SKIPPED * skipped)
            done += skipped
            if done < times:
                with _already_made(outcome.calls if outcome else []):
                    position = start + done * cycle.length
                    self._apply(block[position : position + cycle.length])
            done, is_settled = done + 1, outcome is None


class _Skipper:
    """Keeps the functions that skip one cycle, and decides when to learn another."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._skips: deque[Skip] = deque(maxlen=_MAX_SKIPS_PER_CYCLE)  # the last that worked first
        self._patience = _EVENTS_BEFORE_LEARNING
        self._failures = self._next_try = self._attempts = 0
        self._lost = self._saved = 0  # events, since the last success and the last learning

    @property
    def wants_to_learn(self) -> bool:
        return self._lost >= self._patience

    @property
    def is_learning(self) -> bool:
        return self._attempts > 0

    def learn(self, numbers: tuple[Any, ...]) -> int:
        """Replay one repeat, and return what that has cost."""
        self._attempts += 1
        if (skip := self._learner.attempt(numbers)) is not None:
            self._skips.appendleft(skip)
        elif self._learner.has_progressed and self._attempts < _MAX_ATTEMPTS_IN_A_ROW:
            return self._learner.size
        has_paid = self._saved >= _LEARNING_COST
        self._patience = _EVENTS_BEFORE_LEARNING if has_paid else 2 * self._patience
        self._failures = self._next_try = self._attempts = self._lost = self._saved = 0
        return self._learner.size

    def skip(
        self, first: tuple[Any, ...], rest: Iterator[tuple[Any, ...]], length: int
    ) -> Outcome | None:
        """Skip as many repeats as possible. With None, nothing was taken from `rest`."""
        for skip in self._skips if self._failures >= self._next_try else ():
            outcome = skip(chain([first], rest))
            if outcome is not None and (outcome.skipped or outcome.calls):
                self._skips.remove(skip)
                self._skips.appendleft(skip)
                self._failures = self._next_try = self._lost = 0
                self._saved += outcome.skipped * length
                return outcome
            self._next_try = self._failures + 1 + self._failures // _RETRY_FRACTION
        self._failures, self._lost = self._failures + 1, self._lost + length
        return None


@contextlib.contextmanager
def _already_made(calls: list[MadeCall]) -> Iterator[None]:
    """Answer the first calls of a repeat, which the compiled loop made before it stopped."""
    results: dict[tuple[Any, str], deque[Any]] = defaultdict(deque)
    for accumulator, method, result in calls:
        results[accumulator, method].append(result)
    for (accumulator, method), queue in results.items():
        setattr(accumulator, method, _answering(queue, getattr(accumulator, method)))
    try:
        yield
    finally:
        for accumulator, method in results:
            delattr(accumulator, method)


def _answering(results: deque[Any], method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: results.popleft() if results else method(*arguments)
