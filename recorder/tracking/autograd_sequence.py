"""Tells where and when an autograd node was made, from its sequence number."""

import threading
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from ..core import limits
from ..core.plans import MarkSequence


class SequenceMark(NamedTuple):
    """The sequence number at which a call was made."""

    sequence: int
    stack: int
    step: int


class _Marks:
    """The most recent marks of one kind, which the core writes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.view = memoryview(array("q", [0] * (1 + 3 * capacity)))

    def newest_first(self) -> Iterator[SequenceMark]:
        count = self.view[0]
        numbers = reversed(range(max(0, count - self._capacity), count))
        starts = (1 + 3 * (number % self._capacity) for number in numbers)
        return (SequenceMark(*self.view[start : start + 3]) for start in starts)


class AutogradSequence:
    """Remembers the sequence number at recent forward passes, backward passes and steps.

    Autograd numbers its nodes in order of creation, so comparing a node's number with these tells
    which forward pass made it, and whether an optimizer has stepped since.
    """

    def __init__(self) -> None:
        self._forwards = _Marks(limits.MAX_SEQUENCE_MARKS)
        self._backwards = _Marks(1)
        self._steps: dict[int, _Marks] = {}  # by optimizer
        self._op_stacks: dict[int, int] = {}
        self._threads: set[int] = set()
        self._device_passes = _Marks(1)

    @property
    def last_backward(self) -> SequenceMark | None:
        """The last backward pass that freed its graph."""
        return next(self._backwards.newest_first(), None)

    @property
    def last_steps(self) -> dict[int, int]:
        """The sequence number at each optimizer's last step."""
        return {
            optimizer: mark.sequence
            for optimizer, marks in self._steps.items()
            for mark in marks.newest_first()
        }

    def why_unordered(self, sequence: int) -> str | None:
        """Return why a node with a lower number may not be older than this mark, if it may not.

        Each thread has a counter of its own. On a device, `create_graph` builds nodes on autograd's
        thread, but whatever their numbers, those are older than any mark made after that pass.
        """
        if len(self._threads) > 1:
            return "graphs were built on several threads"
        if any(mark.sequence > sequence for mark in self._device_passes.newest_first()):
            return "create_graph=True on a device hides which nodes are older than a step"
        return None

    def forwards_since(self, sequence: int) -> int:
        return sum(mark.sequence >= sequence for mark in self._forwards.newest_first())

    def record_thread(self) -> None:
        if len(self._threads) <= 1:
            self._threads.add(threading.get_ident())

    def mark_forward(self, stack: int) -> MarkSequence:
        self.record_thread()
        return MarkSequence(self._forwards.view, stack)

    def mark_backward(self, stack: int) -> MarkSequence:
        return MarkSequence(self._backwards.view, stack)

    def mark_device_pass(self, stack: int) -> MarkSequence:
        """Mark a backward pass that builds a graph on a device."""
        return MarkSequence(self._device_passes.view, stack)

    def mark_step(self, stack: int, optimizer: int) -> MarkSequence:
        self.record_thread()
        marks = self._steps.pop(optimizer, None) or _Marks(1)
        limits.put_bounded(self._steps, optimizer, marks, limits.MAX_SEQUENCE_MARKS)
        return MarkSequence(marks.view, stack)

    def record_op(self, sequence: int, stack: int) -> None:
        if len(self._op_stacks) >= limits.MAX_OP_STACKS:
            self._op_stacks.clear()
        self._op_stacks[sequence] = stack

    def origin(self, sequence: int) -> SequenceMark:
        """Return the forward pass that made a node, with the stack of its op if a window saw it."""
        earlier = (mark for mark in self._forwards.newest_first() if mark.sequence <= sequence)
        forward = next(earlier, SequenceMark(sequence, 0, 0))
        return forward._replace(stack=self._op_stacks.get(sequence, forward.stack))
