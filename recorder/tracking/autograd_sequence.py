"""Tells where and when an autograd node was made, from its sequence number."""

import threading
from collections import deque
from typing import NamedTuple

from ..core import limits
from ..core.plans import MarkSequence


class SequenceMark(NamedTuple):
    """The sequence number at which a call was made."""

    sequence: int
    stack: int
    step: int


_Marks = deque[tuple[int, int, int]]


class AutogradSequence:
    """Remembers the sequence number at recent forward passes, backward passes and steps.

    Autograd numbers its nodes in order of creation, so comparing a node's number with these tells
    which forward pass made it, and whether an optimizer has stepped since.
    """

    def __init__(self) -> None:
        self._forwards: _Marks = deque(maxlen=limits.MAX_SEQUENCE_MARKS)
        self._backwards: _Marks = deque(maxlen=1)
        self._steps: dict[int, _Marks] = {}  # by optimizer
        self._op_stacks: dict[int, int] = {}
        self._threads: set[int] = set()
        # On CUDA, `create_graph` builds nodes on a device thread.
        self.has_nodes_from_device = False

    @property
    def last_backward(self) -> SequenceMark | None:
        """The last backward pass that freed its graph."""
        return SequenceMark(*self._backwards[0]) if self._backwards else None

    @property
    def last_steps(self) -> dict[int, int]:
        """The sequence number at each optimizer's last step."""
        return {optimizer: marks[0][0] for optimizer, marks in self._steps.items() if marks}

    @property
    def is_reliable(self) -> bool:
        """Whether one thread has built all nodes. Each thread has a counter of its own."""
        return len(self._threads) <= 1 and not self.has_nodes_from_device

    def forwards_since(self, sequence: int) -> int:
        return sum(mark[0] >= sequence for mark in self._forwards)

    def record_thread(self) -> None:
        if len(self._threads) <= 1:
            self._threads.add(threading.get_ident())

    def mark_forward(self, stack: int) -> MarkSequence:
        self.record_thread()
        return MarkSequence(self._forwards.append, stack)

    def mark_backward(self, stack: int) -> MarkSequence:
        return MarkSequence(self._backwards.append, stack)

    def mark_step(self, stack: int, optimizer: int) -> MarkSequence:
        self.record_thread()
        marks = self._steps.pop(optimizer, deque(maxlen=1))
        limits.put_bounded(self._steps, optimizer, marks, limits.MAX_SEQUENCE_MARKS)
        return MarkSequence(marks.append, stack)

    def record_op(self, sequence: int, stack: int) -> None:
        if len(self._op_stacks) >= limits.MAX_OP_STACKS:
            self._op_stacks.clear()
        self._op_stacks[sequence] = stack

    def origin(self, sequence: int) -> SequenceMark:
        """Return the forward pass that made a node, with the stack of its op if a window saw it."""
        earlier = (mark for mark in reversed(self._forwards) if mark[0] <= sequence)
        forward = SequenceMark(*next(earlier, (sequence, 0, 0)))
        return forward._replace(stack=self._op_stacks.get(sequence, forward.stack))
