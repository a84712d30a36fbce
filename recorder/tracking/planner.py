"""Asks a probe to describe a call for which the core has no plan, and caches the answer.

A cached plan is wrong if its description depended on something that the core does not check. The
core's key covers the patched function, the stack, the thread, the receiver's identity, the previous
transition, whether a backward pass is open, and whether any gradient is left from a step. A change
to models or optimizers empties the cache. A probe must get everything else through
`Description.read`, which makes a guard of it.
"""

import enum
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, get_args

from torch.compiler import is_compiling
from torch.utils.data import get_worker_info

from ...traces.records import events
from ..core import limits
from ..core.guard import WRITER_PROBE, Recorder
from ..core.interrupts import is_the_jobs
from ..core.plans import NATIVE_ACTIONS, Action, Flags, Guard, Plan, Reader
from ..core.python_core import Call, Site
from ..schedule import WARMUP_CALLS, Schedule
from ..torch_compat import is_jit_tracing
from .model_registry import ModelRegistry
from .window_policy import LOADING_CALLS, TRANSITION_CALLS

# A guard keeps its value and compares it, so the value must be small and hold nothing of the job's.
_GUARDABLE = (type(None), bool, int, float, str, bytes, tuple, type)

Listener = Callable[[Call], None]


class Phase(enum.Enum):
    """When a listener is shown an inspected call. Each comes after the plan's own actions."""

    BEFORE = enum.auto()  # its event is written
    BEGUN = enum.auto()  # the patched function is about to run
    ENDING = enum.auto()  # it has returned or raised
    ENDED = enum.auto()  # the call is closed, and the step too if it ended one


def given(call: Call, position: int, name: str) -> Any:
    """Return an argument of a call, whether it was passed by position or by name."""
    return call.args[position] if position < len(call.args) else call.kwargs.get(name)


class Description:
    """A call that is being described, and the guards that its plan will have."""

    def __init__(self, call: Call, current_stack: Callable[[], int]) -> None:
        self.call = call
        self.args = call.args
        self.guards: list[Guard] = []
        self.is_cacheable = True
        self._current_stack = current_stack
        self._stack = 0

    @property
    def stack(self) -> int:
        self._stack = self._stack or self._current_stack()
        return self._stack

    def read(self, reader: Reader) -> Any:
        """Return a value, and let the plan apply only to calls for which it is the same.

        If the reader raises, the value is None and the plan is not cached.
        """
        try:
            value = self.call.read(reader)
        except Exception as error:
            if is_the_jobs(error):
                raise
            self.is_cacheable = False
            return None
        if type(value) in _GUARDABLE or issubclass(type(value), type):
            self.guards.append(Guard(reader, value))
        else:
            self.is_cacheable = False
        return value


Describe = Callable[[Description], Plan | None]


