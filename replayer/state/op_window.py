"""Op windows as dataflow graphs, and backward passes. They share a module as each holds the other.

An op window is a short part of the run in which every ATen op was recorded, with the ids of the
tensors that it read, wrote and returned. Linking each input to the op that returned it is not
enough, because views share a storage: after `y = x.view(-1); x.add_(1)`, the value of `y` depends
on an op that never mentions `y`. So an input has up to two sources, its producer and the last op
that wrote to its storage.

Edges stop at ops that update weights. Otherwise every value in the second step would depend,
through the optimizer, on everything in the first, and all parameters would seem to feed all losses.

This graph is not autograd's. It follows values through `detach` and `no_grad`, where autograd's
ends. `Use.attached` says where a gradient would flow too, and the difference between the two is how
`opgraph/` finds the line that broke the graph.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...traces.records import events, ops
from .batches import BatchUse
from .calls import Call, Failure, Location
from .clipping import Clipping
from .definitions import Mask, mask_of
from .ops import Op, Use, ancestors, descendants


class GradientUse(enum.IntEnum):
    """What the job's own code did with the gradients of a backward pass."""

    NONE = 0
    MEASURED = 1  # it computed only numbers, or may have read an activation's gradient
    USED = 2


@dataclass(eq=False)
class BackwardPass:
    """An outermost backward, with everything that was recorded inside it.

    `forwards` built graphs since the previous pass. `scaled` says whether a GradScaler scaled the
    loss, and is None if that is unknown. `stepped_by` maps each optimizer that stepped on any of
    the gradients to its first such step.
    """

    call: Call[events.Backward]
    forwards: list[Call[events.Forward]]
    window: "Window | None"
    scaled: bool | None = False
    loss: float | None = None
    is_loss_late: bool = False  # it was read from a device, without waiting
    roots: list[Use] = field(default_factory=list)
    graph: events.Graph | None = None
    saved: list[events.SavedTensor] = field(default_factory=list)
    non_finite: events.NonFiniteTensor | None = None
    suspects: list[events.GraphNode] = field(default_factory=list)  # of having made that
    batches: list[BatchUse] = field(default_factory=list)
    carried: events.CarriedNode | None = None
    written: Mask = 0
    cleared_at: float = math.inf  # the order of the event that dropped its gradients
    reduced: bool = False  # a collective ran inside it, or after it and before the next
    stepped_by: dict[int, Call[Any]] = field(default_factory=dict)


