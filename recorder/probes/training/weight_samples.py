"""Samples of the weights and random generators, on a schedule that all ranks and runs share."""

import random
import sys
import zlib

import torch

from ....traces.records import definitions, events
from ...schedule import Backoff, is_due
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe

# Between full samples, a few weights show when replicas part or values are spoiled.
_GLIMPSED = 3

_MAX_PARAMETERS = 4096
_SAMPLES_OF_NEW_PARAMETERS = 3

_LIBRARIES = (
    "torch",
    "numpy",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "opacus",
    "peft",
    "torchmetrics",
    "transformers",
)


class _Samples:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._backoff = Backoff()
        self._libraries: set[str] = set()
        self._trained = False
        self._novelties = 0
        self._extra_samples = 0
        self._alarms_before_step = 0
        self._alarms_after_step = 0

    def before_call(self, call: events.CallEvent) -> None:
        if self._job.backward_passes:
            return
        self._job.readings.collect()
        if not self._trained:
            self._trained = True
            self._novelties = self._job.census.novelties
            self._sample()
        elif not self._job.steps.updates and self._backoff.is_due("no update"):
            self._sample_weights()  # the job may be updating them by hand
        # A non-finite loss or norm is followed by samples on both sides of the step.
        alarms = self._job.readings.alarms
        if type(call) is events.Step and alarms > self._alarms_before_step:
            self._alarms_before_step = alarms
            if self._backoff.is_due("before"):
                self._sample_weights()

    def after_step(self) -> None:
        job = self._job
        if is_due(job.steps.step):
            job.census.outdated = True  # some changes, such as freezing a layer, give no notice
            self._sample()
        else:
            if events.is_scheduled(job.steps.step):
                self._glimpse_weights()
            if self._follows_new_parameters():
                self._sample_weights()
        if job.readings.alarms > self._alarms_after_step:
            self._alarms_after_step = job.readings.alarms
            if self._backoff.is_due("after"):
                self._sample_weights()

    def _follows_new_parameters(self) -> bool:
        """Samples after a few steps in a row show whether anything updates them."""
        met = self._job.census.novelties
        if met != self._novelties and self._backoff.is_due("new parameters"):
            self._extra_samples = _SAMPLES_OF_NEW_PARAMETERS
        self._novelties = met
        self._extra_samples = max(-1, self._extra_samples - 1)
        if self._extra_samples > 0:
            self._job.routines.pause(0)
        return self._extra_samples >= 0

    def on_capture_begin(self, invocation: Invocation) -> Handling:
        self._job.readings.captures += 1
        yield
        self._job.readings.captures -= invocation.error is not None

    def on_capture_end(self, invocation: Invocation) -> Handling:
        yield
        self._job.readings.captures = max(0, self._job.readings.captures - 1)

    def at_exit(self) -> None:
        self.note_libraries()
        if self._trained:
            self._sample_weights()
            self._job.readings.collect()

    def note_libraries(self) -> None:
        for name in _LIBRARIES:
            version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
            if version is not None and name not in self._libraries:
                self._libraries.add(name)
                self._job.ledger.define(definitions.Library(name, str(version)))

    def _sample(self) -> None:
        self.note_libraries()
        self._sample_weights()
        if not torch.autograd._profiler_enabled():
            with torch._C._DisableTorchDispatch():
                generator = zlib.crc32(bytes(torch.get_rng_state().tolist()))
            python = zlib.crc32(repr(random.getstate()).encode())
            self._job.ledger.emit(events.RandomState(generator, python))

    def _glimpse_weights(self) -> None:
        parameters = self._job.census.everything()
        count = len(parameters.ids)
        positions = list(range(0, count, count // _GLIMPSED + 1))
        ids = [parameters.ids[position] for position in positions]
        self._job.readings.values(events.WEIGHTS, zip(ids, parameters.at(positions), strict=False))

    def _sample_weights(self) -> None:
        parameters = list(dict(self._job.census.everything().pairs()).items())
        spacing = len(parameters) // _MAX_PARAMETERS + 1
        self._job.readings.values(events.WEIGHTS, parameters[::spacing])


def install(job: Job, probe: Probe) -> None:
    samples = _Samples(job)
    samples.note_libraries()
    probe.before_calls(samples.before_call, events.Backward, events.Step)
    job.steps.listeners.append((probe.name, samples.after_step))
    probe.patch(torch.cuda.CUDAGraph, "capture_begin", samples.on_capture_begin)
    probe.patch(torch.cuda.CUDAGraph, "capture_end", samples.on_capture_end)
    probe.at_exit(samples.at_exit)
