"""The core in Python. `native/` implements the same classes in C, and a test compares the two.

A wrapper calls its site's `begin`, then the patched function, and then the site's `end` or `fail`.
`begin` looks for a cached plan under a key made of the site, the stack, the receiver and the
previous transition. If it finds none whose guards hold, it asks the site to describe the call.
"""

import contextlib
import ctypes
import itertools
import math
import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from ...traces.format.clock import TimedEncoder
from . import plans
from .interface import CoreSettings, GradientState, TensorAccess
from .interrupts import is_the_jobs
from .plans import NO_ARGUMENT, Flags, Plan, Reader
from .ring_buffer import Ring

# Plain integers, since an operation on an `IntFlag` runs Python code.
_IGNORES_NESTED, _BACKWARD, _STEP, _TRANSITION, _INSPECTED = map(
    int, (Flags.IGNORES_NESTED, Flags.BACKWARD, Flags.STEP, Flags.TRANSITION, Flags.INSPECTED)
)


def _do_nothing(*args: Any) -> Any:
    return None


class ThreadState:
    """Whether a thread is running recorder code, and its open calls, outermost first."""

    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.in_recorder = False
        self.calls: list[Call] = []
        self.claims = b""


class Core:
    """The state that every call touches. Its owners set the callbacks.

    - `plans` maps a call's key to a tuple of plans. While `inspecting` is set, it is not read.
    - `changes` maps a change of gradients to its row, and `describe_change` is asked for a new one.
      `changes_found` counts the scans that found any.
    - `last_values` maps the `row_start` of `WriteIfChanged` and `ReadRates` to the last value.
    - `claims` flags the parameters that any thread has claimed. A scan skips those that its own
      thread has not.
    - `catch_up` is called before a write if `has_backlog` is set or the thread has changed, and
      returns whether to go on. `on_full` is called when a row does not fit.
    - `on_raise` writes the event for a call that raised.
    - `on_step` is called after a step, if it is `wake_step`, is inspected, or comes late enough.
    - `on_close` is called after a call that was inspected, or that ends while others are.
    """

    name = "python"

    def __init__(self, settings: CoreSettings) -> None:
        self._settings = settings
        self.plans: dict[Hashable, tuple[Plan, ...]] = {}
        self.changes: dict[bytes, bytes] = {}
        self.last_values: dict[bytes, Any] = {}
        self.catch_up: Callable[[], bool] = _do_nothing
        self.on_full: Callable[[], Any] = _do_nothing
        self.on_raise: Callable[[BaseException], Any] = _do_nothing
        self.on_step: Callable[[int], Any] = _do_nothing
        self.on_close: Callable[[Call], Any] = _do_nothing
        self.describe_change: Callable[[bytes], bytes | None] = _do_nothing
        self.lock: Any = contextlib.nullcontext()
        self._isolation: Callable[[], Any] = contextlib.nullcontext
        self.claims = b""
        self.inspecting = self.is_ending = False
        self.step = self.wake_step = self.updates = self.primary = self.previous = 0
        self.changes_found = 0
        self._updates_since_primary: Counter[int] = Counter()
        self._wake_tick = self._step_tick = 0
        self._local = threading.local()
        self._serials = itertools.count(1)
        self.reset()

    def reset(self) -> None:
        """Start a new stream, as a forked child does. Steps go on counting."""
        self._ring: Ring | None = None
        self._encoder = TimedEncoder()
        self._stamps: dict[int, tuple[int, int]] = {}
        self._used: set[int] = set()
        self.has_backlog = True
        self.last_thread: ThreadState | None = None
        self.backward_passes = 0  # open now, on any thread
        for table in (self.plans, self.changes, self.last_values, self.thread.calls):
            table.clear()

    def use_torch(self, tensors: TensorAccess, isolation: Callable[[], Any]) -> None:
        """Give the core its access to tensors, and the recorder's isolation.

        The C core does without that, since dynamo cannot see it, and uses `tensors.no_overrides`.
        """
        self._tensors, self._isolation = tensors, isolation

    def compile(self, plan: Plan) -> Plan:
        """Return a plan in the form that `plans` holds. Store it before the next call begins."""
        return plan

    def forget_plans(self) -> None:
        self.plans.clear()

    @property
    def thread(self) -> ThreadState:
        state: ThreadState | None = getattr(self._local, "state", None)
        if state is None:
            state = self._local.state = ThreadState(next(self._serials))
        return state

    def site(
        self,
        describe: Callable[["Call"], Plan | None],
        on_error: Callable[[BaseException], Any],
        is_method: bool,
    ) -> "Site":
        return Site(self, describe, on_error, is_method)

    @staticmethod
    def stack_key() -> Hashable:
        """Return a key for the caller's stack, made of code addresses and instruction offsets."""
        frame: FrameType | None = sys._getframe(1)
        parts: list[int] = []
        while frame is not None:
            parts += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        return tuple(parts)

    # Writing

    def attach(self, ring: Ring) -> None:
        self._ring = ring

    def restart_clock(self) -> None:
        self._encoder.restart()

    def append(self, row: bytes, is_timed: bool) -> bool:
        """Add the time to a row that was encoded with none, and append it if it fits."""
        return self._ring is not None and self._ring.append(self._encoder.stamp_row(row, is_timed))

    def write(self, row: bytes, is_timed: bool) -> None:
        """Append a row after whatever must come before it."""
        if (self.has_backlog or self.thread is not self.last_thread) and not self.catch_up():
            return
        if not self.append(row, is_timed):
            self.on_full()

    def _write_value(self, row_start: bytes, value: Any) -> None:
        self.write(row_start + self._settings.pack(value), False)

    # Gradients

    @staticmethod
    def addresses(tensors: Any) -> bytes:
        """Return the addresses in a list of tensors, or in an optimizer's `param_groups`."""
        return array("Q", map(id, _flatten(tensors))).tobytes()

    @property
    def used_gradients(self) -> int:
        return len(self._used)

    def gradient_state(self, parameter: int) -> int:
        if parameter in self._used:
            return GradientState.USED
        return GradientState.FRESH if parameter in self._stamps else GradientState.NONE

    def _scan_gradients(self, action: plans.ScanGradients, call: "Call") -> None:
        """Run the action. A change is a list of ids, `~id` for a removal, and then `by_call`."""
        get_grad, get_version = self._tensors.grad.__get__, self._tensors.version.__get__
        stamps, used, change, has_any = self._stamps, self._used, array("i"), False
        claims, own_claims = self.claims, self.thread.claims
        has_foreign, plain = claims != own_claims, self._tensors.tensor_type
        for reader, addresses, ids in action.lists:
            tensors = _flatten(call.try_read(reader) or ())
            places = zip(memoryview(addresses).cast("Q"), memoryview(ids).cast("i"), strict=True)
            for tensor, (address, parameter) in zip(tensors, places, strict=False):
                if parameter < 0 or id(tensor) != address:
                    continue
                if has_foreign and _has(claims, parameter) and not _has(own_claims, parameter):
                    continue
                if (gradient := get_grad(tensor)) is None:
                    if stamps.pop(parameter, None) is not None:
                        used.discard(parameter)
                        change.append(~parameter)
                    continue
                has_any = True
                try:
                    version = get_version(gradient)
                    if type(gradient) is not plain and type(local := _local_of(gradient)) is plain:
                        version += get_version(local)
                    stamp = (id(gradient), version)
                except RuntimeError as error:  # one that was made in inference mode has no version
                    if is_the_jobs(error):
                        raise
                    stamp = (id(gradient), 0)
                if stamp != stamps.get(parameter):
                    stamps[parameter] = stamp
                    change.append(parameter)
                    if not action.accumulating:
                        used.discard(parameter)
        if change:
            change.append(action.by_call)
            self.changes_found += 1
            key = change.tobytes()
            if row := self.changes.get(key) or self.describe_change(key):
                self.write(row, False)
        if not has_any and action.if_none is not None:
            action.if_none(call)

    def _mark_used(self, action: plans.MarkUsed, call: "Call") -> None:
        self._used.update(self._stamps.keys() & memoryview(action.ids).cast("i"))

    # The other actions

    def _read_scalar(self, action: plans.ReadScalar, call: "Call") -> None:
        tensor = call.read(action.reader)
        value = self._host_float(tensor)
        if math.isfinite(value) and (action.band is None or action.band.admits(value)):
            self._write_value(action.row_start, value)
        else:
            action.fallback(tensor)

    def _host_float(self, tensor: Any) -> float:
        """Read a float32 scalar on the CPU from memory, without an op. Return NaN for any other."""
        if type(tensor) is not self._tensors.tensor_type:
            return math.nan
        if tensor.dtype is not self._tensors.float32 or not tensor.is_cpu or tensor.ndim:
            return math.nan
        try:
            # A storage that was freed, or never had memory, has the address 0.
            address = 0 if tensor.storage_offset() else tensor.data_ptr()
        except RuntimeError as error:  # a transform's wrapper, or sparse
            if is_the_jobs(error):
                raise
            return math.nan
        return ctypes.c_float.from_address(address).value if address else math.nan

    def _read_rates(self, action: plans.ReadRates, call: "Call") -> None:
        given = [dict.get(group, "lr") for group in call.try_read(action.reader) or ()]
        rates = tuple([rate if type(rate) is float else action.convert(rate) for rate in given])
        self._write_if_changed(plans.WriteIfChanged(action.row_start, rates), call)

    def _write_if_changed(self, action: plans.WriteIfChanged, call: "Call") -> None:
        if action.value != self.last_values.get(action.row_start):
            self.last_values[action.row_start] = action.value
            self._write_value(*action)

    def _mark_sequence(self, action: plans.MarkSequence, call: "Call") -> None:
        marks = action.marks
        start = 1 + 3 * (marks[0] % (len(marks) // 3))
        marks[start : start + 3] = array(
            "q", (self._tensors.next_sequence(), action.stack, self.step)
        )
        marks[0] += 1

    def _count_update(self, action: plans.CountUpdate, call: "Call") -> None:
        if action.unless_nested and self.updates != call.updates_at_start:
            return
        self.updates += 1
        if action.optimizer != self.primary:
            self._updates_since_primary[action.optimizer] += 1
            if self._updates_since_primary[action.optimizer] < action.handover:
                return
        self.primary, self.is_ending = action.optimizer, True
        self._updates_since_primary.clear()

    def _if_step_is_long(self, action: plans.IfStepIsLong, call: "Call") -> None:
        if self._encoder.tick - self._step_tick >= action.ticks:
            self._step_tick = self._encoder.tick
            action.callback(call)

    def _evaluate(self, action: plans.Evaluate, call: "Call") -> None:
        call.try_read(action.reader)

    def _end_step(self) -> None:
        self.is_ending = False
        self.step += 1
        self._write_value(self._settings.step_end_start, self.step)
        tick = self._step_tick = self._encoder.tick
        if self.inspecting or self.step >= self.wake_step or tick >= self._wake_tick:
            self._wake_tick = tick + self._settings.wake_ticks
            self.on_step(self.step)


_RUN_ACTION: dict[type, Callable[[Core, Any, "Call"], None]] = {
    plans.ScanGradients: Core._scan_gradients,
    plans.MarkUsed: Core._mark_used,
    plans.ReadScalar: Core._read_scalar,
    plans.ReadRates: Core._read_rates,
    plans.WriteIfChanged: Core._write_if_changed,
    plans.MarkSequence: Core._mark_sequence,
    plans.CountUpdate: Core._count_update,
    plans.IfStepIsLong: Core._if_step_is_long,
    plans.Evaluate: Core._evaluate,
}


def _has(claims: bytes, parameter: int) -> bool:
    return parameter < len(claims) and claims[parameter] != 0


def _local_of(gradient: Any) -> Any:
    """FSDP2 accumulates into a DTensor's local tensor, which leaves the DTensor's own version."""
    try:
        return object.__getattribute__(gradient, "_local_tensor")
    except AttributeError:
        return None


def _flatten(tensors: Any) -> list[Any]:
    """Return the items of a list or tuple. A parameter group gives its tensors, and then None."""
    if not issubclass(type(tensors), list | tuple):
        raise TypeError("expected a list or a tuple")
    if not tensors or not issubclass(type(tensors[0]), dict):
        return list(tensors)
    flat: list[Any] = []
    for group in tensors:
        members: Any = dict.get(group, "params")
        flat += [*members, None] if issubclass(type(members), list | tuple) else [None]
    return flat


class Site:
    """A patched function, or a method with all its overrides.

    `describe` returns a call's plan, or None to ignore it. `on_error` is given any exception in the
    core's work, and raises it again if it is the job's own.
    """

    def __init__(
        self,
        core: Core,
        describe: Callable[["Call"], Plan | None],
        on_error: Callable[[BaseException], Any],
        is_method: bool,
    ) -> None:
        self.core, self.describe, self.on_error = core, describe, on_error
        self.is_method = is_method

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as None. cloudpickle copies a script's classes with their patched methods."""
        return type(None), ()

    @property
    def is_ignoring(self) -> bool:
        """Whether this thread is inside a call of this site that ignores nested ones."""
        for call in self.core.thread.calls:
            if call.site is self and call.plan.flags & _IGNORES_NESTED:
                return True
        return False

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> "Call | None":
        """Record the start of a call and return it, unless it is ignored."""
        thread, receiver = self.core.thread, args[0] if self.is_method and args else None
        for outer in thread.calls:
            if outer.site is self and (
                outer.plan.flags & _IGNORES_NESTED
                or (receiver is not None and outer.args[0] is receiver)  # through `super()`
            ):
                return None
        call = Call(self, args, {} if kwargs is None else kwargs, id(sys._getframe(1)))
        call.protected(call.begin, thread, receiver)
        return call if thread.calls and thread.calls[-1] is call else None

    def end(self, result: Any) -> Any:
        """Record that the patched function returned, and return its result."""
        return self._finish(result, None)

    def fail(self, error: BaseException) -> None:
        """Record an exception, which may also have interrupted `begin` or `end`."""
        self._finish(None, error)

    def _finish(self, result: Any, error: BaseException | None) -> Any:
        """Close the call that the wrapper's frame began, if there is one."""
        thread, frame = self.core.thread, id(sys._getframe(2))
        for call in reversed(thread.calls):
            if call.site is self and call.frame == frame:
                call.result, call.error = result, error
                try:
                    call.protected(call.close, thread)
                    return call.result
                finally:
                    call.result = call.error = None  # a traceback may lead back to the call
        return result


class Call:
    """One call of a patched function. An action may replace `args` or `result`."""

    plan = Plan()
    key: Hashable = None
    result: Any = None
    error: BaseException | None = None
    updates_at_start = 0
    _is_counted = _is_closing = False

    def __init__(
        self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], frame: int
    ) -> None:
        self.site, self.args, self.kwargs, self.frame = site, args, kwargs, frame

    @property
    def event(self) -> Any:
        return self.plan.event

    @property
    def flags(self) -> int:
        return self.plan.flags

    def read(self, reader: Reader) -> Any:
        position, name, steps = reader
        step: Any
        if position == NO_ARGUMENT:
            step, steps = steps[0], steps[1:]
            value = step()
        else:
            value = self.args[position] if position < len(self.args) else self.kwargs.get(name)
        for step in steps:
            if type(step) is str:
                value = getattr(value, step)
            else:
                value = value[step] if type(step) is int else step(value)
        return value

    def try_read(self, reader: Reader, default: Any = None) -> Any:
        try:
            return self.read(reader)
        except Exception as error:
            if is_the_jobs(error):
                raise
            return default

    def protected(self, function: Callable[..., None], thread: ThreadState, *args: Any) -> None:
        if thread.in_recorder:
            return
        core = self.site.core
        try:
            thread.in_recorder = True
            with core.lock, core._isolation():
                function(thread, *args)
        except RecursionError:
            pass  # the job is at the recursion limit, and its own next call will raise
        finally:
            thread.in_recorder = False

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            return self.site.on_error(error)

    def begin(self, thread: ThreadState, receiver: Any) -> None:
        site, core = self.site, self.site.core
        context: tuple[int, ...] = (thread.serial, len(thread.calls), core.previous)
        context += (core.backward_passes > 0, bool(core._used))
        self.key = (site, id(receiver), context, core.stack_key())
        plan = self._cached_plan() or self._attempt(site.describe, self)
        if plan is None:
            return
        self.plan, self.updates_at_start = plan, core.updates
        self._run(plan.before)
        if plan.row is not None:
            self._attempt(core.write, plan.row, True)
        thread.calls.append(self)
        if plan.flags & _TRANSITION:
            core.previous = plan.event.stack
        self._run(plan.begun)
        if plan.flags & _BACKWARD:
            self._is_counted = True
            core.backward_passes += 1

    def _cached_plan(self) -> Plan | None:
        core = self.site.core
        for plan in () if core.inspecting else core.plans.get(self.key, ()):
            # The key holds only the receiver's address, which a new object may have taken.
            if plan.receiver is not None and plan.receiver() is None:
                continue
            for reader, expected in plan.guards:
                value = self.try_read(reader, default=self)
                if type(value) is not type(expected) or value != expected:
                    break
            else:
                return plan
        return None

    def _run(self, actions: tuple[Any, ...]) -> None:
        for action in actions:
            if run := _RUN_ACTION.get(type(action)):
                self._attempt(run, self.site.core, action, self)
            else:
                self._attempt(action, self)

    def close(self, thread: ThreadState) -> None:
        core, plan = self.site.core, self.plan
        while thread.calls[-1] is not self:  # left open by an interrupt
            thread.calls[-1]._pop(thread)
        self._uncount()
        if not self._is_closing:
            self._is_closing = True
            self._run(plan.returned if self.error is None else plan.raised)
        self._pop(thread)
        if plan.flags & _STEP and core.is_ending:
            for outer in thread.calls:
                if outer.plan.flags & _STEP:
                    break
            else:
                self._attempt(core._end_step)
        if plan.row is not None and (core.inspecting or plan.flags & _INSPECTED):
            self._attempt(core.on_close, self)

    def _uncount(self) -> None:
        if self._is_counted:
            self._is_counted = False
            self.site.core.backward_passes -= 1

    def _pop(self, thread: ThreadState) -> None:
        core = self.site.core
        self._uncount()
        thread.calls.pop()
        if self.plan.row is None:
            return
        if self.error is None or isinstance(self.error, StopIteration):
            self._attempt(core.write, core._settings.return_row, True)
        else:
            self._attempt(core.on_raise, self.error)


# Where the job's code enters the twin. Dynamo must be told to skip these.
ENTRY_POINTS = (Site.begin, Site.end, Site.fail, Site.is_ignoring.fget)  # type: ignore[attr-defined]
