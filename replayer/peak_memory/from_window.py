"""Reads the lifetimes of storages from a process's op windows."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

from ...traces.format.reader import Stream
from ...traces.records import definitions, events, ops
from ..state.calls import CallStacks
from ..state.definitions import DefinitionTable
from .lifetimes import Block, Category, Lifetimes, Operation, Shape, Stage

_CALLS = frozenset(get_args(events.CallEvent))
_FORWARD, _BACKWARD, _OPTIMIZER, _LOOP = "forward", "backward", "optimizer", "loop"
_PHASES: dict[type, str] = {
    events.Forward: _FORWARD,
    events.Backward: _BACKWARD,
    events.Step: _OPTIMIZER,
    events.Clip: _OPTIMIZER,
}
_ROLES = {events.WEIGHT: Category.PARAMETERS, events.STATE: Category.OPTIMIZER_STATE}


def read_windows(stream: Stream) -> Iterator[Lifetimes]:
    """Yield the storage lifetimes of each op window in a stream.

    Windows come one at a time, so that a long run needs no more memory than its largest window.
    """
    table, calls = DefinitionTable(stream.definitions()), CallStacks()
    input_shapes: set[Shape] = set()
    window: _WindowReader | None = None
    step, compiled = 0, False
    for _, event in stream.events():
        if window is not None and isinstance(event, ops.WindowOpen | ops.WindowClose | events.Gap):
            yield window.close(
                event.reason if isinstance(event, ops.WindowClose) else "a gap", compiled
            )
            window = None
        if type(event) in _CALLS:
            calls.begin(event, (), step, 0)
        elif isinstance(event, events.Return | events.Raise):
            calls.end()
        elif isinstance(event, events.Thread):
            calls.thread = event.id
        elif isinstance(event, events.Gap):
            calls.reset()
        elif isinstance(event, events.StepEnd):
            step = event.step
        elif isinstance(event, events.Compiled):
            compiled = True
        elif isinstance(event, events.InputShapes):
            input_shapes.update(event.shapes)
        elif isinstance(event, ops.WindowOpen):
            window = _WindowReader(
                Lifetimes(event.full, input_shapes=input_shapes), table, calls, step
            )
        if window is not None:
            window.on_event(event)
    if window is not None:
        yield window.close("the end of the trace", compiled)


class _WindowReader:
    """Builds the `Lifetimes` of one window, and gives each storage a category.

    A tensor is described just before the event that first mentions it. If that event is an op's
    result, the op allocated the storage. If it is an op's input, the storage is older, and its
    category and age are inferred from that first reader.
    """

    def __init__(
        self, lifetimes: Lifetimes, table: DefinitionTable, calls: CallStacks, step: int
    ) -> None:
        self._lifetimes = lifetimes
        self._definitions = table
        self._calls = calls
        self._step = step
        self._tensors: dict[int, ops.Tensor] = {}
        self._blocks: dict[int, Block] = {}  # by storage
        self._running: dict[int, list[Operation]] = {}  # by thread
        self._unplaced: list[Block] = []  # described, but not yet read or returned
        self._unseen_gradients: list[Block] = []
        self._first_read_late: list[Block] = []  # first read by a backward or an optimizer
        self._allocated_in_step: dict[
            Block, Block | None
        ] = {}  # what a step allocated, to its source
        self._forwards = 0
        self._last_batch: tuple[int, int] | None = None  # the tick and stack of the last batch
        self._handlers: dict[type, Callable[[Any], None]] = {
            ops.Tensor: self._describe,
            ops.Op: self._begin_op,
            ops.OpResult: self._end_op,
            ops.OpFailure: self._fail_op,
            ops.Free: self._free,
            ops.GradientTensors: self._on_gradient_tensors,
            events.LiveStorage: self._on_live_storage,
            events.Forward: self._begin_forward,
            events.Backward: self._begin_backward,
            events.Batch: self._begin_batch,
            events.StepEnd: self._end_step,
        }
        lifetimes.stages.append(Stage(0, step, _LOOP))

    def on_event(self, event: object) -> None:
        self._lifetimes.ticks += 1
        if (handler := self._handlers.get(type(event))) is not None:
            handler(event)

    def close(self, reason: str, compiled: bool) -> Lifetimes:
        """Settle the remaining categories, and return the finished lifetimes."""
        lifetimes = self._lifetimes
        lifetimes.closed_by, lifetimes.compiled = reason, compiled
        self._place_gradients()
        self._settle_step()
        for block in self._first_read_late:
            # Optimizer state and DDP's buckets were there all along.
            if block.freed_at is None and block.category is not Category.GRADIENTS:
                block.allocated_at = 0
        paths = {
            parameter: path
            for layout in self._definitions.all(definitions.Layout)
            for parameter, path in zip(layout.parameters, layout.paths, strict=False)
        }
        for block in lifetimes.blocks:
            if block.parameter is not None:
                block.module = paths.get(block.parameter, "").rpartition(".")[0]
                if parameter := self._definitions.get(definitions.Parameter, block.parameter):
                    block.stack = self._definitions.stack(parameter.stack) or block.stack
        return lifetimes

    def _phase(self, grad_enabled: bool) -> str:
        """Return the phase of training that an op belongs to.

        A step's closure counts as the loop.
        """
        call = self._calls.innermost
        if call is not None and call.enclosing(events.Backward):
            return _BACKWARD
        while call is not None and type(call.event) not in _PHASES:
            call = call.parent
        if call is None or (grad_enabled and getattr(call.event, "closure", False)):
            return _LOOP
        return _PHASES[type(call.event)]

    def _add(self, block: Block) -> None:
        self._lifetimes.blocks.append(block)
        if block.storage is not None:
            self._blocks[block.storage] = block

    def _block_of(self, tensor: ops.Tensor | None) -> Block | None:
        return self._blocks.get(tensor.storage) if tensor and tensor.storage is not None else None

    def _on_live_storage(self, held: events.LiveStorage) -> None:
        """Add a storage from the inventory of what was alive as the window opened."""
        self._lifetimes.has_inventory = True
        if held.storage not in self._blocks:
            category = _ROLES.get(held.role, Category.OTHER)
            block = Block(held.storage, held.size, held.device, held.shape, category)
            block.parameter = held.parameter
            self._add(block)

    def _describe(self, tensor: ops.Tensor) -> None:
        """Record a tensor, and start a block if its storage is new or has been resized."""
        self._tensors[tensor.id] = tensor
        if tensor.storage is None:
            self._lifetimes.has_wrappers = True
            return
        block, tick = self._blocks.get(tensor.storage), self._lifetimes.ticks
        if block is None or block.size != tensor.storage_size:
            category = Category.OTHER
            if block is not None:  # it was resized
                block.freed_at, category = tick, block.category
            is_new = block is None
            block = Block(
                tensor.storage, tensor.storage_size, tensor.device, tensor.shape, category
            )
            block.allocated_at = tick
            self._add(block)
            if not is_new:
                return
            self._unplaced.append(block)
        if tensor.parameter is not None or tensor.type_name.endswith("Parameter"):
            block.category, block.parameter = Category.PARAMETERS, tensor.parameter

    def _begin_op(self, event: ops.Op) -> None:
        lifetimes, phase = self._lifetimes, self._phase(event.grad_enabled)
        operator = self._definitions.get(definitions.Operator, event.operator)
        name = operator.name.partition(".")[2].partition(".")[0] if operator else ""
        op = Operation(
            name or "unknown",
            event,
            self._definitions.stack(event.stack),
            self._step,
            phase,
            self._forwards if phase == _FORWARD else 0,
            lifetimes.ticks,
            [self._tensors[id] for id, _ in event.inputs if id in self._tensors],
        )
        lifetimes.operations.append(op)
        self._running.setdefault(self._calls.thread, []).append(op)
        if lifetimes.stages[-1][1:] != (self._step, phase):
            lifetimes.stages.append(Stage(lifetimes.ticks, self._step, phase))
        self._place_gradients()
        for block in self._pop_unplaced():
            self._place_unseen(block, op)
        if phase in (_FORWARD, _LOOP):
            self._settle_step()
            for held in filter(None, map(self._block_of, op.inputs)):
                if held.category is Category.OTHER:
                    held.category, held.stack = Category.INPUTS, op.stack

    def _place_unseen(self, block: Block, reader: Operation) -> None:
        """Categorize a block that no recorded op allocated, by the op that first reads it."""
        if block.category is Category.PARAMETERS:
            block.allocated_at = 0
        elif reader.phase in (_BACKWARD, _OPTIMIZER):
            if reader.phase == _OPTIMIZER:
                block.category = Category.OPTIMIZER_STATE
            if not reader.name.startswith("lift_fresh"):  # `torch.tensor` has just made it
                self._first_read_late.append(block)
        else:
            block.category, block.stack = Category.INPUTS, reader.stack
            if self._last_batch is not None and not reader.name.startswith("lift_fresh"):
                block.allocated_at, block.stack = (
                    self._last_batch[0],
                    self._definitions.stack(self._last_batch[1]),
                )

    def _end_op(self, result: ops.OpResult) -> None:
        if not (running := self._running.get(self._calls.thread)):
            return
        op = running.pop()
        op.tick = self._lifetimes.ticks
        op.outputs = [self._tensors[id] for id in result.outputs if id in self._tensors]
        for block in self._pop_unplaced():
            block.from_op, block.allocated_at = True, op.tick
            block.module, block.stack = op.event.module, op.stack
            if op.phase == _BACKWARD:
                block.category = Category.BACKWARD
            elif op.phase == _OPTIMIZER:
                block.category = Category.OPTIMIZER
                self._allocated_in_step[block] = (
                    self._block_of(op.inputs[0]) if len(op.inputs) == 1 else None
                )
            elif op.phase == _FORWARD or any(
                autograd_state for _, autograd_state in op.event.inputs
            ):
                block.category = Category.ACTIVATIONS
            else:
                block.category = Category.INPUTS

    def _pop_unplaced(self) -> list[Block]:
        blocks, self._unplaced = self._unplaced, []
        return blocks

    def _fail_op(self, failure: ops.OpFailure) -> None:
        self._lifetimes.failed = True
        if running := self._running.get(self._calls.thread):
            running.pop()

    def _free(self, freed: ops.Free) -> None:
        for storage in freed.storages:
            if (block := self._blocks.pop(storage, None)) is not None:
                block.freed_at = self._lifetimes.ticks

    def _on_gradient_tensors(self, named: ops.GradientTensors) -> None:
        unplaced = set(self._pop_unplaced())
        for parameter, tensor in named.gradients:
            if (block := self._block_of(self._tensors.get(tensor))) is None:
                continue
            block.category, block.parameter = Category.GRADIENTS, parameter
            if block in unplaced and self._lifetimes.has_backward:
                self._unseen_gradients.append(block)
            elif block in unplaced:
                block.allocated_at = 0

    def _place_gradients(self) -> None:
        """Set when the gradients of a backward whose ops were not recorded were allocated.

        What that backward freed is recorded late. The gradients are placed after those frees, or
        they would seem to be alive together with all the activations.
        """
        for block in self._unseen_gradients:
            block.allocated_at = self._lifetimes.ticks if block.freed_at is None else block.freed_at
        self._unseen_gradients.clear()

    def _begin_forward(self, call: events.Forward) -> None:
        self._forwards += 1

    def _begin_backward(self, call: events.Backward) -> None:
        self._lifetimes.has_backward = True

    def _begin_batch(self, call: events.Batch) -> None:
        self._last_batch = (self._lifetimes.ticks, call.stack)
        if loader := self._definitions.get(definitions.Loader, call.loader):
            self._lifetimes.loader_batch_size = (
                self._lifetimes.loader_batch_size or loader.batch_size
            )

    def _end_step(self, event: events.StepEnd) -> None:
        self._step = event.step
        self._lifetimes.updates += 1

    def _settle_step(self) -> None:
        """Reclassify what a step allocated, and has not freed by now, as optimizer state."""
        for block, origin in self._allocated_in_step.items():
            if block.freed_at is None and not self._lifetimes.failed:
                block.category = Category.OPTIMIZER_STATE
                block.parameter = origin.parameter if origin else None
        self._allocated_in_step.clear()
