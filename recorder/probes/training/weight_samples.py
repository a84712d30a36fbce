"""Samples weights, gradients and random generators, on a schedule that all ranks share."""

import math
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch.distributed as dist

from ....traces.records import definitions, events
from ... import libraries
from ...core import notices
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...schedule import Backoff, Schedule, is_due
from ...tracking import accelerator, random_states, safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Phase
from ...tracking.tensor_reader import TensorReader

# Between full samples, this many weights show when replicas diverge or values become non-finite.
_SMALL_SAMPLE_SIZE = 3

_MOMENTUM_KEYS = ("exp_avg", "momentum_buffer")  # in the state of torch's optimizers

_MAX_PARAMETERS = 4096
_SAMPLES_OF_NEW_PARAMETERS = 3

# An optimizer's gradients are sampled in these of its steps, and in each later step that has a
# full sample of weights. Layers behind a gate that starts at zero have none in the very first.
_EARLY_GRADIENT_SAMPLES = (1, 4, 15)


class SampleProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        schedule: Schedule,
        models: ModelRegistry,
        tensor_reader: TensorReader,
    ) -> None:
        self._core = recorder.core
        self._writer = recorder.writer
        self._schedule = schedule
        self._models = models
        self._reader = tensor_reader
        self._backoff = Backoff()
        self._libraries: set[str] = set()
        self._trained = False
        self._trainable_changes = 0
        self._baseline = (0, 0)  # the counts of those changes and of updates, at a first sample
        self._extra_samples = 0
        self._non_finite_before_step = 0
        self._non_finite_after_step = 0

        self._record_libraries()
        probe.listen(Phase.BEFORE, self._before_call, events.Backward, events.Step)
        probe.listen(Phase.BEGUN, self._before_step, events.Step)
        probe.listen(Phase.ENDING, self._end_step, events.Step)
        probe.listen(Phase.BEGUN, self._read_version, events.Forward)
        probe.subscribe(notices.StepEnded, self._after_step)
        probe.subscribe(notices.Exiting, self._at_exit)
        begin, end = (self._begin_capture,), (self._end_capture,)
        for graph in accelerator.GRAPH_CLASSES:
            probe.patch(graph, "capture_begin", lambda d: Plan(before=begin, raised=end))
            probe.patch(graph, "capture_end", lambda d: Plan(returned=end, raised=end))

    def _before_call(self, call: Call) -> None:
        if self._core.backward_passes:
            return
        self._reader.collect()
        changes, updates = self._models.trainable_changes, self._core.updates
        if not self._trained:
            self._trained, self._trainable_changes = True, changes
            self._baseline = (changes, updates)
            self._schedule.has_peers = _has_peers()
            self._sample()
        elif changes != self._baseline[0] and self._backoff.is_due("baseline"):
            self._baseline = (changes, updates)
            self._sample_weights()  # new parameters, before their first step
        elif updates == self._baseline[1] and self._backoff.is_due(("no update", updates)):
            self._sample_weights()  # the job may be updating them by hand
        # A non-finite loss or norm is followed by samples on both sides of the step.
        non_finite_count = self._reader.non_finite_count
        if type(call.event) is events.Step and non_finite_count > self._non_finite_before_step:
            self._non_finite_before_step = non_finite_count
            if self._backoff.is_due("before"):
                self._sample_weights(self._models.optimizer(call.args[0]).parameters)
                self._sample_momentum(call.args[0])

    def _sample_momentum(self, optimizer: Any) -> None:
        """If the weights are ruined, this shows whether the last step's gradients were too."""
        state = safe_inspect.attributes(optimizer).get("state")
        if not isinstance(state, dict) or not safe_inspect.comes_from_torch(optimizer, "step"):
            return
        pairs = islice(self._models.parameters_of(optimizer).pairs(), _MAX_PARAMETERS)
        found = ((p, state.get(t, {}).get(key)) for p, t in pairs for key in _MOMENTUM_KEYS)
        self._reader.values(events.MOMENTUM, [pair for pair in found if pair[1] is not None])

    def _before_step(self, call: Call) -> None:
        if not call.event.closure:
            self._sample_gradients(call)

    def _end_step(self, call: Call) -> None:
        """A closure makes the gradients inside the step. Only torch's is known to leave them."""
        if call.event.closure and safe_inspect.comes_from_torch(call.args[0], "step"):
            self._sample_gradients(call)

    def _sample_gradients(self, call: Call) -> None:
        known, step = self._models.optimizer(call.args[0]), self._core.step
        count, known.inspected_steps = known.inspected_steps, known.inspected_steps + 1
        is_late = count > _EARLY_GRADIENT_SAMPLES[-1] and is_due(step) and step > known.sampled_step
        if (count in _EARLY_GRADIENT_SAMPLES or is_late) and not known.wraps:
            known.sampled_step = step + _EARLY_GRADIENT_SAMPLES[-1]
            pairs = islice(self._models.parameters_of(call.args[0]).pairs(), _MAX_PARAMETERS)
            gradients = {p: tensor.grad for p, tensor in pairs if tensor.grad is not None}
            self._reader.values(events.GRADIENTS, gradients.items(), gradients)

    def _read_version(self, call: Call) -> None:
        """Write one weight's version, which shows whether anything but a step wrote to it."""
        for optimizer, known in self._models.optimizers.items():
            if known.id == self._core.primary and not self._core.backward_passes:
                parameters = self._models.parameters_of(optimizer)
                for tensor in parameters.at([len(parameters.ids) - 1]):
                    if not tensor.is_inference():
                        self._writer.emit(events.WeightVersion(parameters.ids[-1], tensor._version))

    def _after_step(self, notice: notices.StepEnded) -> None:
        self._schedule.has_peers = _has_peers()
        if is_due(notice.step):
            self._models.invalidate()  # some changes, such as freezing a layer, give no notice
            self._sample(self._just_updated())
        else:
            if self._schedule.has_peers and notice.step.bit_count() == 1:
                self._sample_weights(self._just_updated())
            elif notice.step % self._schedule.small_sample_interval == 0:
                self._sample_few_weights()
            if self._follows_new_parameters():
                self._sample_weights(self._just_updated())
        if self._reader.non_finite_count > self._non_finite_after_step:
            self._non_finite_after_step = self._reader.non_finite_count
            if self._backoff.is_due("after"):
                self._sample_weights(self._just_updated())

    def _just_updated(self) -> list[int]:
        """Return the parameters of the optimizer whose step has just ended."""
        optimizers = (known for _, known in self._models.optimizers.items())
        return next(
            (known.parameters for known in optimizers if known.id == self._core.primary), []
        )

    def _follows_new_parameters(self) -> bool:
        """Return whether this is one of the first steps since parameters were added.

        Samples after a few steps in a row show whether anything updates the new parameters.
        """
        changes = self._models.trainable_changes
        if changes != self._trainable_changes and self._backoff.is_due("new parameters"):
            self._extra_samples = _SAMPLES_OF_NEW_PARAMETERS
        self._trainable_changes = changes
        self._extra_samples = max(-1, self._extra_samples - 1)
        if self._extra_samples > 0:
            self._schedule.inspect()
        return self._extra_samples >= 0

    def _begin_capture(self, call: Call) -> None:
        self._reader.captures += 1

    def _end_capture(self, call: Call) -> None:
        self._reader.captures = max(0, self._reader.captures - 1)

    def _at_exit(self, notice: notices.Exiting) -> None:
        self._record_libraries()
        if self._trained:
            self._sample_weights()
        self._reader.collect(waits=True)

    def _record_libraries(self) -> None:
        for name in libraries.VERSIONED:
            version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
            if version is not None and name not in self._libraries:
                self._libraries.add(name)
                self._writer.define(definitions.Library(name, str(version)))

    def _sample(self, in_use: Iterable[int] = ()) -> None:
        self._record_libraries()
        self._sample_weights(in_use)
        self._sample_frozen_weights()
        if self._reader.may_read():
            devices = random_states.of_devices(self._models.all_parameters().tensors())
            states = (random_states.of_torch(), random_states.of_python(), devices)
            self._writer.emit(events.RandomState(*states))

    def _sample_frozen_weights(self) -> None:
        """No step changes these, but their replicas can drift all the same."""
        if self._schedule.has_peers:
            frozen = self._models.frozen_parameters()[:_MAX_PARAMETERS]
            self._reader.values(events.FROZEN_WEIGHTS, frozen)

    def _sample_few_weights(self) -> None:
        parameters = self._models.all_parameters()
        count = len(parameters.ids)
        positions = list(range(0, count, count // _SMALL_SAMPLE_SIZE + 1))
        ids = [parameters.ids[position] for position in positions]
        sampled = zip(ids, parameters.at(positions), strict=False)
        self._reader.values(events.WEIGHTS, sampled, self._just_updated())

    def _sample_weights(self, in_use: Iterable[int] = ()) -> None:
        parameters = list(dict(self._models.all_parameters().pairs()).items())
        spacing = max(1, math.ceil(len(parameters) / _MAX_PARAMETERS))
        if spacing > 1:
            self._writer.unseen(events.WEIGHTS, f"only {_MAX_PARAMETERS:,} parameters are sampled")
        self._reader.values(events.WEIGHTS, parameters[::spacing], set(in_use))


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized()


install = SampleProbe
