"""Samples the host and device memory counters, and starts a leak search when they keep growing."""

import resource
import sys
import time
import tracemalloc
from collections.abc import Mapping
from typing import Any

import torch

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...core.python_core import Call
from ...process.rss import resident_bytes
from ...schedule import FIRST_STEPS, SECONDS_BETWEEN_MEMORY_SAMPLES, Schedule, is_due
from ...tracking import accelerator, safe_inspect
from ...tracking.input_sizes import InputSizes, inputs_of
from ...tracking.live_storages import AllocationTracker
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow
from ...tracking.patching import Probe, before
from ...tracking.planner import Phase
from ...tracking.tensor_reader import TensorReader
from . import breakdown
from .leak_search import LeakSearch

# An input this many times larger than the last large one has memory sampled before and after its
# step.
_LARGE_INPUT_FACTOR = 1.5

_MAX_POST_MORTEMS = 3

# A run of so many small steps may be over before a sample is due by time.
_LAST_SPACED_STEP = 1024

# In the order of the fields of `DeviceMemory`.
_DEVICE_COUNTERS = (
    "allocated_bytes.all.current",
    "reserved_bytes.all.current",
    "allocated_bytes.all.peak",
    "num_alloc_retries",
    "num_ooms",
)

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class MemoryProbe:
    """An iteration is a step, or a batch that a DataLoader worker fetches."""

    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        schedule: Schedule,
        models: ModelRegistry,
        tensor_reader: TensorReader,
        allocations: AllocationTracker,
        input_sizes: InputSizes,
        window: CurrentWindow,
    ) -> None:
        self._recorder = recorder
        self._core = recorder.core
        self._writer = recorder.writer
        self._schedule = schedule
        self._models = models
        self._tensor_reader = tensor_reader
        self._allocations = allocations
        self._input_sizes = input_sizes
        self._window = window
        self._clock = time.monotonic
        self._post_mortems = 0
        self._record_shapes_until = 0  # a step number
        self._last_shapes = (-1, 0)  # the step and stack of the last shapes
        self._has_inventory = False
        self._leak_search = LeakSearch(probe, recorder, allocations)
        self._last_sample_time = 0.0
        self._devices: dict[int, int] = {}  # the capacity of each device in use
        self._other_type: str | None = None
        input_sizes.threshold = 0

        probe.listen(Phase.BEGUN, self._record_large_input, events.Forward)
        if recorder.settings.full_window:
            probe.listen(Phase.BEGUN, self._record_inventory, events.Forward)
            probe.listen(Phase.ENDED, self._record_inventory)
        probe.subscribe(notices.StepEnded, self._after_step)
        probe.subscribe(notices.LongStep, self._in_long_step)
        probe.subscribe(notices.BatchesFetched, self._after_fetch)
        probe.subscribe(notices.OutOfMemory, self._post_mortem)
        probe.subscribe(notices.Exiting, self._at_exit)
        probe.subscribe(notices.Forked, self._after_fork)
        # The job must find tracemalloc as the job left it.
        for name in ("start", "is_tracing"):
            probe.patch(tracemalloc, name, before(lambda call: self._leak_search.tracer.stop()))

    def _after_fork(self, notice: notices.Forked) -> None:
        self._leak_search.reset()
        self._input_sizes.threshold = 0  # the child's stream has no shapes yet
        self._last_sample_time, self._devices = 0.0, {}

    def _after_step(self, notice: notices.StepEnded) -> None:
        if notice.step == 1:
            breakdown.record_use(self._writer, self._models)
            self._other_type = self._find_other_type()
        last_dense_step = max(FIRST_STEPS, self._record_shapes_until)
        is_dense = notice.step <= last_dense_step
        is_spaced = notice.step < _LAST_SPACED_STEP and events.is_scheduled(notice.step)
        self._end_iteration(notice.step, is_dense or is_spaced or is_due(notice.step))
        if self._leak_search.is_running:
            self._schedule.inspect()

    def _in_long_step(self, notice: notices.LongStep) -> None:
        self.sample()

    def _after_fetch(self, notice: notices.BatchesFetched) -> None:
        if self._is_time(notice.batches <= FIRST_STEPS):
            self._writer.emit(events.Fetched(notice.batches))
        self._end_iteration(notice.batches, notice.batches <= FIRST_STEPS)

    def _record_large_input(self, call: Call) -> None:
        """Record the input shapes of an unusually large batch, and of the two steps after it."""
        if not call.event.grad_enabled:
            return
        tensors, step = inputs_of(call), self._core.step
        elements = sum(map(torch.numel, tensors))
        if elements > self._input_sizes.threshold:
            self._input_sizes.threshold = _LARGE_INPUT_FACTOR * elements
            self._record_shapes_until = step + 2
            self._schedule.inspect(2)
            self.sample()
        elif step > self._record_shapes_until or self._last_shapes == (step, call.event.stack):
            return
        self._last_shapes = (step, call.event.stack)
        self._writer.emit(events.InputShapes(tuple(map(safe_inspect.shape_of, tensors))))

    def _record_inventory(self, call: Call) -> None:
        """Record all live storages, as soon as the window that `--ops` asked for is open.

        This searches the heap, so it is done only once.
        """
        log, steps = self._window.log, self._recorder.settings.full_window
        is_inside = steps is not None and steps[0] <= self._core.step < steps[1]
        if is_inside and log is not None and not self._has_inventory:
            self._has_inventory = True
            breakdown.record_live_storages(self._writer, self._models, log, self._allocations.idle)

    def _post_mortem(self, notice: notices.OutOfMemory) -> None:
        """Record what fills memory, after an out-of-memory error.

        Only the first few errors get the slow part, since a search for the largest batch size
        causes many.
        """
        self.sample()
        self._post_mortems += 1
        if self._post_mortems <= _MAX_POST_MORTEMS:
            breakdown.record_use(self._writer, self._models)
            breakdown.record_largest(self._writer, self._models)

    def _at_exit(self, notice: notices.Exiting) -> None:
        self._leak_search.stop()
        self.sample()

    def sample(self) -> dict[str, int]:
        """Record the counters, and return the bytes in use for each device type."""
        self._last_sample_time, used = self._clock(), {}
        if resident := resident_bytes():
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
            self._writer.emit(events.HostMemory(resident, peak))
            used["cpu"] = resident
        device_type = accelerator.started_type() or self._other_type
        if device_type is not None and self._has_counters(device_type):
            used[device_type] = self._sample_devices(device_type)
        return used

    def _is_time(self, is_wanted: bool) -> bool:
        return is_wanted or self._clock() - self._last_sample_time >= SECONDS_BETWEEN_MEMORY_SAMPLES

    def _end_iteration(self, iteration: int, is_wanted: bool) -> None:
        self._leak_search.on_iteration()
        if self._is_time(is_wanted):
            for device, used in self.sample().items():
                self._leak_search.on_sample(device, iteration, used)

    def _find_other_type(self) -> str | None:
        """Return the type of the parameters' device, if only `torch.accelerator` reaches it."""
        types = {tensor.device.type for tensor in self._models.all_parameters().tensors()}
        others = types - {"cpu", "meta", *accelerator.STREAMED_TYPES}
        return next(filter(accelerator.is_accelerator, others), None)

    def _has_counters(self, device_type: str) -> bool:
        """Return whether the allocator's counters can be read now.

        torch's caching allocators keep them on the host, and a pluggable allocator has none.
        """
        if device_type != "cuda":
            return hasattr(accelerator.module_of(device_type), "memory_stats")
        backend = torch.cuda.get_allocator_backend()
        if backend == "cudaMallocAsync":  # it asks the driver
            return self._tensor_reader.may_read()
        return backend == "native"

    def _sample_devices(self, device_type: str) -> int:
        """Record the counters of each device in use, and return the total bytes allocated."""
        # Asking about an unused device is safe: no allocator creates a context to answer.
        module, total = accelerator.module_of(device_type), 0
        check_all = not self._devices or is_due(self._core.step)
        for device in range(module.device_count()) if check_all else sorted(self._devices):
            counters = _counters(module, device)
            if not counters.get("reserved_bytes.all.peak"):
                continue
            if device not in self._devices:
                describe = getattr(module, "get_device_properties", None)
                self._devices[device] = describe(device).total_memory if describe else 0
            figures = (counters.get(name, 0) for name in _DEVICE_COUNTERS)
            sample = events.DeviceMemory._make(
                (device, *figures, self._devices[device], device_type)
            )
            self._writer.emit(sample)
            total += sample.allocated
        return total


def _counters(module: Any, device: int) -> Mapping[str, int]:
    try:
        counters: Mapping[str, int] = module.memory_stats(device)
    except RuntimeError:  # not every accelerator's allocator keeps them
        return {}
    return counters


install = MemoryProbe
