"""Backward passes: `backward`, `autograd.grad`, and the nested ones of reentrant checkpoints."""

import torch

from ...traces import events
from ...traces.ops import Roots
from . import objects
from .backoff import Backoff
from .graphs import GraphWalk
from .hooks import Handling, Invocation, Probe
from .job import Job

# A job whose every backward meets overwritten weights has them counted this far.
_MOST_REPEATED_WALKS = 1000


class _BackwardPasses:
    def __init__(self, job: Job) -> None:
        self._job = job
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
        roots = [output for output in outputs if objects.is_a(output, torch.Tensor)]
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
        walk = GraphWalk(job, outputs, inputs)
        self._look_before(call, roots, walk)
        job.backward_passes += 1
        try:
            yield
        finally:
            job.backward_passes = max(0, job.backward_passes - 1)
        if isinstance(invocation.error, RuntimeError):
            walk.post_mortem()
        on_device = call.create_graph and any(not root.is_cpu for root in roots)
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
        alarms = job.readings.alarms
        if call.accumulates and len(roots) == 1:
            job.readings.scalar(events.LOSS, roots[0])
        if job.readings.alarms > alarms and self._backoff.is_due("non-finite"):
            walk.find_non_finite()
        # A walk costs microseconds a node, so only a new order of calls is sure to get one.
        due = self._backoff.is_due((call.stack, *self._route))
        self._route.clear()
        if call.stack in self._fruitful and self._repeated_walks < _MOST_REPEATED_WALKS:
            self._repeated_walks += 1
            due = True
        if due or job.window is not None:
            (self._fruitful.add if walk.survey() else self._fruitful.discard)(call.stack)


def _inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def install(job: Job, probe: Probe) -> None:
    passes = _BackwardPasses(job)
    probe.patch(torch.autograd, "_engine_run_backward", passes.on_backward)
    probe.before_calls(passes.note_call, events.Forward, events.Step)
