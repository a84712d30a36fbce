"""Samples the weights and random generators, on a schedule that all ranks and runs share."""

import random
import sys
import zlib

import torch

from ....traces.records import definitions, events
from ... import libraries
from ...schedule import Backoff, is_due
from ...torch_compat import is_profiling, no_dispatch
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe

# Between full samples, this many weights show when replicas diverge or values become non-finite.
_SMALL_SAMPLE_SIZE = 3

_MAX_PARAMETERS = 4096
_SAMPLES_OF_NEW_PARAMETERS = 3


class _SampleProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._backoff = Backoff()
        self._libraries: set[str] = set()
        self._trained = False
        self._trainable_changes = 0
        self._extra_samples = 0
        self._non_finite_before_step = 0
        self._non_finite_after_step = 0

    def before_call(self, call: events.CallEvent) -> None:
        if self._job.backward_passes:
            return
        self._job.tensor_reader.collect()
        if not self._trained:
            self._trained = True
            self._trainable_changes = self._job.models.trainable_changes
            self._sample()
        elif not self._job.steps.updates and self._backoff.is_due("no update"):
            self._sample_weights()  # the job may be updating them by hand
        # A non-finite loss or norm is followed by samples on both sides of the step.
        non_finite_count = self._job.tensor_reader.non_finite_count
        if type(call) is events.Step and non_finite_count > self._non_finite_before_step:
            self._non_finite_before_step = non_finite_count
            if self._backoff.is_due("before"):
                self._sample_weights()

    def after_step(self) -> None:
        job = self._job
        if is_due(job.steps.step):
            job.models.outdated = True  # some changes, such as freezing a layer, give no notice
            self._sample()
        else:
            if events.is_scheduled(job.steps.step):
                self._sample_few_weights()
            if self._follows_new_parameters():
                self._sample_weights()
        if job.tensor_reader.non_finite_count > self._non_finite_after_step:
            self._non_finite_after_step = job.tensor_reader.non_finite_count
            if self._backoff.is_due("after"):
                self._sample_weights()

    def _follows_new_parameters(self) -> bool:
        """Return whether this is one of the first steps since parameters were added.

        Samples after a few steps in a row show whether anything updates the new parameters.
        """
        changes = self._job.models.trainable_changes
        if changes != self._trainable_changes and self._backoff.is_due("new parameters"):
            self._extra_samples = _SAMPLES_OF_NEW_PARAMETERS
        self._trainable_changes = changes
        self._extra_samples = max(-1, self._extra_samples - 1)
        if self._extra_samples > 0:
            self._job.routines.pause(0)
        return self._extra_samples >= 0

    def on_capture_begin(self, invocation: Invocation) -> Handling:
        self._job.tensor_reader.captures += 1
        yield
        if invocation.error is not None:
            self._job.tensor_reader.captures -= 1

    def on_capture_end(self, invocation: Invocation) -> Handling:
        yield
        self._job.tensor_reader.captures = max(0, self._job.tensor_reader.captures - 1)

    def at_exit(self) -> None:
        self.record_libraries()
        if self._trained:
            self._sample_weights()
            self._job.tensor_reader.collect()

    def record_libraries(self) -> None:
        for name in libraries.VERSIONED:
            version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
            if version is not None and name not in self._libraries:
                self._libraries.add(name)
                self._job.writer.define(definitions.Library(name, str(version)))

    def _sample(self) -> None:
        self.record_libraries()
        self._sample_weights()
        if not is_profiling():
            with no_dispatch():
                generator = zlib.crc32(bytes(torch.get_rng_state().tolist()))
            python = zlib.crc32(repr(random.getstate()).encode())
            self._job.writer.emit(events.RandomState(generator, python))

    def _sample_few_weights(self) -> None:
        parameters = self._job.models.all_parameters()
        count = len(parameters.ids)
        positions = list(range(0, count, count // _SMALL_SAMPLE_SIZE + 1))
        ids = [parameters.ids[position] for position in positions]
        self._job.tensor_reader.values(
            events.WEIGHTS, zip(ids, parameters.at(positions), strict=False)
        )

    def _sample_weights(self) -> None:
        parameters = list(dict(self._job.models.all_parameters().pairs()).items())
        spacing = len(parameters) // _MAX_PARAMETERS + 1
        self._job.tensor_reader.values(events.WEIGHTS, parameters[::spacing])


def install(job: Job, probe: Probe) -> None:
    samples = _SampleProbe(job)
    samples.record_libraries()
    probe.before_calls(samples.before_call, events.Backward, events.Step)
    job.steps.listeners.append((probe.name, samples.after_step))
    probe.patch(torch.cuda.CUDAGraph, "capture_begin", samples.on_capture_begin)
    probe.patch(torch.cuda.CUDAGraph, "capture_end", samples.on_capture_end)
    probe.at_exit(samples.at_exit)