class Planner:
    """Makes the core's sites, and answers them."""

    def __init__(self, recorder: Recorder, schedule: Schedule, models: ModelRegistry) -> None:
        self._recorder = recorder
        self._core = recorder.core
        self._schedule = schedule
        self._models = models
        self._listeners: dict[tuple[Phase, type], tuple[Action, ...]] = defaultdict(tuple)
        self._attached: dict[tuple[Phase, type], tuple[Action, ...]] = defaultdict(tuple)
        self._sightings: dict[int, int] = {}
        self._core.on_close = recorder.callback(WRITER_PROBE, self._on_close)
        # The first call of each kind is sure to be inspected.
        self.listen(WRITER_PROBE, Phase.BEGUN, self._note_written, ())

    def site(self, probe: str, describe: Describe, is_method: bool, is_cached: bool) -> Site:
        plan = functools.partial(self._plan, probe, describe, is_method, is_cached)
        fail = functools.partial(self._recorder.fail, probe)
        return self._core.site(self._recorder.callback(probe, plan), fail, is_method)

    def listen(self, probe: str, phase: Phase, listener: Listener, kinds: tuple[type, ...]) -> None:
        for kind in kinds or get_args(events.CallEvent):
            self._listeners[phase, kind] += (self._recorder.callback(probe, listener),)

    def attach(self, probe: str, phase: Phase, listener: Listener, kinds: tuple[type, ...]) -> None:
        for kind in kinds:
            self._attached[phase, kind] += (self._recorder.callback(probe, listener),)

    def _plan(
        self, probe: str, describe: Describe, is_method: bool, is_cached: bool, call: Call
    ) -> Plan | None:
        # Compilers and tracers run the job's code on stand-ins, and loader workers only prepare
        # data.
        if is_compiling() or is_jit_tracing() or get_worker_info() is not None:
            return None
        description = Description(call, self._recorder.stacks.current_stack)
        if (described := describe(description)) is None:
            return None
        plan = self._complete(probe, described, description)
        if is_cached and description.is_cacheable and self._is_familiar(plan):
            self._cache(plan, description, is_method)
        return plan if plan.event is None else self._with_listeners(plan)

    def _complete(self, probe: str, plan: Plan, description: Description) -> Plan:
        def protected(actions: tuple[Action, ...]) -> tuple[Action, ...]:
            callback: Any = self._recorder.callback
            return tuple([a if type(a) in NATIVE_ACTIONS else callback(probe, a) for a in actions])

        is_transition = type(plan.event) in TRANSITION_CALLS and not (
            self._core.backward_passes or self._recorder.is_inside(*LOADING_CALLS)
        )
        begun, ending = (self._attached[p, type(plan.event)] for p in (Phase.BEGUN, Phase.ENDING))
        return Plan(
            plan.event,
            protected(plan.before),
            protected(plan.begun) + begun,
            protected(plan.returned) + ending,
            protected(plan.raised) + ending,
            int(plan.flags) | is_transition * int(Flags.TRANSITION),
            None if plan.event is None else self._recorder.writer.encode(plan.event),
            tuple(description.guards),
        )

    def _is_familiar(self, plan: Plan) -> bool:
        """Count a sighting of a plan, and return whether it has been inspected often enough."""
        if plan.event is None:
            return True
        key = hash(
            (self._core.previous, self._core.used_gradients > 0, plan.row, _expectations(plan))
        )
        count = self._sightings.get(key, 0) + 1
        limits.put_bounded(self._sightings, key, count, limits.MAX_SIGHTINGS)
        if count == 1 and plan.flags & int(Flags.TRANSITION):
            self._schedule.inspect()  # the calls that follow a new one may mean something new
        return count > WARMUP_CALLS

    def _cache(self, plan: Plan, description: Description, is_method: bool) -> None:
        # Only a stack on record keeps alive the code objects whose addresses are in the key.
        if self._models.is_behind or not description.stack:
            return
        if is_method:
            if not description.args or not type(description.args[0]).__weakrefoffset__:
                return
            plan = plan._replace(receiver=weakref.ref(description.args[0]))
        plans, key, expected = self._core.plans, description.call.key, _expectations(plan)
        others = [other for other in plans.get(key, ()) if _expectations(other.source) != expected]
        variants = (self._core.compile(plan), *others)[: limits.MAX_PLANS_PER_KEY]
        limits.put_bounded(plans, key, variants, limits.MAX_PLAN_KEYS)

    def _with_listeners(self, plan: Plan) -> Plan:
        self._schedule.count_inspected_call()
        kind, listeners = type(plan.event), self._listeners
        ending = listeners[Phase.ENDING, kind]
        return Plan(
            plan.event,
            plan.before + listeners[Phase.BEFORE, kind],
            plan.begun + listeners[Phase.BEGUN, kind],
            plan.returned + ending,
            plan.raised + ending,
            plan.flags | int(Flags.INSPECTED),
            plan.row,
        )

    def _note_written(self, call: Call) -> None:
        self._recorder.writer.note_written(type(call.event))

    def _on_close(self, call: Call) -> None:
        # The core writes these by itself.
        if call.error is None:
            self._recorder.writer.note_written(events.Return)
        if self._core.changes:
            self._recorder.writer.note_written(events.Gradients)
        listener: Any
        for listener in self._listeners[Phase.ENDED, type(call.event)]:
            listener(call)


def _expectations(plan: Plan) -> tuple[Any, ...]:
    return tuple([guard.expected for guard in plan.guards])
