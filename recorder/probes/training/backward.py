"""Records backward passes: `backward`, `autograd.grad`, and those of reentrant checkpoints."""

from typing import Any

import torch

from ....traces.records import events
from ....traces.records.ops import Roots
from ...schedule import Backoff
from ...torch_compat import RUN_BACKWARD, current_backward_id, in_functorch_transform
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from . import saved_tensors
from .graph_walk import GraphWalk

# A stack whose walk found an overwritten tensor is walked again, up to this many times in all.
_MAX_REPEATED_WALKS = 1000

# `backward` passes the engine these by position: outputs, their gradients, two flags, and inputs.
_ENGINE_ARGUMENT_COUNT = 5


class _BackwardProbe:
    def __init__(self, job: Job, saved: saved_tensors.SavedTensors) -> None:
        self._job = job
        self._saved = saved
        self._backoff = Backoff()
        self._calls_since_backward: set[int] = (
            set()
        )  # the forwards and steps since the last backward
        self._stacks_with_findings: set[int] = set()  # in their last graph walk
        self._repeated_walks = 0

    def record_call(self, call: events.CallEvent) -> None:
        # Repeats are not counted: a recurrent cell is called a different number of times in every
        # batch.
        if not self._job.backward_passes:
            self._calls_since_backward.add(call.stack)

    def on_backward(self, invocation: Invocation) -> Handling:
        job = self._job
        outputs = invocation.args[0]
        roots = [output for output in outputs if safe_inspect.is_a(output, torch.Tensor)]
        inputs = invocation.argument(4, "inputs") or ()
        call = events.Backward(
            stack=job.current_stack(),
            accumulates=bool(invocation.argument(6, "accumulate_grad")),
            retain_graph=bool(invocation.argument(2, "keep_graph")),
            create_graph=bool(invocation.argument(3, "create_graph")),
            limited=bool(inputs),
            requires_grad=all(root.requires_grad for root in roots),
        )
        if in_functorch_transform() or _inside_backward():
            invocation.begin(call)
            yield
            return
        if call.accumulates:
            job.models.update()
            job.gradients.scan_before_backward(call.stack)
        invocation.begin(call)
        self._before_backward(call, roots, GraphWalk(job, self._saved, outputs, inputs))
        is_plain = (
            call.accumulates and not call.limited and call.stack not in self._stacks_with_findings
        )
        if is_plain and len(invocation.args) == _ENGINE_ARGUMENT_COUNT:
            invocation.routine = _RoutineBackward(call, job, self)
        job.backward_passes += 1
        try:
            yield
        finally:
            if job.backward_passes:  # a fork or an interrupt may have reset the count
                job.backward_passes -= 1
        self.after_backward(call, outputs, inputs, invocation.error)

    def read_loss(self, loss: torch.Tensor) -> None:
        """Record the loss, and if it is not finite, search the graph for where that began."""
        job = self._job
        non_finite_count = job.tensor_reader.non_finite_count
        job.tensor_reader.scalar(events.LOSS, loss)
        if job.tensor_reader.non_finite_count > non_finite_count and self._backoff.is_due(
            "non-finite"
        ):
            GraphWalk(job, self._saved, [loss], ()).find_non_finite()

    def after_backward(
        self, call: events.Backward, outputs: Any, inputs: Any, error: BaseException | None
    ) -> None:
        """Record the gradients that a backward pass wrote, and examine its graph if it failed."""
        job = self._job
        if error is not None and isinstance(error, RuntimeError):
            GraphWalk(job, self._saved, outputs, inputs).post_mortem()
        on_device = call.create_graph and not all(getattr(o, "is_cpu", True) for o in outputs)
        job.sequences.record_backward(call.stack, job.steps.step, not call.retain_graph, on_device)
        if call.accumulates:
            parameters = job.gradients.scan_all(call.stack, by_call=True, accumulating=True)
            if job.window is not None:
                job.window.record_gradient_ids(parameters)

    def _before_backward(
        self, call: events.Backward, roots: list[torch.Tensor], walk: GraphWalk
    ) -> None:
        job = self._job
        job.recorder.notify(job.before_backward, call, roots)
        if job.window is not None:
            job.writer.emit(Roots(tuple(map(job.window.use, roots))))
        if call.accumulates and len(roots) == 1:
            self.read_loss(roots[0])
        # A walk costs microseconds a node, so only a new order of calls is sure to get one.
        due = self._backoff.is_due((call.stack, *self._calls_since_backward), job.steps.step)
        self._calls_since_backward.clear()
        if call.stack in self._stacks_with_findings and self._repeated_walks < _MAX_REPEATED_WALKS:
            self._repeated_walks += 1
            due = True
        if due or job.window is not None:
            if walk.record_graph():
                self._stacks_with_findings.add(call.stack)
            else:
                self._stacks_with_findings.discard(call.stack)


class _RoutineBackward(Routine):
    def __init__(self, call: events.Backward, job: Job, backward_probe: _BackwardProbe) -> None:
        super().__init__(call)
        self._job, self._backward_probe = job, backward_probe
        self._options = (call.retain_graph, call.create_graph, ())

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        outputs, job = args[0], self._job
        if len(outputs) != 1 or type(outputs[0]) is not torch.Tensor or args[2:] != self._options:
            return False
        if outputs[0].requires_grad != self.call.requires_grad:
            return False
        job.tensor_reader.collect()
        job.gradients.scan_before_backward(self.call.stack)
        return True

    def begin(self, args: Arguments, kwargs: Keywords) -> None:
        self._backward_probe.read_loss(args[0][0])
        self._job.backward_passes += 1

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        if self._job.backward_passes:
            self._job.backward_passes -= 1
        self._backward_probe.after_backward(self.call, args[0], (), error)


def _inside_backward() -> bool:
    return current_backward_id() != -1


def install(job: Job, probe: Probe) -> None:
    backward_probe = _BackwardProbe(job, saved_tensors.reader(probe))
    probe.patch(*RUN_BACKWARD, backward_probe.on_backward)
    probe.before_calls(backward_probe.record_call, events.Forward, events.Step)
