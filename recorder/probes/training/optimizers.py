"""Records optimizers: construction, `step`, `zero_grad` and state loading, through any wrapper.

torch's global step hooks are not enough: they miss a step that raises, and every optimizer that
skips `Optimizer.__init__`, as most wrappers do.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from ....traces.records import events
from ...schedule import Backoff
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.model_registry import KnownOptimizer
from ...tracking.parameters import Parameters
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from . import failed_step

# When an optimizer is rebuilt over the same parameters, this many weights are read after each step.
# That shows whether the next optimizer continues from them.
_TRACKED_WEIGHTS = 4


class _OptimizerProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._models = job.models
        self._backoff = Backoff()
        self._seen_parameter_lists: set[tuple[int, int]] = set()
        self._rebuilt = 0  # the id of the last optimizer built over an earlier one's parameters
        self.patch_class: Callable[[type], None] = lambda cls: None

    def on_init(self, invocation: Invocation) -> Handling:
        yield
        if invocation.error is not None:
            return
        job, optimizer = self._job, invocation.args[0]
        self.patch_class(type(optimizer))
        stack = job.current_stack()
        known = self._models.optimizer(optimizer, stack)
        self._models.update()
        parameters = self._models.parameters_of(optimizer)
        job.writer.emit(events.OptimizerBuilt(stack, known.id))
        key = (parameters.ids[0] if parameters.ids else -1, len(parameters.ids))
        if key in self._seen_parameter_lists:
            self._rebuilt = known.id
        self._seen_parameter_lists.add(key)
        job.recorder.notify(job.after_optimizer_built, known)

    def on_step(self, invocation: Invocation) -> Handling:
        job, optimizer = self._job, invocation.args[0]
        known, stack = self._models.optimizer(optimizer), job.current_stack()
        due = self._backoff.is_due(known.id, job.steps.step)
        if due:
            self._models.refresh(optimizer)  # a wrapper gets its inner optimizer after `__init__`
        if not job.backward_passes:
            self._models.update()
        parameters = self._scan(optimizer, stack, by_call=False)
        closure = invocation.argument(1, "closure")
        closure = closure if callable(closure) else None
        if not _wraps(known):
            if not known.has_stepped:
                self._before_first_step(optimizer, known, parameters)
            job.learning_rates.scan(optimizer, known.id)
            job.gradients.sample_carried(parameters, stack)
            if closure is None or due:
                self._refresh_if_frozen(optimizer, known)
        invocation.begin(call := events.Step(stack, known.id, closure is not None))
        is_plain = not (closure or _wraps(known) or known.changes_gradients)
        if is_plain and known.id != self._rebuilt and not job.gradients.has_attachments:
            invocation.routine = _RoutineStep(call, job, known)
        yield
        if invocation.error is not None:
            job.writer.emit(
                failed_step.describe(invocation.error, closure, list(parameters.pairs()))
            )
            return
        # Few optimizers change gradients, and those that do show it in their first steps.
        if due or closure is not None or _wraps(known) or known.changes_gradients:
            parameters = self._models.parameters_of(optimizer)
            known.changes_gradients |= job.gradients.scan(
                parameters, (stack, known.id), by_call=True
            )
            job.gradients.scan_attachments(optimizer, parameters)
        if not _wraps(known):
            self._after_update(optimizer, known, parameters, due)

    def on_zero_grad(self, invocation: Invocation) -> Handling:
        optimizer = invocation.args[0]
        known, stack = self._models.optimizer(optimizer), self._job.current_stack()
        invocation.begin(call := events.ZeroGrad(stack, known.id, 0))
        if not self._job.gradients.has_attachments:
            invocation.routine = _RoutineZeroGrad(call, self._job, known)
        yield
        self._scan(optimizer, stack, by_call=True)

    def on_load(self, invocation: Invocation) -> Handling:
        known = self._models.optimizer(invocation.args[0])
        saved = invocation.argument(1, "state_dict")
        state = saved.get("state") if safe_inspect.is_a(saved, dict) else None
        entries = len(state) if isinstance(state, dict) else 0
        invocation.begin(events.LoadOptimizerState(self._job.current_stack(), known.id, entries))
        yield

    def _scan(self, optimizer: Any, stack: int, by_call: bool) -> Parameters:
        parameters = self._models.parameters_of(optimizer)
        self._job.gradients.scan(parameters, (stack, self._models.optimizer(optimizer).id), by_call)
        self._job.gradients.scan_attachments(optimizer, parameters)
        return parameters

    def _before_first_step(
        self, optimizer: Any, known: KnownOptimizer, parameters: Parameters
    ) -> None:
        known.has_stepped = True
        self._job.writer.emit(_state(optimizer, known))
        if known.id == self._rebuilt:
            self._track_weights(parameters)

    def _refresh_if_frozen(self, optimizer: Any, known: KnownOptimizer) -> None:
        """Check which parameters are trainable, if a step finds no gradients.

        Such a step is expected if its parameters were frozen a moment ago.
        """
        if not self._job.gradients.any_present(known.parameters):
            self._models.refresh(optimizer)

    def _after_update(
        self,
        optimizer: Any,
        known: KnownOptimizer,
        parameters: Parameters,
        due: bool,
    ) -> None:
        job = self._job
        _record_update(job, known)
        job.gradients.sample_used(parameters)
        if due:
            job.writer.emit(_state(optimizer, known))
        if known.id == self._rebuilt:
            self._track_weights(parameters)

    def _track_weights(self, parameters: Parameters) -> None:
        self._job.tensor_reader.values(events.WEIGHTS, islice(parameters.pairs(), _TRACKED_WEIGHTS))


class _RoutineZeroGrad(Routine):
    def __init__(self, call: events.ZeroGrad, job: Job, known: KnownOptimizer) -> None:
        super().__init__(call)
        self._job, self._known, self._place = job, known, (call.stack, known.id)

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        return self._known.reference() is args[0]

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        self._job.gradients.scan(self._job.models.parameters_of(args[0]), self._place, True)


class _RoutineStep(Routine):
    def __init__(self, call: events.Step, job: Job, known: KnownOptimizer) -> None:
        super().__init__(call)
        self._job, self._known, self._place = job, known, (call.stack, known.id)

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        job, known, optimizer = self._job, self._known, args[0]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if known.reference() is not optimizer or closure is not None:
            return False
        job.gradients.scan(job.models.parameters_of(optimizer), self._place, False)
        job.learning_rates.scan(optimizer, known.id)
        return job.gradients.are_fresh(known.parameters)

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        job, known = self._job, self._known
        if error is None:
            _record_update(job, known)
        else:
            parameters = list(job.models.parameters_of(args[0]).pairs())
            job.writer.emit(failed_step.describe(error, None, parameters))


def _record_update(job: Job, known: KnownOptimizer) -> None:
    job.gradients.record_used(known.parameters)
    job.sequences.record_step(known.id)
    job.steps.record_update(known)


def _wraps(known: KnownOptimizer) -> bool:
    return known.param_groups is not None and bool(known.param_groups.wraps)


def _state(optimizer: Any, known: KnownOptimizer) -> events.OptimizerState:
    """Return an event with the number of parameters that have state, and its size in bytes."""
    state = safe_inspect.attributes(optimizer).get("state")
    entries = list(state.values()) if isinstance(state, dict) else []
    kept = [tensors for entry in entries if (tensors := safe_inspect.tensors_in(entry, 8))]
    size = sum(tensor.numel() * tensor.element_size() for tensors in kept for tensor in tensors)
    return events.OptimizerState(known.id, len(kept), size)


def install(job: Job, probe: Probe) -> None:
    optimizers = _OptimizerProbe(job)
    probe.patch(torch.optim.Optimizer, "__init__", optimizers.on_init)
    optimizers.patch_class = probe.patch_subclasses(
        torch.optim.Optimizer,
        {
            "step": optimizers.on_step,
            "zero_grad": optimizers.on_zero_grad,
            "load_state_dict": optimizers.on_load,
        },
    )
