"""Records whether the autograd graphs of earlier calls are still alive.

A token is stored in the metadata of a graph's output nodes, and is referenced only weakly from
here, so it dies when the graph does.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from ....traces.records import events
from ...core import limits, notices
from ...core.guard import Recorder
from ...core.plans import Flags
from ...core.python_core import Call
from ...schedule import Schedule, next_graph_round
from ...torch_compat import in_functorch_transform
from ...tracking import safe_inspect
from ...tracking.patching import Probe
from ...tracking.planner import Phase

_METADATA_KEY = "tracerec"
_MAX_OUTPUTS = 4

# A round marks the graphs of the first calls from a stack, and counts the live ones at a later
# call. Both tables are keyed by `across_steps`. A round across steps waits longer before it counts,
# since a job may keep its last few graphs on purpose.
_MARKED_CALLS = {True: 5, False: 3}
_COUNT_AT_CALL = {True: 10, False: 4}


class _Token:
    pass


@dataclass
class _Round:
    began: int
    last: tuple[int, int] = (-1, -1)  # the step and the number of backward passes
    calls: int = 0
    tokens: list["weakref.ref[_Token]"] = field(default_factory=list)


class GraphLifetimeProbe:
    def __init__(self, probe: Probe, recorder: Recorder, schedule: Schedule) -> None:
        self._core = recorder.core
        self._writer = recorder.writer
        self._schedule = schedule
        self._rounds: dict[tuple[int, bool], _Round] = {}
        self._quiet_until: dict[int, int] = {}  # by stack, once its round across steps is over
        self._passes = 0
        probe.listen(Phase.ENDING, self._after_forward, events.Forward)
        probe.listen(Phase.BEGUN, self._before_backward, events.Backward)
        probe.subscribe(notices.LeakSearchStarted, self._start_over)

    def _start_over(self, notice: notices.LeakSearchStarted) -> None:
        """Allow new rounds at once, because memory has begun to grow."""
        self._rounds = {
            key: r for key, r in self._rounds.items() if r.calls < _COUNT_AT_CALL[key[1]]
        }
        self._quiet_until.clear()

    def _after_forward(self, call: Call) -> None:
        stack = call.event.stack
        if call.event.grad_enabled and self._is_watched(stack):
            self._advance_round(stack, call.result, across_steps=True)
            self._advance_round(stack, call.result, across_steps=False)

    def _before_backward(self, call: Call) -> None:
        if call.flags & Flags.BACKWARD:
            self._passes += 1
            if self._is_watched(call.event.stack):
                self._advance_round(call.event.stack, call.args[0], across_steps=True)

    def _is_watched(self, stack: int) -> bool:
        if self._core.step < self._quiet_until.get(stack, 0) or self._core.backward_passes:
            return False
        if len(self._rounds) >= limits.MAX_GRAPH_ROUNDS and (stack, True) not in self._rounds:
            self._writer.unseen(events.GRAPH_LIFETIMES, "too many lines build graphs to follow all")
            return False
        return not in_functorch_transform()

    def _advance_round(self, stack: int, result: Any, across_steps: bool) -> None:
        """Mark this call's graph or count the live ones, as the stack's round requires.

        A round across steps takes one call from each step. A round within a step starts again at
        each backward pass.
        """
        step, key = self._core.step, (stack, across_steps)
        now, current = (step, self._passes), self._rounds.get(key)
        if current is not None and across_steps and current.last[0] == step:
            return
        is_over = current is not None and current.calls >= _COUNT_AT_CALL[across_steps]
        if current is not None and is_over and step < next_graph_round(current.began):
            return
        if current is None or is_over or (not across_steps and current.last != now):
            current = self._rounds[key] = _Round(step)
        current.last = now
        current.calls += 1
        self._schedule.inspect(1)
        if current.calls <= _MARKED_CALLS[across_steps]:
            current.tokens += _mark(result)
        elif current.calls == _COUNT_AT_CALL[across_steps]:
            alive = sum(token() is not None for token in current.tokens)
            self._writer.emit(events.GraphsAlive(stack, len(current.tokens), alive, across_steps))
            if across_steps:
                self._quiet_until[stack] = next_graph_round(current.began)


def _mark(result: Any) -> list["weakref.ref[_Token]"]:
    """Put one token on all outputs' nodes, so that it lives while any of their graphs does."""
    token = _Token()
    try:
        # Asking a view for its node could make autograd build it a new one.
        bases = [
            t._base if t._is_view() else t for t in safe_inspect.tensors_in(result, _MAX_OUTPUTS)
        ]
        nodes: list[Any] = [t.grad_fn for t in bases if t is not None and t.grad_fn is not None]
        for node in nodes:
            node.metadata.setdefault(_METADATA_KEY, []).append(token)
    except RuntimeError:  # a custom function's node that is already gone
        return []
    return [weakref.ref(token)] if nodes else []


install = GraphLifetimeProbe
