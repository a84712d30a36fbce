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


# The number that this thread's next autograd node will get.
next_sequence: Callable[[], int] = torch.autograd._get_sequence_nr


class Lineage:
    """Each thread counts its own nodes, so ages mean something only while one thread builds all."""

    def __init__(self) -> None:
        self.forwards = 0
        self.last_backward: Moment | None = None
        self.last_steps: dict[int, int] = {}  # optimizer to the sequence number at its last step
        self.op_stacks: dict[int, int] = {}
        self._calls: deque[Moment] = deque(maxlen=_REMEMBERED_CALLS)
        self._threads: set[int] = set()
        self._second_order = False

    @property
    def ages_hold(self) -> bool:
        # On CUDA, `create_graph` builds nodes on a device thread.
        return len(self._threads) <= 1 and not self._second_order

    def note_thread(self) -> None:
        if len(self._threads) <= 1:
            self._threads.add(threading.get_ident())

    def note_forward(self, stack: int, step: int) -> None:
        self.note_thread()
        self.forwards += 1
        self._calls.append(Moment(next_sequence(), stack, step, self.forwards))

    def note_backward(self, stack: int, step: int, frees: bool, builds_on_device: bool) -> None:
        self._second_order |= builds_on_device
        if frees:
            self.last_backward = Moment(next_sequence(), stack, step, self.forwards)

    def note_step(self, optimizer: int) -> None:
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
        unknown = Moment(sequence, 0, 0, 0)
        forward = next((m for m in reversed(self._calls) if m.sequence <= sequence), unknown)
        return forward._replace(stack=self.op_stacks.get(sequence, forward.stack))
