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
    """One at a time, so that a long run needs no more memory than its largest window."""
    catalog, calls = DefinitionTable(stream.definitions()), CallStacks()
    input_shapes: set[Shape] = set()
    window: _Window | None = None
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
            calls.forget()
        elif isinstance(event, events.StepEnd):
            step = event.step
        elif isinstance(event, events.Compiled):
            compiled = True
        elif isinstance(event, events.InputShapes):
            input_shapes.update(event.shapes)
        elif isinstance(event, ops.WindowOpen):
            window = _Window(Lifetimes(event.full, input_shapes=input_shapes), catalog, calls, step)
        if window is not None:
            window.take(event)
    if window is not None:
        yield window.close("the end of the trace", compiled)


class _Window:
    def __init__(
        self, found: Lifetimes, catalog: DefinitionTable, calls: CallStacks, step: int
    ) -> None:
        self._found = found
        self._catalog = catalog
        self._calls = calls
        self._step = step
        self._tensors: dict[int, ops.Tensor] = {}
        self._blocks: dict[int, Block] = {}  # by storage
        self._running: dict[int, list[Operation]] = {}  # by thread
        self._unplaced: list[Block] = []  # described, and not yet read or returned by an op
        self._unseen_gradients: list[Block] = []
        self._met_late: list[Block] = []  # first read by a backward or an optimizer
        self._in_step: dict[Block, Block | None] = {}  # to what each was made from
        self._forwards = 0
        self._loaded: tuple[int, int] | None = None  # the tick and stack of the last batch
        self._handlers: dict[type, Callable[[Any], None]] = {
            ops.Tensor: self._describe,
            ops.Op: self._begin_op,
            ops.OpResult: self._end_op,
            ops.OpFailure: self._fail_op,
            ops.Free: self._free,
            ops.GradientTensors: self._name_gradients,
            events.LiveStorage: self._take_held,
            events.Forward: self._begin_forward,
            events.Backward: self._begin_backward,
            events.Batch: self._begin_batch,
            events.StepEnd: self._end_step,
        }
        found.stages.append(Stage(0, step, _LOOP))

    def take(self, event: object) -> None:
        self._found.ticks += 1
        if (handler := self._handlers.get(type(event))) is not None:
            handler(event)

    def close(self, reason: str, compiled: bool) -> Lifetimes:
        found = self._found
        found.closed_by, found.compiled = reason, compiled
        self._place_gradients()
        self._settle_step()
        for block in self._met_late:
            # Optimizer state and DDP's buckets were there all along.
            if block.died is None and block.category is not Category.GRADIENTS:
                block.born = 0
        paths = {
            parameter: path
            for layout in self._catalog.all(definitions.Layout)
            for parameter, path in zip(layout.parameters, layout.paths, strict=False)
        }
        for block in found.blocks:
            if block.parameter is not None:
                block.module = paths.get(block.parameter, "").rpartition(".")[0]
                if parameter := self._catalog.get(definitions.Parameter, block.parameter):
                    block.stack = self._catalog.stack(parameter.stack) or block.stack
        return found

    def _phase(self, grad_enabled: bool) -> str:
        call = self._calls.innermost
        if call is not None and call.enclosing(events.Backward):
            return _BACKWARD
        while call is not None and type(call.event) not in _PHASES:
            call = call.parent
        if call is None or (grad_enabled and getattr(call.event, "closure", False)):
            return _LOOP
        return _PHASES[type(call.event)]

    def _add(self, block: Block) -> None:
        self._found.blocks.append(block)
        if block.storage is not None:
            self._blocks[block.storage] = block

    def _block_of(self, tensor: ops.Tensor | None) -> Block | None:
        return self._blocks.get(tensor.storage) if tensor and tensor.storage is not None else None

    def _take_held(self, held: events.LiveStorage) -> None:
        self._found.has_inventory = True
        if held.storage not in self._blocks:
            category = _ROLES.get(held.role, Category.OTHER)
            block = Block(held.storage, held.size, held.device, held.shape, category)
            block.parameter = held.parameter
            self._add(block)

    def _describe(self, tensor: ops.Tensor) -> None:
        self._tensors[tensor.id] = tensor
        if tensor.storage is None:
            self._found.has_wrappers = True
            return
        block, tick = self._blocks.get(tensor.storage), self._found.ticks
        if block is None or block.size != tensor.storage_size:
            category = Category.OTHER
            if block is not None:  # it was resized
                block.died, category = tick, block.category
            is_new = block is None
            block = Block(
                tensor.storage, tensor.storage_size, tensor.device, tensor.shape, category
            )
            block.born = tick
            self._add(block)
            if not is_new:
                return
            self._unplaced.append(block)
        if tensor.parameter is not None or tensor.type_name.endswith("Parameter"):
            block.category, block.parameter = Category.PARAMETERS, tensor.parameter

    def _begin_op(self, event: ops.Op) -> None:
        found, phase = self._found, self._phase(event.grad_enabled)
        operator = self._catalog.get(definitions.Operator, event.operator)
        name = operator.name.partition(".")[2].partition(".")[0] if operator else ""
        op = Operation(
            name or "unknown",
            event,
            self._catalog.stack(event.stack),
            self._step,
            phase,
            self._forwards if phase == _FORWARD else 0,
            found.ticks,
            [self._tensors[id] for id, _ in event.inputs if id in self._tensors],
        )
        found.operations.append(op)
        self._running.setdefault(self._calls.thread, []).append(op)
        if found.stages[-1][1:] != (self._step, phase):
            found.stages.append(Stage(found.ticks, self._step, phase))
        self._place_gradients()
        for block in self._take_unplaced():
            self._place_unseen(block, op)
        if phase in (_FORWARD, _LOOP):
            self._settle_step()
            for held in filter(None, map(self._block_of, op.inputs)):
                if held.category is Category.OTHER:
                    held.category, held.stack = Category.INPUTS, op.stack

    def _place_unseen(self, block: Block, reader: Operation) -> None:
        """No recorded op made it, so its first reader has to tell where it came from."""
        if block.category is Category.PARAMETERS:
            block.born = 0
        elif reader.phase in (_BACKWARD, _OPTIMIZER):
            if reader.phase == _OPTIMIZER:
                block.category = Category.OPTIMIZER_STATE
            if not reader.name.startswith("lift_fresh"):  # `torch.tensor`, just now
                self._met_late.append(block)
        else:
            block.category, block.stack = Category.INPUTS, reader.stack
            if self._loaded is not None and not reader.name.startswith("lift_fresh"):
                block.born, block.stack = self._loaded[0], self._catalog.stack(self._loaded[1])

    def _end_op(self, result: ops.OpResult) -> None:
        if not (running := self._running.get(self._calls.thread)):
            return
        op = running.pop()
        op.tick = self._found.ticks
        op.outputs = [self._tensors[id] for id in result.outputs if id in self._tensors]
        for block in self._take_unplaced():
            block.made, block.born = True, op.tick
            block.module, block.stack = op.event.module, op.stack
            if op.phase == _BACKWARD:
                block.category = Category.BACKWARD
            elif op.phase == _OPTIMIZER:
                block.category = Category.OPTIMIZER
                self._in_step[block] = self._block_of(op.inputs[0]) if len(op.inputs) == 1 else None
            elif op.phase == _FORWARD or any(standing for _, standing in op.event.inputs):
                block.category = Category.ACTIVATIONS
            else:
                block.category = Category.INPUTS

    def _take_unplaced(self) -> list[Block]:
        blocks, self._unplaced = self._unplaced, []
        return blocks

    def _fail_op(self, failure: ops.OpFailure) -> None:
        self._found.failed = True
        if running := self._running.get(self._calls.thread):
            running.pop()

    def _free(self, freed: ops.Free) -> None:
        for storage in freed.storages:
            if (block := self._blocks.pop(storage, None)) is not None:
                block.died = self._found.ticks

    def _name_gradients(self, named: ops.GradientTensors) -> None:
        unplaced = set(self._take_unplaced())
        for parameter, tensor in named.gradients:
            if (block := self._block_of(self._tensors.get(tensor))) is None:
                continue
            block.category, block.parameter = Category.GRADIENTS, parameter
            if block in unplaced and self._found.has_backward:
                self._unseen_gradients.append(block)
            elif block in unplaced:
                block.born = 0

    def _place_gradients(self) -> None:
        """What an unrecorded backward freed is written late, and its gradients come after that."""
        for block in self._unseen_gradients:
            block.born = self._found.ticks if block.died is None else block.died
        self._unseen_gradients.clear()

    def _begin_forward(self, call: events.Forward) -> None:
        self._forwards += 1

    def _begin_backward(self, call: events.Backward) -> None:
        self._found.has_backward = True

    def _begin_batch(self, call: events.Batch) -> None:
        self._loaded = (self._found.ticks, call.stack)
        if loader := self._catalog.get(definitions.Loader, call.loader):
            self._found.loader_batch_size = self._found.loader_batch_size or loader.batch_size

    def _end_step(self, event: events.StepEnd) -> None:
        self._step = event.step
        self._found.updates += 1

    def _settle_step(self) -> None:
        """What an optimizer made and has not freed by now is its state."""
        for block, origin in self._in_step.items():
            if block.died is None and not self._found.failed:
                block.category = Category.OPTIMIZER_STATE
                block.parameter = origin.parameter if origin else None
        self._in_step.clear()
