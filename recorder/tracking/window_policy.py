"""Decides when an op window opens and closes. It knows nothing of torch."""

from collections import Counter
from collections.abc import Hashable

from ...traces.records.events import Backward, Batch, CallEvent, Forward, LoaderPass, Step, ZeroGrad
from ..core import limits
from ..schedule import FIRST_PERIODIC_WINDOW_STEP

# Each op costs about 0.1 ms to record, so a window ends at MAX_OPS. It ends sooner after a run of
# stray ops, outside any recorded call, since by then the job has left its training loop.
MAX_OPS = 20_000
MAX_STRAY_OPS = 3_000
MAX_OPS_WHEN_FULL = 500_000

# All of a run's windows share a budget of ops, which refills slowly.
_OP_BUDGET = 100_000
_REFILL_PER_STEP = 2
_OPENING_COST = 500

# An optimizer's first window covers two iterations, to show what one passes on to the next.
_FIRST_WINDOW_ITERATIONS = 2

# At most this many optimizers get a window for their first step.
_MAX_OPTIMIZERS = 16

# The calls that give a training loop its shape.
TRANSITION_CALLS = (Forward, Backward, Step, ZeroGrad)
LOADING_CALLS = (Batch, LoaderPass)

_Transition = tuple[int, int, Hashable]


class WindowPolicy:
    """Opens a window at each new call transition, and closes it when the loop repeats.

    A transition is a call together with the call before it. A new one means that the job has taken
    a new path through its code.
    """

    def __init__(self) -> None:
        self._budget = _OP_BUDGET
        self._last_call: CallEvent | None = None
        self._transitions: set[_Transition] = set()
        self._optimizers: set[int] = set()
        self._in_window: Counter[_Transition] = Counter()
        self._iterations = _FIRST_WINDOW_ITERATIONS
        self._has_step = False  # the open window
        self._step = 0
        self._periodic_window_due = False

    def record_step(self, step: int) -> None:
        self._budget = min(_OP_BUDGET, self._budget + _REFILL_PER_STEP * (step - self._step))
        self._step = step
        self._periodic_window_due |= step >= FIRST_PERIODIC_WINDOW_STEP and step & (step - 1) == 0

    def record_new_optimizer(self) -> None:
        if len(self._optimizers) < _MAX_OPTIMIZERS:
            self._iterations, self._has_step = _FIRST_WINDOW_ITERATIONS, False

    def opened(self) -> None:
        self._budget -= _OPENING_COST
        self._periodic_window_due = False

    def closed(self, ops: int) -> None:
        self._budget -= ops
        if self._has_step:
            self._iterations, self._has_step = 1, False
        self._in_window.clear()

    def wants_window(self, call: CallEvent, previous_stack: int, is_open: bool) -> bool:
        """Advance past a call, and return whether a window should be open from it on."""
        if type(call) not in TRANSITION_CALLS:
            return is_open
        transition = (previous_stack, call.stack, self._variant(call))
        previous, self._last_call = self._last_call, call
        is_new = (
            transition not in self._transitions and len(self._transitions) < limits.MAX_TRANSITIONS
        )
        if not is_open:
            is_periodic = self._periodic_window_due and type(call) is Forward
            if not (is_new or is_periodic) or self._budget <= 0:
                return False
            self._in_window.clear()
        self._transitions.add(transition)
        self._in_window[transition] += 1
        self._has_step |= type(call) is Step
        extra_iterations = self._in_window[transition] - self._iterations
        if type(call) is Forward:
            # A recurrent cell is called many times for one backward.
            extends_graph = (
                isinstance(previous, Forward) and previous.grad_enabled and call.grad_enabled
            )
            return extra_iterations <= 0 or extends_graph
        return extra_iterations <= 1

    def _variant(self, call: CallEvent) -> Hashable:
        """Tell apart calls from one stack: forward passes by their modes, steps by optimizer."""
        if isinstance(call, Forward):
            return (call.grad_enabled, call.training)
        if isinstance(call, Step):
            if len(self._optimizers) < _MAX_OPTIMIZERS:
                self._optimizers.add(call.optimizer)
            return call.optimizer if call.optimizer in self._optimizers else 0
        return 0
