"""Opens and closes op windows: short periods in which every dispatcher op is recorded.

A window stays open across backward passes and data loading, but is paused for them, which saves
most of its cost. Only a full window, which `--ops` asks for, covers backward passes too.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ....traces.records import events, ops
from ...core import notices
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...schedule import Schedule
from ...torch_compat import (
    DYNAMO,
)
from ...tracking import window_policy
from ...tracking.autograd_sequence import AutogradSequence
from ...tracking.live_storages import AllocationTracker
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow, OperatorTable, OpLog, OpServices, RunningOp
from ...tracking.patching import Probe
from ...tracking.planner import Describe, Phase
from ...tracking.tensor_reader import TensorReader
from ...tracking.window_policy import LOADING_CALLS, WindowPolicy
from .observer import INTERRUPTING_CALLS, UPPER_KEY, OpObserver, is_busy
from .redispatch import schema_of


class WindowProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        schedule: Schedule,
        models: ModelRegistry,
        sequences: AutogradSequence,
        tensor_reader: TensorReader,
        allocations: AllocationTracker,
        window: CurrentWindow,
    ) -> None:
        self._probe = probe
        self._recorder = recorder
        self._core = recorder.core
        self._schedule = schedule
        self._models = models
        self._sequences = sequences
        self._allocations = allocations
        self._window = window
        self._policy = WindowPolicy()
        self._observer = OpObserver(
            UPPER_KEY,
            self._on_op,
            functools.partial(probe.guard, self._close),
            functools.partial(probe.guard, self._record_wait),
        )
        operators = OperatorTable(recorder.writer, schema_of)
        self._services = OpServices(
            recorder, models, sequences, tensor_reader, operators, allocations, window
        )
        self._full_steps = range(*recorder.settings.full_window or (0,))
        self._full = self._uses_compile = False
        self._paused_by: int | None = None  # the address of a call
        self._ops_at_last_call = 0

        probe.listen(Phase.BEFORE, self._before_call)
        probe.listen(Phase.ENDED, self._after_call)
        probe.subscribe(notices.StepEnded, self._after_step)
        probe.subscribe(notices.OptimizerReady, self._after_optimizer_built)
        probe.subscribe(notices.CompileRequested, self._before_compile)
        probe.subscribe(notices.LeakSearchStarted, self._open_for_leak_search)
        probe.subscribe(notices.AllocationsSeen, self._close_after_leak_search)
        probe.subscribe(notices.Forked, lambda notice: self._drop(at_once=True))
        probe.on_removal(lambda: self._drop(at_once=True))
        # Dynamo's modules take note of the attributes of `Tensor` that the observer replaces.
        probe.before_import(DYNAMO, lambda: self._close("importing dynamo", at_once=True))
        probe.subscribe(notices.Exiting, lambda notice: self._close("the end of the program"))
        for owner, name, reason in INTERRUPTING_CALLS:
            probe.patch(owner, name, self._closing(reason))

    @property
    def _is_owner(self) -> bool:
        """Whether a window is open on this thread."""
        return self._window.log is not None and self._observer.thread == threading.get_ident()

    def _closing(self, reason: str) -> Describe:
        def describe(description: object) -> Plan | None:
            return Plan(before=(lambda call: self._close(reason),)) if self._is_owner else None

        return describe

    def _before_call(self, call: Call) -> None:
        """Open, close or pause the window, as this call requires."""
        if self._observer.thread not in (None, threading.get_ident()):
            if self._observer.thread in sys._current_frames():
                return
            self._close("its thread ended", at_once=True)
        is_loading = self._recorder.is_inside(*LOADING_CALLS)
        if self._paused_by is not None or self._core.backward_passes or is_loading:
            return
        if self._is_owner and self._observer.is_paused:
            self._close("torch reset the dispatch keys")
        self._open_or_close(call.event)
        if (log := self._window.log) is None:
            return
        log.tensors.write_frees()
        self._ops_at_last_call = log.count
        # A leak search covers fetching a batch, which may be what allocates. It never covers the
        # start of a pass over a loader, which forks workers.
        kind = type(call.event)
        is_covered = kind is events.Batch and self._allocations.watching
        if (kind in LOADING_CALLS and not is_covered) or (
            kind is events.Backward and not self._full
        ):
            self._paused_by = id(call)
            self._observer.pause()

    def _after_call(self, call: Call) -> None:
        if (log := self._window.log) is None or not self._is_owner:
            return
        self._ops_at_last_call = log.count
        if id(call) == self._paused_by:
            self._paused_by = None
            log.resume()
            self._observer.resume()

    def _after_step(self, notice: notices.StepEnded) -> None:
        self._policy.record_step(notice.step)
        if notice.step < self._full_steps.stop:
            self._schedule.wake_at(self._full_steps.start)
        if (
            self._observer.thread in (None, threading.get_ident())
            and not self._core.backward_passes
        ):
            self._apply_ops_option()

    def _after_optimizer_built(self, notice: notices.OptimizerReady) -> None:
        """Open the first window of a job that has no modules, and so no forward pass."""
        self._policy.record_new_optimizer()
        is_first = not self._core.updates and not self._sequences.forwards_since(0)
        if is_first and self._window.log is None and not self._models.has_modules:
            self._open("the first optimizer", full=False)

    def _before_compile(self, notice: notices.CompileRequested) -> None:
        """Open no more windows, since dynamo would compile again for our dispatch key."""
        self._uses_compile = True
        self._close("torch.compile", at_once=True)

    def _open_for_leak_search(self, notice: notices.LeakSearchStarted) -> None:
        if self._window.log is None and not self._uses_compile and not self._core.backward_passes:
            self._open("memory growth", full=False)

    def _close_after_leak_search(self, notice: notices.AllocationsSeen) -> None:
        if self._is_owner and not self._full:
            self._close("enough was seen")

    def _open_or_close(self, call: events.CallEvent) -> None:
        self._apply_ops_option()
        is_open = self._window.log is not None
        if is_open and (self._full or self._allocations.watching):
            return
        wanted = self._policy.wants_window(call, self._core.previous, is_open)
        if is_open and not wanted:
            self._close("the loop repeats")
        elif wanted and not is_open and not self._uses_compile:
            self._open("a new path", full=False)

    def _apply_ops_option(self) -> None:
        """Open or close the full window, at the steps that `--ops A:B` names."""
        is_inside = self._core.step in self._full_steps
        if self._window.log is not None and is_inside != self._full:
            self._close("--ops")
        if is_inside and self._window.log is None:
            self._schedule.inspect()
            self._open("--ops", full=True)

    def _open(self, reason: str, full: bool) -> None:
        if self._observer.thread not in (None, threading.get_ident()) or is_busy():
            return
        self._observer.start()
        log = self._window.log = OpLog(self._services, full)
        self._full, self._ops_at_last_call = full, 0
        self._policy.opened()
        self._schedule.hold(self._probe.name)
        self._recorder.writer.emit(ops.WindowOpen(reason, full, shows_waits=True))
        log.record_gradient_ids(self._models.all_parameters(even_if_shared=False))

    def _close(self, reason: str, at_once: bool = False) -> None:
        log = self._window.log
        self._drop(at_once)
        if log is not None:
            log.tensors.close()
            self._policy.closed(0 if self._full else log.count)
            self._recorder.writer.emit(ops.WindowClose(reason))

    def _drop(self, at_once: bool = False) -> None:
        """End the window without writing its end."""
        self._window.log = self._paused_by = None
        self._observer.stop(at_once)
        self._schedule.hold(self._probe.name, False)

    def _record_wait(self) -> None:
        # What a backend waits for inside a collective is none of the job's doing.
        if self._window.log is not None and not self._recorder.is_inside(events.Collective):
            self._recorder.writer.emit(ops.Wait())

    def _on_op(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Run an op for the observer, and record it. The op itself runs outside the guard."""
        log, guard = self._window.log, self._probe.guard
        if self._core.thread.in_recorder:
            return run()
        if log is None or not self._probe.is_on:
            self._drop()
            return run()
        op: RunningOp | None = guard(self._begin_op, log, name, args, kwargs)
        if op is None:
            return run()
        try:
            result = run()
        except Exception as error:
            guard(log.fail, error)
            raise
        guard(log.end, op, result)
        return result

    def _begin_op(
        self, log: OpLog, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RunningOp | None:
        """Write an op and return it, unless it is another thread's or ends the window."""
        if not self._is_owner and not self._full:
            return None
        call = self._recorder.innermost_event()
        is_enclosed = call is not None and not getattr(call, "closure", False)
        stray = 0 if is_enclosed or self._full else log.count - self._ops_at_last_call
        limit = window_policy.MAX_OPS_WHEN_FULL if self._full else window_policy.MAX_OPS
        if log.count >= limit or stray >= window_policy.MAX_STRAY_OPS:
            self._close("the op limit")
            return None
        return log.begin(name, args, kwargs)


install = WindowProbe
