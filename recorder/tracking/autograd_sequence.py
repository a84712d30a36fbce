"""Tells where and when an autograd node was made, from its sequence number."""

import threading
from collections import deque
from typing import NamedTuple

from ..torch_compat import next_sequence

_MAX_CALLS = 256
_MAX_OP_STACKS = 50_000


class SequenceMark(NamedTuple):
    """The sequence number at which a call was made, and the forward passes up to then."""

    sequence: int
    stack: int
    step: int
    forwards: int


# A `SequenceMark` as it is stored. Every step makes some, and a plain tuple is quicker to build.
_RawMark = tuple[int, int, int, int]


class AutogradSequence:
    """Remembers the sequence number at recent forward passes, backward passes and steps.

    Autograd numbers its nodes in order of creation, so comparing a node's number with these tells
    which forward pass made it, and whether an optimizer has stepped since.
    """

    def __init__(self) -> None:
        self.forwards = 0
        self._last_backward: _RawMark | None = None
        self.last_steps: dict[int, int] = {}  # optimizer to the sequence number at its last step
        self.op_stacks: dict[int, int] = {}
        self._forward_marks: deque[_RawMark] = deque(maxlen=_MAX_CALLS)
        self._threads: set[int] = set()
        self._second_order = False

    @property
    def last_backward(self) -> SequenceMark | None:
        """The last backward pass that freed its graph."""
        return SequenceMark(*self._last_backward) if self._last_backward else None

    @property
    def is_reliable(self) -> bool:
        """Whether one thread has built all nodes. Each thread has a counter of its own."""
        # On CUDA, `create_graph` builds nodes on a device thread.
        return len(self._threads) <= 1 and not self._second_order

    def record_thread(self) -> None:
        if len(self._threads) <= 1:
            self._threads.add(threading.get_ident())

    def record_forward(self, stack: int, step: int) -> None:
        if threading.get_ident() not in self._threads:
            self.record_thread()
        self.forwards += 1
        self._forward_marks.append((next_sequence(), stack, step, self.forwards))

    def record_backward(self, stack: int, step: int, frees: bool, builds_on_device: bool) -> None:
        self._second_order |= builds_on_device
        if frees:
            self._last_backward = (next_sequence(), stack, step, self.forwards)

    def record_step(self, optimizer: int) -> None:
        if threading.get_ident() not in self._threads:
            self.record_thread()
        self.last_steps.pop(optimizer, None)
        self.last_steps[optimizer] = next_sequence()
        if len(self.last_steps) > _MAX_CALLS:
            del self.last_steps[next(iter(self.last_steps))]

    def record_op(self, sequence: int, stack: int) -> None:
        if len(self.op_stacks) >= _MAX_OP_STACKS:
            self.op_stacks.clear()
        self.op_stacks[sequence] = stack

    def origin(self, sequence: int) -> SequenceMark:
        """Return the forward pass that made a node, with the stack of its op if a window saw it."""
        earlier = (
            mark
            for mark in map(SequenceMark._make, reversed(self._forward_marks))
            if mark.sequence <= sequence
        )
        forward = next(earlier, SequenceMark(sequence, 0, 0, 0))
        return forward._replace(stack=self.op_stacks.get(sequence, forward.stack))
