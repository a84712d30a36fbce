"""Samples the host and CUDA memory counters, and starts a leak search when they keep growing."""

import resource
import sys
import time
import tracemalloc
from typing import Any

import torch

from ....traces.records import events
from ...process.rss import resident_bytes
from ...schedule import is_due
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.step_counter import FIRST_STEPS
from . import breakdown
from .leak_search import LeakSearch

# An iteration is a step, or a batch that a DataLoader worker fetches. The first ones are all
# sampled, since a short run may show a leak too. After that, samples are taken by elapsed time.
_FIRST_ITERATIONS = FIRST_STEPS
_STEP_SECONDS = 0.25
_BATCH_SECONDS = 0.05  # a loader that is being read into memory can fill it quickly

# An input this many times larger than the last large one has memory sampled before and after its
# step.
_LARGE_INPUT_FACTOR = 1.5

_MAX_POST_MORTEMS = 3

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class _MemoryProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._clock = time.monotonic
        self._post_mortems = 0
        job.large_input_threshold = 0
        self._record_shapes_until = 0  # a step number
        self._last_shapes = (-1, 0)  # the step and stack of the last shapes
        self._has_inventory = False
        self._leak_search = LeakSearch(job)
        self.reset()

    def reset(self) -> None:
        self._leak_search.stop()
        self._leak_search = LeakSearch(self._job)
        self._last_sample_time = 0.0
        self._devices: dict[int, int] = {}  # the capacity of each device in use
        self._step_at_batch = 0

    def after_step(self) -> None:
        step = self._job.steps.step
        if step == 1:
            breakdown.record_use(self._job)
        is_wanted = step <= max(_FIRST_ITERATIONS, self._record_shapes_until) or is_due(step)
        self._end_iteration(is_wanted, _STEP_SECONDS)
        if self._leak_search.is_running:
            self._job.routines.pause(0)

    def after_batch(self, call: events.CallEvent) -> None:
        """Sample memory between steps, since evaluation and data loading can fill it too."""
        step, self._step_at_batch = self._step_at_batch, self._job.steps.step
        if step == self._step_at_batch and self._clock() - self._last_sample_time >= _BATCH_SECONDS:
            self.sample()

    def after_fetch(self, batches: int) -> None:
        if self._is_time(batches <= _FIRST_ITERATIONS, _STEP_SECONDS):
            self._job.writer.emit(events.Fetched(batches))
        self._end_iteration(batches <= _FIRST_ITERATIONS, _STEP_SECONDS)

    def on_forward(self, call: events.Forward, arguments: Any) -> None:
        """Record the input shapes of an unusually large batch, and of the two steps after it."""
        if not call.grad_enabled:
            return
        tensors, step = safe_inspect.inputs_of(*arguments), self._job.steps.step
        elements = sum(map(torch.numel, tensors))
        if elements > self._job.large_input_threshold:
            self._job.large_input_threshold, self._record_shapes_until = (
                _LARGE_INPUT_FACTOR * elements,
                step + 2,
            )
            self._job.routines.pause(2)
            self.sample()
        elif step > self._record_shapes_until or self._last_shapes == (step, call.stack):
            return
        self._last_shapes = (step, call.stack)
        self._job.writer.emit(events.InputShapes(tuple(map(safe_inspect.shape_of, tensors))))

    def record_inventory(self, *call: object) -> None:
        """Record all live storages, as soon as the window that `--ops` asked for is open.

        This searches the heap, so it is done only once.
        """
        job, steps = self._job, self._job.recorder.settings.full_window
        is_inside = steps is not None and steps[0] <= job.steps.step < steps[1]
        if is_inside and job.window is not None and not self._has_inventory:
            self._has_inventory = True
            breakdown.record_live_storages(job, job.window)

    def post_mortem(self) -> None:
        """Record what fills memory, after an out-of-memory error.

        Only the first few errors get the slow part, since a search for the largest batch size
        causes many.
        """
        self.sample()
        self._post_mortems += 1
        if self._post_mortems <= _MAX_POST_MORTEMS:
            breakdown.record_use(self._job)
            breakdown.record_largest(self._job)

    def on_tracemalloc(self, invocation: Invocation) -> Handling:
        """Stop our use of tracemalloc, so that the job finds it as the job left it."""
        self._leak_search.stop_tracing()
        yield from ()

    def at_exit(self) -> None:
        self._leak_search.stop()
        self.sample()

    def sample(self) -> dict[str, int]:
        """Record the counters, and return the bytes in use for each device type."""
        self._last_sample_time, used = self._clock(), {}
        if resident := resident_bytes():
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
            self._job.writer.emit(events.HostMemory(resident, peak))
            used["cpu"] = resident
        if torch.cuda.is_initialized() and self._has_counters():
            used["cuda"] = self._sample_devices()
        return used

    def _is_time(self, is_wanted: bool, seconds: float) -> bool:
        return is_wanted or self._clock() - self._last_sample_time >= seconds

    def _end_iteration(self, is_wanted: bool, seconds: float) -> None:
        self._leak_search.on_iteration()
        if self._is_time(is_wanted, seconds):
            for device, used in self.sample().items():
                self._leak_search.on_sample(device, used)

    def _has_counters(self) -> bool:
        """Return whether the CUDA allocator's counters can be read now.

        The native allocator keeps them on the host, and a pluggable allocator has none.
        """
        backend = torch.cuda.get_allocator_backend()
        if backend == "cudaMallocAsync":  # it asks the driver
            return self._job.tensor_reader.may_read()
        return backend == "native"

    def _sample_devices(self) -> int:
        """Record the counters of each GPU in use, and return the total bytes allocated."""
        # Asking about an unused device is safe: no allocator creates a CUDA context to answer.
        check_all, total = not self._devices or is_due(self._job.steps.step), 0
        for device in range(torch.cuda.device_count()) if check_all else sorted(self._devices):
            counters = torch.cuda.memory_stats_as_nested_dict(device)
            if counters and counters["reserved_bytes"]["all"]["peak"]:
                if device not in self._devices:
                    self._devices[device] = torch.cuda.get_device_properties(device).total_memory
                allocated = counters["allocated_bytes"]["all"]
                total += allocated["current"]
                self._job.writer.emit(
                    events.DeviceMemory(
                        device,
                        allocated["current"],
                        counters["reserved_bytes"]["all"]["current"],
                        allocated["peak"],
                        counters.get("num_alloc_retries", 0),
                        counters.get("num_ooms", 0),
                        self._devices[device],
                    )
                )
        return total


def install(job: Job, probe: Probe) -> None:
    memory, recorder = _MemoryProbe(job), job.recorder
    job.steps.listeners.append((probe.name, memory.after_step))
    job.after_fetch.append((probe.name, memory.after_fetch))
    job.before_forward.append((probe.name, memory.on_forward))
    recorder.failures.on_out_of_memory = lambda: recorder.attempt(probe.name, memory.post_mortem)
    probe.after_calls(memory.after_batch, events.Batch)
    if recorder.settings.full_window:
        job.before_forward.append((probe.name, memory.record_inventory))
        probe.after_calls(memory.record_inventory)
    for name in ("start", "is_tracing"):
        probe.patch(tracemalloc, name, memory.on_tracemalloc)
    probe.at_exit(memory.at_exit)
    probe.at_fork(memory.reset)
