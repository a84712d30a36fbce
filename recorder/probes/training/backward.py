"""Backward passes: `backward`, `autograd.grad`, and the nested ones of reentrant checkpoints."""

from typing import Any

import torch

from ....traces.records import events
from ....traces.records.ops import Roots
from ...schedule import Backoff
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from . import saved_tensors
from .graph_walk import GraphWalk

# A job whose every backward meets overwritten weights has them counted this far.
_MAX_REPEATED_WALKS = 1000

# As `backward` calls the engine: outputs, their gradients, two flags, and inputs.
_POSITIONAL = 5


class _BackwardPasses:
    def __init__(self, job: Job, saved: saved_tensors.SavedTensors) -> None:
        self._job = job
        self._saved = saved
        self._backoff = Backoff()
        self._route: set[int] = set()  # the forwards and steps since the last backward
        self._fruitful: set[int] = set()  # stacks whose last walk found something
        self._repeated_walks = 0

    def note_call(self, call: events.CallEvent) -> None:
        # A set, in effect: a recurrent cell is called a different number of times in every batch.
        if not self._job.backward_passes:
            self._route.add(call.stack)

    def on_backward(self, invocation: Invocation) -> Handling:
        job = self._job
        outputs = invocation.args[0]
        roots = [output for output in outputs if safe_inspect.is_a(output, torch.Tensor)]
        inputs = invocation.argument(4, "inputs") or ()
        call = events.Backward(
            stack=job.here(),
            accumulates=bool(invocation.argument(6, "accumulate_grad")),
            retain_graph=bool(invocation.argument(2, "keep_graph")),
            create_graph=bool(invocation.argument(3, "create_graph")),
            limited=bool(inputs),
            requires_grad=all(root.requires_grad for root in roots),
        )
        if torch._C._are_functorch_transforms_active() or _inside_backward():
            invocation.begin(call)
            yield
            return
        if call.accumulates:
            job.census.update()
            job.gradients.look_before_backward(call.stack)
        invocation.begin(call)
        self._look_before(call, roots, GraphWalk(job, self._saved, outputs, inputs))
        is_plain = call.accumulates and not call.limited and call.stack not in self._fruitful
        if is_plain and len(invocation.args) == _POSITIONAL:
            invocation.routine = _RoutineBackward(call, job, self)
        job.backward_passes += 1
        try:
            yield
        finally:
            job.backward_passes -= job.backward_passes > 0
        self.look_after(call, outputs, inputs, invocation.error)

    def read_loss(self, loss: torch.Tensor) -> None:
        job = self._job
        alarms = job.readings.alarms
        job.readings.scalar(events.LOSS, loss)
        if job.readings.alarms > alarms and self._backoff.is_due("non-finite"):
            GraphWalk(job, self._saved, [loss], ()).find_non_finite()

    def look_after(
        self, call: events.Backward, outputs: Any, inputs: Any, error: BaseException | None
    ) -> None:
        job = self._job
        if error is not None and isinstance(error, RuntimeError):
            GraphWalk(job, self._saved, outputs, inputs).post_mortem()
        on_device = call.create_graph and not all(getattr(o, "is_cpu", True) for o in outputs)
        job.lineage.note_backward(call.stack, job.steps.step, not call.retain_graph, on_device)
        if call.accumulates:
            parameters = job.gradients.look_everywhere(call.stack, by_call=True, accumulating=True)
            if job.window is not None:
                job.window.name_gradients(parameters)

    def _look_before(
        self, call: events.Backward, roots: list[torch.Tensor], walk: GraphWalk
    ) -> None:
        job = self._job
        job.recorder.notify(job.backward_begins, call, roots)
        if job.window is not None:
            job.ledger.emit(Roots(tuple(map(job.window.use, roots))))
        if call.accumulates and len(roots) == 1:
            self.read_loss(roots[0])
        # A walk costs microseconds a node, so only a new order of calls is sure to get one.
        due = self._backoff.is_due((call.stack, *self._route), job.steps.step)
        self._route.clear()
        if call.stack in self._fruitful and self._repeated_walks < _MAX_REPEATED_WALKS:
            self._repeated_walks += 1
            due = True
        if due or job.window is not None:
            (self._fruitful.add if walk.survey() else self._fruitful.discard)(call.stack)


class _RoutineBackward(Routine):
    def __init__(self, call: events.Backward, job: Job, passes: _BackwardPasses) -> None:
        super().__init__(call)
        self._job, self._passes = job, passes
        self._options = (call.retain_graph, call.create_graph, ())

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        outputs, job = args[0], self._job
        if len(outputs) != 1 or type(outputs[0]) is not torch.Tensor or args[2:] != self._options:
            return False
        if outputs[0].requires_grad != self.call.requires_grad:
            return False
        job.readings.collect()
        job.gradients.look_before_backward(self.call.stack)
        return True

    def begin(self, args: Arguments, kwargs: Keywords) -> None:
        self._passes.read_loss(args[0][0])
        self._job.backward_passes += 1

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        self._job.backward_passes -= self._job.backward_passes > 0
        self._passes.look_after(self.call, args[0], (), error)


def _inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def install(job: Job, probe: Probe) -> None:
    passes = _BackwardPasses(job, saved_tensors.reader(probe))
    probe.patch(torch.autograd, "_engine_run_backward", passes.on_backward)
    probe.before_calls(passes.note_call, events.Forward, events.Step)
