"""Records optimizers: construction, `step`, `zero_grad` and state loading, through any wrapper.

torch's global step hooks are not enough: they miss a step that raises, and every optimizer that
skips `Optimizer.__init__`, as most wrappers do.
"""

import math
from itertools import islice
from typing import Any

import torch

from ....traces.records import events
from ...core import limits, notices
from ...core.guard import Recorder
from ...core.plans import Action, Flags, MarkUsed, Plan, ScanGradients, argument
from ...core.python_core import Call
from ...schedule import Backoff
from ...tracking import safe_inspect
from ...tracking.autograd_sequence import AutogradSequence
from ...tracking.gradients import GradientTracker
from ...tracking.learning_rates import RateReader
from ...tracking.model_registry import KnownOptimizer, ModelRegistry
from ...tracking.patching import Probe, after
from ...tracking.planner import Description, Phase, given
from ...tracking.step_counter import StepCounter
from ...tracking.tensor_reader import TensorReader
from . import captured_steps, failed_step

# When an optimizer is rebuilt over the same parameters, this many weights are read after each step.
# That shows whether the next optimizer continues from them.
_TRACKED_WEIGHTS = 4

_STEPS_TO_TRUST = 8

_HAS_CLOSURE = argument(1, "closure").then(callable)


class OptimizerProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        gradients: GradientTracker,
        sequences: AutogradSequence,
        steps: StepCounter,
        tensor_reader: TensorReader,
        rates: RateReader,
    ) -> None:
        self._probe = probe
        self._recorder = recorder
        self._core = recorder.core
        self._writer = recorder.writer
        self._models = models
        self._gradients = gradients
        self._sequences = sequences
        self._steps = steps
        self._tensor_reader = tensor_reader
        self._rates = rates
        self._backoff = Backoff()
        self._seen_parameter_lists: dict[tuple[int, int], None] = {}
        self._changes_before_step = 0
        self._rebuilt = 0  # the id of the last optimizer built over an earlier one's parameters

        base = torch.optim.Optimizer
        probe.patch(base, "__init__", after(self._after_init))
        self._patchers = (
            probe.patch_subclasses(
                base,
                {"step": self._describe_step, "zero_grad": self._describe_zero_grad},
                cached=True,
            ),
            probe.patch_subclasses(base, {"load_state_dict": self._describe_load}),
        )
        probe.subscribe(notices.JoinedLate, lambda notice: captured_steps.use_wrappers())
        probe.on_removal(lambda: captured_steps.use_originals([w() for w in probe.wrappers]))
        probe.listen(Phase.BEFORE, self._inspect_before_step, events.Step)
        probe.listen(Phase.BEGUN, self._note_load, events.LoadWeights)
        probe.listen(Phase.BEGUN, self._note_changes, events.Step)
        probe.listen(Phase.ENDING, self._inspect_after_step, events.Step)
        probe.listen(Phase.ENDING, self._inspect_after_zero_grad, events.ZeroGrad)

    def _after_init(self, call: Call) -> None:
        optimizer, stack = call.args[0], self._recorder.stacks.current_stack()
        for patch_class in self._patchers:
            patch_class(type(optimizer))
        known = self._models.optimizer(optimizer, stack)
        self._models.update()
        ids = self._models.parameters_of(optimizer).ids
        self._writer.emit(events.OptimizerBuilt(stack, known.id))
        key = (ids[0] if ids else -1, len(ids))
        if key in self._seen_parameter_lists:
            self._rebuilt = known.id
        limits.put_bounded(self._seen_parameter_lists, key, None, limits.MAX_BACKOFF_KEYS)
        self._recorder.publish(notices.OptimizerReady())

    def _describe_zero_grad(self, description: Description) -> Plan:
        optimizer = description.args[0]
        call = events.ZeroGrad(description.stack, self._models.optimizer(optimizer).id, 0)
        scan = (ScanGradients((self._models.claim(optimizer, description.read),), by_call=True),)
        return Plan(call, returned=scan, raised=scan)

    def _describe_step(self, description: Description) -> Plan:
        optimizer, stack = description.args[0], description.stack
        known = self._models.optimizer(optimizer)
        if self._backoff.is_due(("refresh", known.id), self._core.step):
            self._models.refresh(optimizer)  # a wrapper gets its inner optimizer after `__init__`
        if not self._core.backward_passes:
            self._models.update()
        parameters = self._models.claim(optimizer, description.read)
        has_closure = bool(description.read(_HAS_CLOSURE))

        # A step without gradients is expected if its parameters were frozen a moment ago.
        if_none = None if has_closure or known.wraps else self._probe.callback(self._refresh)
        before: list[Action] = [ScanGradients((parameters,), by_call=False, if_none=if_none)]
        returned: list[Action] = []
        if has_closure or not self._is_known_to_only_read(optimizer, known):
            returned.append(ScanGradients((parameters,), by_call=True))
        if not known.wraps:
            before.append(
                self._rates.action(self._probe, description.call, parameters.reader, known.id)
            )
            returned += [
                MarkUsed(parameters.ids),
                self._sequences.mark_step(stack, known.id),
                self._steps.count_update(known),
            ]
            if known.id == self._rebuilt:
                returned.append(self._track_weights)
        return Plan(
            events.Step(stack, known.id, has_closure),
            before=tuple(before),
            returned=tuple(returned),
            raised=(self._examine_failure,),
            flags=Flags.STEP,
        )

    def _is_known_to_only_read(self, optimizer: Any, known: KnownOptimizer) -> bool:
        """Return whether a step leaves the gradients alone, which saves a scan after it.

        Whether one of torch's optimizers writes to them depends on its settings, and not on the
        data, so its first steps show it. If that changes, the next scan still finds the write.
        """
        is_builtin = safe_inspect.comes_from_torch(optimizer, "step") and not known.wraps
        return is_builtin and known.steps_that_only_read >= _STEPS_TO_TRUST

    def _describe_load(self, description: Description) -> Plan:
        known = self._models.optimizer(description.args[0])
        saved = given(description.call, 1, "state_dict")
        state = saved.get("state") if safe_inspect.is_a(saved, dict) else None
        entries = len(state) if isinstance(state, dict) else 0
        return Plan(events.LoadOptimizerState(description.stack, known.id, entries))

    def _refresh(self, call: Call) -> None:
        self._models.refresh(call.args[0])

    def _track_weights(self, call: Call) -> None:
        tracked = dict(islice(self._models.parameters_of(call.args[0]).pairs(), _TRACKED_WEIGHTS))
        self._tensor_reader.values(events.WEIGHTS, tracked.items(), in_use=tracked)

    def _examine_failure(self, call: Call) -> None:
        assert call.error is not None
        closure = given(call, 1, "closure") if call.event.closure else None
        parameters = list(self._models.parameters_of(call.args[0]).pairs())
        self._writer.emit(failed_step.describe(call.error, closure, parameters))

    def _inspect_before_step(self, call: Call) -> None:
        optimizer = call.args[0]
        known = self._models.optimizer(optimizer)
        self._gradients.scan_attachments(optimizer)
        if known.wraps:
            return
        if not known.has_stepped or known.follows_load:
            known.follows_load = False
            self._writer.emit(_state(optimizer, known))
        if not known.has_stepped:
            known.has_stepped = True
            if known.id == self._rebuilt:
                self._track_weights(call)
        self._gradients.sample_carried(self._models.parameters_of(optimizer), call.event.stack)

    def _note_load(self, call: Call) -> None:
        for _, known in self._models.optimizers.items():
            known.follows_load = True

    def _note_changes(self, call: Call) -> None:
        self._changes_before_step = self._core.changes_found

    def _inspect_after_step(self, call: Call) -> None:
        if call.error is not None:
            return
        optimizer = call.args[0]
        known = self._models.optimizer(optimizer)
        self._gradients.scan_attachments(optimizer)
        if self._core.changes_found != self._changes_before_step:
            known.steps_that_only_read = -math.inf
        known.steps_that_only_read += 1
        if not known.wraps:
            self._gradients.sample_used(self._models.parameters_of(optimizer))
            if self._backoff.is_due(("state", known.id), self._core.step):
                self._writer.emit(_state(optimizer, known))

    def _inspect_after_zero_grad(self, call: Call) -> None:
        if call.event.optimizer:
            self._gradients.scan_attachments(call.args[0])
        else:
            self._gradients.rescan_attachments()


def _state(optimizer: Any, known: KnownOptimizer) -> events.OptimizerState:
    """Return an event with the number of parameters that have state, and its size in bytes."""
    state = safe_inspect.attributes(optimizer).get("state")
    entries = list(state.values()) if isinstance(state, dict) else []
    kept = [tensors for entry in entries if (tensors := safe_inspect.tensors_in(entry, 8))]
    size = sum(tensor.numel() * tensor.element_size() for tensors in kept for tensor in tensors)
    return events.OptimizerState(known.id, len(kept), size)


install = OptimizerProbe
