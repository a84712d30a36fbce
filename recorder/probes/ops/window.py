"""Opens and closes op windows: short periods in which every dispatcher op is recorded.

A window stays open across backward passes and data loading, but is paused for them, with its mode
off the stack: several backward formulas change while any mode is active. Only a full window, which
`--ops` asks for, covers backward passes too.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ....traces.records import events, ops
from ...core.guard import WRITER_PROBE
from ...torch_compat import START_PROFILER, TorchDispatchMode
from ...tracking import window_policy
from ...tracking.job import Job
from ...tracking.model_registry import KnownOptimizer
from ...tracking.op_log import OperatorTable, OpLog, RunningOp, Services
from ...tracking.patching import Handler, Handling, Invocation, Probe
from .dispatch_mode import WindowMode

_LOADING = (events.Batch, events.LoaderPass)


class _WindowProbe:
    def __init__(self, job: Job, probe: Probe) -> None:
        self._job = job
        self._probe = probe
        self._policy = job.policy
        self._mode = WindowMode(self._observe)
        self._services = Services(
            job.recorder,
            job.models,
            job.sequences,
            job.tensor_reader,
            OperatorTable(job.writer),
            job.allocations,
        )
        self._owner = 0  # the thread that opened the window
        self._full = False
        self._paused_by: events.CallEvent | None = None
        self._ops_at_last_call = 0

    def before_call(self, call: events.CallEvent) -> None:
        """Open, close, pause or resume the window, as this call requires."""
        job = self._job
        if job.window is None and self._mode.thread is None and self._needs_no_window(call):
            return
        if job.window is not None and self._owner != threading.get_ident():
            self._close_if_abandoned()
            return
        if job.window is None:
            self._mode.leave()  # in case that was not possible when the window closed
        if self._paused_by is not None or job.backward_passes or job.thread.inside(*_LOADING):
            return
        self._open_or_close(call)
        if job.window is None:
            return
        job.window.write_frees()
        self._ops_at_last_call = job.window.count
        # A leak search covers fetching a batch, which may be what allocates. It never covers the
        # start of a pass over a loader, which forks workers.
        is_covered = type(call) is events.Batch and job.allocations.watching
        skips_loading = type(call) in _LOADING and not is_covered
        skips_backward = type(call) is events.Backward and not self._full
        if skips_loading or skips_backward:
            self._paused_by = call
            self._mode.leave()
        elif self._mode.thread is None:
            self._resume()

    def after_call(self, call: events.CallEvent) -> None:
        window = self._job.window
        if window is None or self._owner != threading.get_ident():
            return
        self._ops_at_last_call = window.count
        if call is self._paused_by:
            self._paused_by = None
            self._resume()

    def after_step(self) -> None:
        self._policy.record_step(self._job.steps.step)
        if self._job.recorder.settings.full_window or self._mode.thread is not None:
            self._job.routines.pause()
        is_owner = self._job.recorder.settings.full_window and self._owner == threading.get_ident()
        if is_owner and not self._job.backward_passes:
            self._apply_ops_option()

    def after_optimizer_built(self, known: KnownOptimizer) -> None:
        """Open the first window of a job that has no modules, and so no forward pass."""
        job = self._job
        first = not job.steps.updates and not job.sequences.forwards and job.window is None
        if first and not job.models.has_modules:
            self._open("the first optimizer", full=False)
            self._resume()

    def watch_allocations(self, wanted: bool) -> None:
        """Open or close a window for the leak search."""
        job = self._job
        if job.window is not None and (self._full or self._owner != threading.get_ident()):
            return
        if not wanted:
            self.close("enough was seen")
        elif job.window is None and not job.uses_compile and not job.backward_passes:
            self._open("memory growth", full=False)
            self._resume()

    def close(self, reason: str) -> None:
        window, self._job.window = self._job.window, None
        self._paused_by = None
        self._remove_mode()
        if window is not None:
            window.close()
            self._policy.closed(0 if self._full else window.count)
            self._job.writer.emit(ops.WindowClose(reason))

    def reset(self) -> None:
        """Drop the window without writing its end: in a forked child, or when the probe is off."""
        self._job.window = self._paused_by = None
        self._remove_mode()

    def suspending(self, reason: str) -> Handler:
        """Return a handler that closes the window before a call that it must not overlap."""

        def handler(invocation: Invocation) -> Handling:
            if self._job.window is None or self._owner == threading.get_ident():
                self.close(reason)
            yield from ()

        return handler

    def crossing_inference(self, depth_change: int) -> Handler:
        """Return a handler for entering (+1) or leaving (-1) inference mode."""
        suspend = self.suspending("inference mode")

        def handler(invocation: Invocation) -> Handling:
            self._mode.inference.depth = max(0, self._mode.inference.depth + depth_change)
            yield from suspend(invocation)

        return handler

    def _needs_no_window(self, call: events.CallEvent) -> bool:
        """Return True for a known call outside any other, which is nearly every call."""
        job = self._job
        nested = job.backward_passes or job.thread.calls
        return not (nested or job.recorder.settings.full_window) and self._policy.skip_if_known(
            call
        )

    def _open_or_close(self, call: events.CallEvent) -> None:
        self._apply_ops_option()
        is_open = self._job.window is not None
        if is_open and (self._full or self._job.allocations.watching):
            return
        wanted = self._policy.wants_window(call, is_open)
        if is_open and not wanted:
            self.close("the loop repeats")
        elif wanted and not is_open and not self._job.uses_compile:
            self._open("a new path", full=False)

    def _apply_ops_option(self) -> None:
        """Open or close the full window, at the steps that `--ops A:B` names."""
        job, requested = self._job, self._job.recorder.settings.full_window
        inside = requested is not None and requested[0] <= job.steps.step < requested[1]
        if job.window is not None and inside != self._full:
            self.close("--ops")
        if inside and job.window is None:
            self._open("--ops", full=True)
            self._resume()

    def _open(self, reason: str, full: bool) -> None:
        if self._mode.thread is None and self._mode.may_enter():
            self._job.window = OpLog(self._services)
            self._owner, self._full, self._ops_at_last_call = threading.get_ident(), full, 0
            self._policy.opened()
            self._job.writer.emit(ops.WindowOpen(reason, full))
            self._job.window.record_gradient_ids(self._job.models.all_parameters())

    def _resume(self) -> None:
        if self._job.window is None or self._mode.thread is not None:
            return
        if self._mode.may_enter():
            self._job.window.resume()
            self._mode.enter()
        else:
            self.close("another mode")

    def _close_if_abandoned(self) -> None:
        if self._owner not in sys._current_frames():
            self._mode.thread = None  # its stack of modes ended with the thread
            self.close("its thread ended")

    def _remove_mode(self) -> None:
        if self._mode.leave():
            self._mode.release_composites()
        elif self._mode.thread == threading.get_ident() and sys.getprofile() is None:
            # Inside an op, torch holds the mode and will put it back. Pop it at the next Python
            # call or return outside.
            sys.setprofile(self._remove_mode_when_possible)

    def _remove_mode_when_possible(self, *event: object) -> None:
        if self._job.window is not None or self._mode.leave():
            sys.setprofile(None)
            if self._job.window is None:
                self._mode.release_composites()

    def _observe(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        """Run an op for the mode, and record it. The op itself runs outside the guard."""
        window, guard = self._job.window, self._probe.guard
        if self._job.thread.in_recorder:
            return call()
        off = self._job.recorder.off
        if window is None or self._probe.name in off or WRITER_PROBE in off:
            self.reset()
            return call()
        op: RunningOp | None = guard(self._begin, window, function, args, kwargs)
        if op is None:
            return call()
        try:
            result = call()
        except Exception as error:
            guard(window.fail, error)
            raise
        guard(window.end, op, result)
        return result

    def _begin(
        self, window: OpLog, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RunningOp | None:
        """Write an op and return it, unless it is another thread's or exceeds the op limit."""
        if self._owner != threading.get_ident() and not self._full:
            return None
        calls = self._job.thread.calls
        enclosed = bool(calls) and not getattr(calls[-1], "closure", False)
        stray = 0 if enclosed or self._full else window.count - self._ops_at_last_call
        limit = window_policy.MAX_OPS_WHEN_FULL if self._full else window_policy.MAX_OPS
        if window.count >= limit or stray >= window_policy.MAX_STRAY_OPS:
            self.close("the op limit")
            return None
        return window.begin(function, args, kwargs)


def install(job: Job, probe: Probe) -> None:
    windows = _WindowProbe(job, probe)
    job.watch_allocations = lambda on: job.recorder.notify(
        [(probe.name, windows.watch_allocations)], on
    )
    job.suspend_window = windows.close
    job.steps.listeners.append((probe.name, windows.after_step))
    job.after_optimizer_built.append((probe.name, windows.after_optimizer_built))
    probe.before_calls(windows.before_call)
    probe.after_calls(windows.after_call)
    probe.at_fork(windows.reset)
    probe.at_exit(lambda: windows.close("the end of the program"))
    probe.patch(torch.inference_mode, "__enter__", windows.crossing_inference(1))
    probe.patch(torch.inference_mode, "__exit__", windows.crossing_inference(-1))
    for owner, name, reason in (
        (TorchDispatchMode, "__enter__", "another mode"),
        (*START_PROFILER, "the profiler"),
        (torch.cuda.CUDAGraph, "capture_begin", "CUDA graph capture"),
    ):
        probe.patch(owner, name, windows.suspending(reason))
