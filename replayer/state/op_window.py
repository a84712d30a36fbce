"""Op windows as dataflow graphs, and backward passes. Each refers to the other."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...traces.records import events, ops
from .calls import Call, Failure, Location
from .clipping import Clipping
from .definitions import Mask, mask_of
from .ops import Op, Use, ancestors, descendants


class GradientUse(enum.IntEnum):
    NONE = 0
    MEASURED = 1  # only numbers came of it, or an activation's gradient may have been read
    USED = 2


@dataclass(eq=False)
class BackwardPass:
    """An outermost backward, with all that was recorded inside it.

    `forwards` built graphs since the previous pass. `scaled` is None where that cannot be told, and
    `served` holds the optimizers that stepped on any part of what it wrote.
    """

    call: Call[events.Backward]
    forwards: list[Call[events.Forward]]
    window: "Window | None"
    scaled: bool | None = False
    loss: float | None = None
    roots: list[Use] = field(default_factory=list)
    graph: events.Graph | None = None
    saved: list[events.SavedTensor] = field(default_factory=list)
    carried: events.CarriedNode | None = None
    written: Mask = 0
    reduced: bool = False  # a collective ran inside it, or after it and before the next
    stepped_by: dict[int, Call[Any]] = field(default_factory=dict)


class Window:
    """`readers` holds, for each pass, the ops that then read the gradients it left.

    The window is `opaque` if a backward ran in it whose roots are not known.
    """

    def __init__(self, opened: ops.WindowOpen) -> None:
        self.full = opened.full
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

    def use(self, tensor_id: int, standing: int) -> Use:
        tensor = self._tensor(tensor_id)
        producer = self._producers.get(tensor_id)
        makers = (producer, *self.writers(tensor)[-1:])
        sources = tuple(op for op in makers if op is not None and not op.updates_weights)
        if standing == ops.HAS_HISTORY:
            # A custom Function runs its ops without a graph, and then gives their result one.
            attached = producer is None or any(
                source.reads_attached or not source.event.grad_enabled for source in sources
            )
        else:
            is_weight = tensor.parameter is not None or tensor.type_name.endswith("Parameter")
            attached = standing == ops.LEAF and (is_weight or tensor.type_name == "DTensor")
        return Use(tensor, standing, sources, attached)

    def feeding(self) -> set[Op]:
        """The ops that went into any of its backward passes."""
        return {op for backward in self.passes for op in behind(backward)}

    def writers(self, tensor: ops.Tensor) -> list[Op]:
        return self._writers.get(_memory(tensor), [])

    def begin_op(
        self, event: ops.Op, name: str, moment: Location, call: Call[Any] | None, thread: int
    ) -> None:
        inputs = [self.use(*pair) for pair in event.inputs]
        namespace, _, rest = name.partition(".")
        op = Op(
            *(moment.stack, moment.step, moment.order),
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
            if (backward := self._gradients.get(_memory(use.tensor))) is not None:
                self.readers[backward].append(op)
        for written in event.writes:
            self._writers.setdefault(_memory(self._tensor(written)), []).append(op)
        self.ops.append(op)
        self._running.setdefault(thread, []).append(op)

    def note_collective(self, collective: events.Collective) -> None:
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

    def take_write_sample(self, values: events.Values) -> None:
        for number, digest in zip(values.keys, values.digests, strict=False):
            if 0 <= number < len(self.ops):
                self.ops[number].digests[values.subject] = digest

    def name_gradients(self, named: ops.GradientTensors, backward: BackwardPass) -> None:
        self.readers[backward] = []
        for parameter, tensor in named.gradients:
            if mask_of([parameter]) & backward.written:
                self._gradients[_memory(self._tensor(tensor))] = backward

    def note_freed(self, freed: ops.Free) -> None:
        self._freed.update(freed.storages)

    def use_of_gradients(self, backward: BackwardPass, clipping: Clipping | None) -> GradientUse:
        """What the job's own code took from what this pass left."""
        readers = self.readers.get(backward, [])
        clips = clipping is not None and not clipping.only_measures
        own = [op for op in readers if not _is_routine(op, clips)]
        zeroed = any(op.name.strip("_").endswith("zero") for op in readers)
        kept = (
            owner is backward and number not in self._freed
            for (_, number), owner in self._gradients.items()
        )
        if not zeroed and any(kept):
            return GradientUse.USED
        if not own:
            return (
                GradientUse.MEASURED if self._reads_inner_gradients(backward) else GradientUse.NONE
            )
        after = [op for op in descendants(own) if not _is_routine(op, clips=True)]
        is_kept = (t.shape and self.is_alive(t) for op in after for t in op.outputs)
        is_used = any(op.event.writes or op.namespace == "c10d" for op in after) or any(is_kept)
        return GradientUse.USED if is_used else GradientUse.MEASURED

    def readers_after(self, backward: BackwardPass) -> Iterator[tuple[Op, ops.Tensor]]:
        """The job's own ops that read a tensor from nowhere, which this pass may have made."""
        earlier = (op for op in self.ops if op.order < backward.call.order)
        newest = max((t.id for op in earlier for t in op.outputs), default=-1)
        for op in self.ops:
            if op.order > backward.call.order and op.call is backward.call.parent:
                for use in op.inputs:
                    is_new = use.tensor.id > newest and not use.sources and not use.autograd_state
                    if is_new and _memory(use.tensor) not in self._gradients:
                        yield op, use.tensor

    def _reads_inner_gradients(self, backward: BackwardPass) -> bool:
        """Those of activations, which a hook or `retain_grad` hands over."""
        shapes = {
            tensor.shape for op in behind(backward) if op.reads_attached for tensor in op.outputs
        }
        forwards = (
            op for op in self.ops if op.order > backward.call.order and op.within(events.Forward)
        )
        end = next((op.order for op in forwards), math.inf)
        return any(op.order < end and t.shape in shapes for op, t in self.readers_after(backward))

    def reductions_of(self, backward: BackwardPass) -> list[events.Collective]:
        """The all-reduces of what this pass left, before any step used it."""
        readers = [op for op in self.readers.get(backward, []) if not op.within(events.Step)]
        reached = (op for op in descendants(readers) if op.step == backward.call.step)
        return [
            op.collective for op in reached if op.collective and op.name.startswith("allreduce")
        ]

    def is_alive(self, tensor: ops.Tensor) -> bool:
        return tensor.storage is not None and tensor.storage not in self._freed

    def failed_op(self, failure: Failure) -> Op | None:
        return next((op for op in reversed(self.ops) if op.failure is failure), None)

    def _tensor(self, tensor_id: int) -> ops.Tensor:
        return self.tensors.get(tensor_id) or ops.Tensor(tensor_id, None, 0, (), (), 0, "", "")


def behind(backward: BackwardPass) -> set[Op]:
    """The ops that went into it."""
    return ancestors(source for root in backward.roots for source in root.sources)


def _updates_weights(event: ops.Op, call: Call[Any] | None, inputs: list[Use]) -> bool:
    if not event.writes:
        return False
    if call is not None and isinstance(call.event, events.Step) and not event.grad_enabled:
        return True
    weights = {use.tensor.id for use in inputs if use.tensor.parameter is not None}
    return not weights.isdisjoint(event.writes)


def _is_routine(op: Op, clips: bool) -> bool:
    """Whether it reads a gradient only to clear, unscale or clip it."""
    if clips and any(site.module == "torch.nn.utils.clip_grad" for site in op.stack):
        return True
    return bool(op.within(events.ZeroGrad) or op.within(events.ScalerCall)) or op.name == "zero_"


def _memory(tensor: ops.Tensor) -> tuple[str, int]:
    return ("tensor", tensor.id) if tensor.storage is None else ("storage", tensor.storage)