class Window:
    """The dataflow graph of one op window, built as its events arrive.

    A `full` window, from `--ops`, also holds the ops inside backward. `readers` maps each pass to
    the ops that later read its gradients. The window is `opaque` if a backward with unknown roots
    ran in it.
    """

    def __init__(self, opened: ops.WindowOpen) -> None:
        self.full, self.shows_waits = opened.full, opened.shows_waits
        self.waits_before: set[int] = set()  # the numbers of the ops that followed a `Wait`
        self.gradient_tensors: dict[BackwardPass, dict[int, ops.Tensor]] = {}  # by parameter
        self.closed_by = ""
        self.opaque = False
        self.ops: list[Op] = []
        self.passes: list[BackwardPass] = []
        self.readers: dict[BackwardPass, list[Op]] = {}
        self.tensors: dict[int, ops.Tensor] = {}
        self._producers: dict[int, Op] = {}
        self._writers: dict[tuple[str, int], list[Op]] = {}
        self._gradients: dict[tuple[str, int], BackwardPass] = {}
        self._freed: set[int] = set()
        self._running: dict[int, list[Op]] = {}  # by thread

    def use(self, tensor_id: int, autograd_state: int) -> Use:
        """Return a tensor's current sources, and whether it is attached."""
        tensor = self._tensor(tensor_id)
        producer = self._producers.get(tensor_id)
        makers = (producer, *self.writers(tensor)[-1:])
        sources = tuple(op for op in makers if op is not None and not op.updates_weights)
        if autograd_state == ops.HAS_HISTORY:
            # A custom Function runs its ops without a graph, and then gives their result one.
            attached = producer is None or any(
                source.reads_attached or not source.event.grad_enabled for source in sources
            )
        else:
            is_weight = _is_weight(tensor) or tensor.type_name == "DTensor"
            attached = autograd_state == ops.LEAF and is_weight
        return Use(tensor, autograd_state, sources, attached)

    def feeding(self) -> set[Op]:
        """Return the ops that any of the window's losses depend on."""
        return {op for backward in self.passes for op in behind(backward)}

    def writers(self, tensor: ops.Tensor) -> list[Op]:
        """Return the ops that wrote to this tensor's storage, oldest first."""
        return self._writers.get(memory_key(tensor), [])

    def begin_op(
        self, event: ops.Op, name: str, location: Location, call: Call[Any] | None, thread: int
    ) -> None:
        """Add an op, and link it to the sources of its inputs."""
        inputs = [self.use(*pair) for pair in event.inputs]
        namespace, _, rest = name.partition(".")
        op = Op(
            *(location.stack, location.step, location.order),
            number=len(self.ops),
            namespace=namespace,
            name=rest.partition(".")[0] or namespace,
            event=event,
            call=call,
            inputs=inputs,
            ancestry=0,
            reads_attached=any(use.attached for use in inputs),
            updates_weights=_updates_weights(event, call, inputs),
        )
        op.ancestry = op.parameters
        for parent in op.parents:
            op.ancestry |= parent.ancestry
            parent.consumers.append(op)
        for use in inputs:
            if (backward := self._gradients.get(memory_key(use.tensor))) is not None:
                self.readers[backward].append(op)
        for written in event.writes:
            self._writers.setdefault(memory_key(self._tensor(written)), []).append(op)
        self.ops.append(op)
        self._running.setdefault(thread, []).append(op)

    def record_collective(self, collective: events.Collective) -> None:
        """Attach a collective to the c10d op that issued it."""
        if self.ops and self.ops[-1].namespace == "c10d":
            self.ops[-1].collective = collective

    def end_op(self, result: ops.OpResult, thread: int) -> None:
        if running := self._running.get(thread):
            op = running.pop()
            op.value = result.value
            op.outputs = [self._tensor(output) for output in result.outputs]
            self._producers.update(dict.fromkeys(result.outputs, op))

    def fail_op(self, failure: Failure | None, thread: int) -> None:
        if running := self._running.get(thread):
            running.pop().failure = failure

    def on_write_sample(self, values: events.Values) -> None:
        """Store the digests that were taken around a write through `.data`."""
        for number, digest in zip(values.keys, values.digests, strict=False):
            if 0 <= number < len(self.ops):
                self.ops[number].digests[values.subject] = digest

    def on_gradient_tensors(self, named: ops.GradientTensors, backward: BackwardPass) -> None:
        """Record which tensors are the gradients that a pass wrote."""
        self.readers[backward], self.gradient_tensors[backward] = [], {}
        for parameter, tensor in named.gradients:
            if mask_of([parameter]) & backward.written:
                self._gradients[memory_key(self._tensor(tensor))] = backward
                self.gradient_tensors[backward][parameter] = self._tensor(tensor)

    def record_freed(self, freed: ops.Free) -> None:
        self._freed.update(freed.storages)

    def use_of_gradients(self, backward: BackwardPass, clipping: Clipping | None) -> GradientUse:
        """Classify what the job's own code did with the gradients of this pass."""
        readers = self.readers.get(backward, [])
        clips = clipping is not None and not clipping.only_measures
        own = [op for op in readers if not _is_housekeeping(op, clips)]
        zeroed = any(op.name.strip("_").endswith("zero") for op in readers)
        kept = (
            owner is backward and number not in self._freed
            for (_, number), owner in self._gradients.items()
        )
        if not zeroed and any(kept):  # the job still holds a gradient, and may use it later
            return GradientUse.USED
        if not own:
            return (
                GradientUse.MEASURED if self._reads_inner_gradients(backward) else GradientUse.NONE
            )
        after = [op for op in descendants(own) if not _is_housekeeping(op, clips=True)]
        is_kept = (t.shape and self.is_alive(t) for op in after for t in op.outputs)
        is_used = any(op.event.writes or op.namespace == "c10d" for op in after) or any(is_kept)
        return GradientUse.USED if is_used else GradientUse.MEASURED

    def readers_after(self, backward: BackwardPass) -> Iterator[tuple[Op, ops.Tensor]]:
        """Yield each op of the job's that may have read a result of this pass, and the tensor.

        A default window records no ops inside backward, so its results appear as new tensors that
        have no source.
        """
        earlier = (op for op in self.ops if op.order < backward.call.order)
        newest = max((t.id for op in earlier for t in op.outputs), default=-1)
        for op in self.ops:
            if op.order > backward.call.order and op.call is backward.call.parent:
                for use in op.inputs:
                    is_new = use.tensor.id > newest and not use.sources and not use.autograd_state
                    if is_new and memory_key(use.tensor) not in self._gradients:
                        yield op, use.tensor

    def _reads_inner_gradients(self, backward: BackwardPass) -> bool:
        """Whether the job may have read an activation's gradient, by a hook or `retain_grad`."""
        shapes = {
            tensor.shape for op in behind(backward) if op.reads_attached for tensor in op.outputs
        }
        forwards = (
            op for op in self.ops if op.order > backward.call.order and op.within(events.Forward)
        )
        end = next((op.order for op in forwards), math.inf)
        return any(op.order < end and t.shape in shapes for op, t in self.readers_after(backward))

    def is_alive(self, tensor: ops.Tensor) -> bool:
        return tensor.storage is not None and tensor.storage not in self._freed

    def failed_op(self, failure: Failure) -> Op | None:
        return next((op for op in reversed(self.ops) if op.failure is failure), None)

    def _tensor(self, tensor_id: int) -> ops.Tensor:
        """Return a tensor's description, or a blank one if that was lost."""
        return self.tensors.get(tensor_id) or ops.Tensor(tensor_id, None, 0, (), (), 0, "", "")


def behind(backward: BackwardPass) -> set[Op]:
    """Return the ops that the roots of this backward depend on."""
    return ancestors(source for root in backward.roots for source in root.sources)


def _is_weight(tensor: ops.Tensor) -> bool:
    """A parameter has no id yet while its layer is being built."""
    return tensor.parameter is not None or tensor.type_name.endswith("Parameter")


def _updates_weights(event: ops.Op, call: Call[Any] | None, inputs: list[Use]) -> bool:
    if not event.writes:
        return False
    if call is not None and isinstance(call.event, events.Step) and not event.grad_enabled:
        return True
    weights = {use.tensor.id for use in inputs if _is_weight(use.tensor)}
    return not weights.isdisjoint(event.writes)


def _is_housekeeping(op: Op, clips: bool) -> bool:
    """Whether an op reads a gradient only to clear, unscale or (with `clips`) clip it."""
    if clips and any(site.module == "torch.nn.utils.clip_grad" for site in op.stack):
        return True
    return bool(op.within(events.ZeroGrad) or op.within(events.ScalerCall)) or op.name == "zero_"


def memory_key(tensor: ops.Tensor) -> tuple[str, int]:
    """Return a key for a tensor's memory, which its views share."""
    return ("tensor", tensor.id) if tensor.storage is None else ("storage", tensor.storage)
