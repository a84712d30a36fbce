"""Host and CUDA memory counters."""

import time

import torch

from ...traces import events
from ..resident import resident_bytes
from .backoff import is_due
from .hooks import Probe
from .job import Job

# Steps shorter than this share their samples, apart from those on the schedule.
_STEP_SECONDS = 0.25

# A loader that is being read into memory can fill it quickly.
_BATCH_SECONDS = 0.05


class _Memory:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._clock = time.monotonic
        self._sampled = 0.0
        self._step_at_batch = 0
        self._devices: set[int] = set()

    def after_step(self) -> None:
        if is_due(self._job.steps.step) or self._clock() - self._sampled >= _STEP_SECONDS:
            self.sample()

    def after_batch(self, call: events.CallEvent) -> None:
        """Evaluation and data loading take no steps, and may still fill memory."""
        step, self._step_at_batch = self._step_at_batch, self._job.steps.step
        if step == self._step_at_batch and self._clock() - self._sampled >= _BATCH_SECONDS:
            self.sample()

    def sample(self) -> None:
        self._sampled = self._clock()
        if resident := resident_bytes():
            self._job.ledger.emit(events.HostMemory(resident))
        if torch.cuda.is_initialized():
            self._sample_devices()

    def _sample_devices(self) -> None:
        # The allocator's counters live on the host: reading them needs no context and no device.
        sweep = not self._devices or is_due(self._job.steps.step)
        for device in range(torch.cuda.device_count()) if sweep else sorted(self._devices):
            counters = torch.cuda.memory_stats_as_nested_dict(device)
            if counters and counters["reserved_bytes"]["all"]["peak"]:
                self._devices.add(device)
                allocated = counters["allocated_bytes"]["all"]
                self._job.ledger.emit(
                    events.DeviceMemory(
                        device,
                        allocated["current"],
                        counters["reserved_bytes"]["all"]["current"],
                        allocated["peak"],
                        counters.get("num_alloc_retries", 0),
                        counters.get("num_ooms", 0),
                    )
                )


def install(job: Job, probe: Probe) -> None:
    memory = _Memory(job)
    job.steps.listeners.append((probe.name, memory.after_step))
    probe.after_calls(memory.after_batch, events.Batch)
    probe.at_exit(memory.sample)
