"""Records backward passes: `backward`, `autograd.grad`, and those of reentrant checkpoints."""

from functools import partial
from typing import Any

import torch

from ....traces.records import events
from ....traces.records.ops import Roots
from ...core.guard import Recorder
from ...core.plans import Action, Flags, Plan, ScanGradients, argument
from ...core.python_core import Call
from ...schedule import Allowance, Backoff
from ...torch_compat import RUN_BACKWARD, current_backward_id, in_functorch_transform, require
from ...tracking import safe_inspect
from ...tracking.autograd_sequence import AutogradSequence
from ...tracking.forward_inputs import ForwardInputs
from ...tracking.gradients import GradientTracker
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow
from ...tracking.patching import Probe
from ...tracking.planner import Description, Phase, given
from ...tracking.tensor_reader import TensorReader
from . import saved_tensors
from .graph_nodes import NodePlaces
from .graph_walk import GraphWalk, WalkServices
from .non_finite_search import NonFiniteSearch

# A stack whose walk found an overwritten tensor is walked again, up to this many times in all.
_MAX_REPEATED_WALKS = 1000

# A search for the source of a NaN reads every saved tensor, which costs about one forward pass.
_SEARCHES_AT_ONCE, _STEPS_PER_SEARCH = 16, 100

_OUTPUTS = argument(0, "t_outputs")  # tensors or gradient edges


class BackwardProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        gradients: GradientTracker,
        sequences: AutogradSequence,
        tensor_reader: TensorReader,
        window: CurrentWindow,
        forward_inputs: ForwardInputs,
    ) -> None:
        require(current_backward_id, in_functorch_transform)
        self._core = recorder.core
        self._writer = recorder.writer
        self._models = models
        self._gradients = gradients
        self._sequences = sequences
        self._tensor_reader = tensor_reader
        self._window = window
        self._probe = probe
        self._inputs = forward_inputs
        places, saved = NodePlaces(models), saved_tensors.reader(probe)
        self._walk_services = WalkServices(
            recorder.writer, models, sequences, places, window, saved
        )
        self._search = NonFiniteSearch(models, tensor_reader, places, saved, forward_inputs)
        self._searches = Allowance(_SEARCHES_AT_ONCE, _STEPS_PER_SEARCH)
        self._step_of_non_finite_loss = -2
        self._backoff = Backoff()
        self._calls_since_backward: set[int] = set()  # the stacks of forwards and steps
        self._stacks_with_findings: set[int] = set()  # in their last graph walk
        self._repeated_walks = 0
        self._first_weight = (-1, 0)  # a generation of the models, and a position among parameters

        probe.patch(*RUN_BACKWARD, self._describe, cached=True)
        probe.listen(Phase.BEFORE, self._note_call, events.Forward, events.Step)
        probe.listen(Phase.BEFORE, self._inspect_gradients, events.Backward)
        probe.listen(Phase.BEGUN, self._inspect_graph, events.Backward)
        probe.listen(Phase.ENDING, self._inspect_result, events.Backward)

    def _describe(self, description: Description) -> Plan:
        read, roots = description.read, _roots(description.call)
        for position in range(read(_OUTPUTS.then(len)) or 0):
            read(_OUTPUTS.then(position, "requires_grad"))
        call = events.Backward(
            stack=description.stack,
            accumulates=bool(read(argument(6, "accumulate_grad"))),
            retain_graph=bool(read(argument(2, "keep_graph"))),
            create_graph=bool(read(argument(3, "create_graph"))),
            limited=bool(read(argument(4, "inputs").then(bool))),
            requires_grad=all(root.requires_grad for root in roots),
        )
        # The stack shows both of these, so they need no guard.
        if in_functorch_transform() or current_backward_id() != -1:
            return Plan(call)
        description.is_cacheable &= not self._walks_again(call.stack)

        before: tuple[Action, ...] = ()
        begun: tuple[Action, ...] = ()
        ended: tuple[Action, ...] = ()
        if not call.retain_graph:
            ended = (self._sequences.mark_backward(call.stack),)
        if call.create_graph and not all(root.is_cpu for root in roots):
            ended += (self._sequences.mark_device_pass(call.stack),)
        if call.accumulates:
            self._models.update()
            parameters = self._models.all_lists(read)
            before = (ScanGradients(parameters, by_call=False),)
            ended += (ScanGradients(parameters, by_call=True, accumulating=True),)
            ended += self._inputs.forget
            if len(roots) == len(description.args[0]) == 1:
                loss = _OUTPUTS.then(0)
                fallback = self._probe.callback(partial(self._read_unusual_loss, call.stack))
                begun = self._tensor_reader.read_scalar(loss, events.LOSS, call.stack, fallback)
        return Plan(call, before, begun, ended, (self._examine_failure, *ended), Flags.BACKWARD)

    def _read_unusual_loss(self, stack: int, loss: torch.Tensor) -> None:
        """Record the loss, and if it is not finite, search the graph for where that began.

        A device's answer comes when the graph is gone, so it is awaited only in the steps of
        `--ops`. A weight that is read with it still shows whether the last update is to blame.
        """
        reader, log = self._tensor_reader, self._window.log
        if waits := not loss.is_cpu and log is not None and log.is_full:
            reader.collect(waits)
        non_finite_count = reader.non_finite_count
        reader.scalar(events.LOSS, loss, stack, None if loss.is_cpu else self._weight_to_watch())
        if waits:
            reader.collect(waits)
        if not (loss.is_cpu or waits) or reader.non_finite_count == non_finite_count:
            return
        # Once the weights are ruined, every loss is. Only the first of them tells anything.
        step, previous = self._core.step, self._step_of_non_finite_loss
        self._step_of_non_finite_loss = step
        if step > previous + 1 and self._searches.take(step):
            for event in self._search.find(loss, log):
                self._writer.emit(event)

    def _weight_to_watch(self) -> tuple[int, torch.Tensor] | None:
        """Return the first trainable vector, such as a bias, which a NaN gradient fills whole."""
        parameters, generation = self._models.all_parameters(), self._models.generation
        if self._first_weight[0] != generation:
            tensors = enumerate(parameters.tensors())
            position = next((n for n, t in tensors if t.requires_grad and t.dim() == 1), 0)
            self._first_weight = (generation, position)
        position = self._first_weight[1]
        found = zip(
            parameters.ids[position : position + 1], parameters.at([position]), strict=False
        )
        return next(found, None)

    def _examine_failure(self, call: Call) -> None:
        if isinstance(call.error, RuntimeError):
            self._walk(call).post_mortem()

    def _note_call(self, call: Call) -> None:
        # Repeats are not counted: a recurrent cell is called a different number of times in every
        # batch.
        if not self._core.backward_passes:
            self._calls_since_backward.add(call.event.stack)

    def _inspect_gradients(self, call: Call) -> None:
        if _is_outermost(call) and call.event.accumulates:
            self._gradients.rescan_attachments()
            if self._core.used_gradients:
                self._gradients.sample_carried(self._models.all_parameters(), call.event.stack)

    def _inspect_graph(self, call: Call) -> None:
        if not _is_outermost(call):
            return
        stack, log = call.event.stack, self._window.log
        if log is not None:
            self._writer.emit(Roots(tuple(map(log.use, _roots(call)))))
        # A walk costs microseconds a node, so only a new order of calls is sure to get one.
        due = self._backoff.is_due((stack, *self._calls_since_backward), self._core.step)
        self._calls_since_backward.clear()
        if self._walks_again(stack):
            self._repeated_walks += 1
        elif not due and log is None:
            return
        if self._walk(call).record_graph():
            self._stacks_with_findings.add(stack)
            self._core.forget_plans()
        else:
            self._stacks_with_findings.discard(stack)

    def _inspect_result(self, call: Call) -> None:
        if _is_outermost(call) and call.event.accumulates:
            self._gradients.rescan_attachments()
            if self._window.log is not None:
                self._window.log.record_gradient_ids(self._models.all_parameters())

    def _walks_again(self, stack: int) -> bool:
        return stack in self._stacks_with_findings and self._repeated_walks < _MAX_REPEATED_WALKS

    def _walk(self, call: Call) -> GraphWalk:
        return GraphWalk(self._walk_services, call.args[0], given(call, 4, "inputs") or ())


def _roots(call: Call) -> list[Any]:
    return [output for output in call.args[0] if safe_inspect.is_a(output, torch.Tensor)]


def _is_outermost(call: Call) -> bool:
    return bool(call.flags & Flags.BACKWARD)


install = BackwardProbe
