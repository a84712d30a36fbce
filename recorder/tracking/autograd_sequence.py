"""Tells where and when an autograd node was made, from its sequence number."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

_REMEMBERED_CALLS = 256
_REMEMBERED_OPS = 50_000


class Moment(NamedTuple):
    sequence: int
    stack: int
    step: int
    forwards: int


# A moment as every step stores it, which is quicker without the names.
_Fields = tuple[int, int, int, int]

# The number that this thread's next autograd node will get.
next_sequence: Callable[[], int] = torch.autograd._get_sequence_nr


class Lineage:
    """Each thread counts its own nodes, so ages mean something only while one thread builds all."""

    def __init__(self) -> None:
        self.forwards = 0
        self._last_backward: _Fields | None = None
        self.last_steps: dict[int, int] = {}  # optimizer to the sequence number at its last step
        self.op_stacks: dict[int, int] = {}
        self._calls: deque[_Fields] = deque(maxlen=_REMEMBERED_CALLS)
        self._threads: set[int] = set()
        self._second_order = False

    @property
    def last_backward(self) -> Moment | None:
        """The last that freed its graph."""
        return Moment(*self._last_backward) if self._last_backward else None

    @property
    def ages_hold(self) -> bool:
        # On CUDA, `create_graph` builds nodes on a device thread.
        return len(self._threads) <= 1 and not self._second_order

    def note_thread(self) -> None:
        if len(self._threads) <= 1:
            self._threads.add(threading.get_ident())

    def note_forward(self, stack: int, step: int) -> None:
        if threading.get_ident() not in self._threads:
            self.note_thread()
        self.forwards += 1
        self._calls.append((next_sequence(), stack, step, self.forwards))

    def note_backward(self, stack: int, step: int, frees: bool, builds_on_device: bool) -> None:
        self._second_order |= builds_on_device
        if frees:
            self._last_backward = (next_sequence(), stack, step, self.forwards)

    def note_step(self, optimizer: int) -> None:
        if threading.get_ident() not in self._threads:
            self.note_thread()
        self.last_steps.pop(optimizer, None)
        self.last_steps[optimizer] = next_sequence()
        if len(self.last_steps) > _REMEMBERED_CALLS:
            del self.last_steps[next(iter(self.last_steps))]

    def note_op(self, sequence: int, stack: int) -> None:
        if len(self.op_stacks) >= _REMEMBERED_OPS:
            self.op_stacks.clear()
        self.op_stacks[sequence] = stack

    def origin(self, sequence: int) -> Moment:
        """The forward before the node, with the stack of its op in place if a window saw that."""
        earlier = (m for m in map(Moment._make, reversed(self._calls)) if m.sequence <= sequence)
        forward = next(earlier, Moment(sequence, 0, 0, 0))
        return forward._replace(stack=self.op_stacks.get(sequence, forward.stack))
