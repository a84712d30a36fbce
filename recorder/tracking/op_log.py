"""Writes the ops of one op window.

The observer cannot see every `alias` and `detach`. When an unknown tensor turns out to cover the
very memory of a known one, the op that must have made it is written then, just before its first
use. Nor can it see autograd copy a tensor that an op overwrites, so a full window writes that copy
after the op.
"""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ...traces.records import definitions, events, ops
from ..core.event_writer import EventWriter
from ..core.guard import Recorder
from ..torch_compat import next_sequence
from . import safe_inspect
from .autograd_sequence import AutogradSequence
from .live_storages import AllocationTracker
from .model_registry import ModelRegistry
from .model_structure import has_no_parameters
from .parameters import Parameters
from .tensor_reader import TensorReader
from .tensor_table import TensorTable

# At most this many writes through `.data` in a window have their tensor sampled before and after.
_MAX_SAMPLED_WRITES = 128

# One op makes a node or two, and a composite that ran outside the window a few dozen.
_MAX_NODES_OF_AN_OP = 64

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_WRITING_COLLECTIVES = ("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "recv_")


class OperatorInfo(NamedTuple):
    id: int
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes
    detaches: bool
    is_view: bool


class OperatorTable:
    """Defines each operator once, for all windows."""

    def __init__(self, writer: EventWriter, schema_of: Callable[[str], Any]) -> None:
        self._writer = writer
        self._schema_of = schema_of
        self._known: dict[str, OperatorInfo] = {}

    def describe(self, name: str) -> OperatorInfo:
        """Describe the operator with a qualified name, such as `aten::add.Tensor`."""
        if (known := self._known.get(name)) is None:
            schema = self._schema_of(name)
            aliases = [a.alias_info for a in schema.arguments if a.alias_info is not None]
            known = self._known[name] = OperatorInfo(
                self._writer.new_id(),
                tuple(_written_arguments(schema)),
                detaches=name == "aten::detach",
                is_view=bool(aliases) and not any(alias.is_write for alias in aliases),
            )
            dotted = name.replace("::", ".") + ("" if "." in name else ".default")
            self._writer.define(definitions.Operator(known.id, dotted))
        return known


class OpServices(NamedTuple):
    """What an `OpLog` uses that outlives its window."""

    recorder: Recorder
    models: ModelRegistry
    sequences: AutogradSequence
    tensor_reader: TensorReader
    operators: OperatorTable
    allocations: AllocationTracker
    window: "CurrentWindow"


class RunningOp(NamedTuple):
    """What `OpLog.begin` passes on to `OpLog.end`."""

    number: int
    stack: int
    operator: OperatorInfo
    inputs: list[tuple[int, int]]
    sampled: torch.Tensor | None
    reads_graph: bool


class CurrentWindow:
    """The log of the open op window, if there is one, for the probes that add to it.

    `module_call` is the code of the patched `Module.__call__`, whose frames say which modules an op
    runs in.
    """

    def __init__(self) -> None:
        self.log: OpLog | None = None
        self.module_call: CodeType | None = None

    def modules(self) -> Iterator[torch.nn.Module]:
        """Yield the modules that this thread is calling, innermost first."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is self.module_call:
                yield frame.f_locals["self"]
            frame = frame.f_back


class OpLog:
    """The state of an open window. Its ops are numbered from 0."""

    def __init__(self, services: OpServices, is_full: bool) -> None:
        self.is_full = is_full
        self._services = services
        self._writer = services.recorder.writer
        self.tensors = TensorTable(self._writer, services.models, services.allocations)
        self.count = 0
        self.places: dict[int, tuple[int, str]] = {}  # each op's stack and innermost module
        self.node_ops: dict[int, int] = {}  # a node's sequence number to the op that made it
        self.hidden_writes: set[int] = set()  # storages written through a detached alias
        self._autograd_states: dict[int, int] = {}  # of each tensor, when it was last seen
        self._detached: set[int] = set()
        self._sampled_writes = 0
        self._sequence = next_sequence()

    def resume(self) -> None:
        """Skip the autograd nodes made while the window was paused."""
        self._sequence = next_sequence()

    def begin(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RunningOp:
        """Write an op and its inputs before it runs, so that it is recorded even if it crashes."""
        recorder = self._services.recorder
        operator = self._services.operators.describe(name)
        self.tensors.write_frees()
        inputs: list[tuple[int, int]] = []
        arguments = tuple([encode_argument(value, self.use, inputs) for value in args])
        keywords = tuple(
            [(key, encode_argument(value, self.use, inputs)) for key, value in kwargs.items()]
        )
        stack, number = recorder.stacks.current_stack(), self.count
        self.count += 1
        self._attribute_new_nodes(number, stack)
        writes: tuple[int, ...] = ()
        sampled = None
        for position, key in operator.written:
            encoded = arguments[position] if position < len(args) else dict(keywords).get(key)
            writes += tuple(_tensor_ids(encoded))
        module, layer = self._module_paths()
        self.places[number] = (stack, layer or module)
        grad_enabled = torch.is_grad_enabled()
        self._writer.emit(
            ops.Op(
                *(stack, operator.id, module, grad_enabled, arguments, keywords),
                *(tuple(inputs), writes),
                layer=layer,
            )
        )
        if len(writes) == 1 and writes[0] in self._detached:
            given = zip(tensors_of([*args, *kwargs.values()]), inputs, strict=True)
            written = next(tensor for tensor, (tensor_id, _) in given if tensor_id == writes[0])
            sampled = self._sample_hidden_write(number, written)
        reads_graph = any(autograd_state == ops.HAS_HISTORY for _, autograd_state in inputs)
        return RunningOp(number, stack, operator, inputs, sampled, reads_graph)

    def end(self, op: RunningOp, result: Any) -> None:
        self._attribute_new_nodes(op.number, op.stack)
        in_place = bool(op.operator.written)
        storages = self.tensors.storage_count
        tensors = list(tensors_of(result))
        outputs = tuple([self.tensors.id(tensor, new=not in_place) for tensor in tensors])
        self._autograd_states.update(zip(outputs, map(autograd_state_of, tensors), strict=True))
        if self._services.allocations.watching and self.tensors.storage_count > storages:
            made = [t for t in tensors if (self.tensors.storage_id(t) or 0) >= storages]
            self._services.allocations.record(op.stack, made)
        views_detached = op.operator.is_view and op.inputs and op.inputs[0][0] in self._detached
        if op.operator.detaches or views_detached:
            self._detached.update(outputs)
        value = result if op.reads_graph and type(result) is float else None
        self._writer.emit(ops.OpResult(outputs, value))
        if self.is_full and in_place and op.reads_graph and len(tensors) == 1:
            self._write_saved_copy(tensors[0])
        if op.sampled is not None:
            self._services.tensor_reader.values(
                events.AFTER_WRITE, [(op.number, op.sampled)], [op.number]
            )

    def fail(self, error: BaseException) -> None:
        self._writer.emit(ops.OpFailure(self._services.recorder.failures.record(error)))

    def record_gradient_ids(self, parameters: Parameters) -> None:
        """Record which tensor is the gradient of which parameter."""
        gradients = {
            p: self.tensors.id(t.grad) for p, t in parameters.pairs() if t.grad is not None
        }
        if gradients:
            self._writer.emit(ops.GradientTensors(tuple(gradients.items())))

    def use(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Return a tensor's id, and whether it needs no gradient, is a leaf, or has a history."""
        (tensor_id, twin), autograd_state = self.tensors.find(tensor), autograd_state_of(tensor)
        if twin is not None and not safe_inspect.is_a(tensor, torch.nn.Parameter):
            self._write_unseen_alias(twin, tensor_id, autograd_state)
        self._autograd_states[tensor_id] = autograd_state
        return tensor_id, autograd_state

    def _attribute_new_nodes(self, number: int, stack: int) -> None:
        """Attribute the autograd nodes made since the last call to op `number`.

        A custom Function's node is made before its first op, and any other inside its op.
        """
        sequence = next_sequence()
        if 0 < sequence - self._sequence <= _MAX_NODES_OF_AN_OP:
            for made in range(self._sequence, sequence):
                self.node_ops[made] = number
                self._services.sequences.record_op(made, stack)
        self._sequence = sequence

    def _sample_hidden_write(self, number: int, tensor: torch.Tensor) -> torch.Tensor | None:
        """Sample a tensor that is about to be written through `.data`, and return it.

        Such a write escapes autograd's version check, so only samples from before and after show
        whether it changed anything. Return None if it is not sampled.
        """
        if self._sampled_writes >= _MAX_SAMPLED_WRITES or self._is_optimizers_write():
            return None
        if (storage := self.tensors.storage_id(tensor)) is not None:
            self.hidden_writes.add(storage)
        self._sampled_writes += 1
        self._services.tensor_reader.values(events.BEFORE_WRITE, [(number, tensor)], [number])
        return tensor

    def _is_optimizers_write(self) -> bool:
        call = self._services.recorder.innermost_event()
        return isinstance(call, events.Step) and not call.closure

    def _module_paths(self) -> tuple[str, str]:
        """Return the `module` and the `layer` of an `Op`."""
        models, layer = self._services.models, ""
        for module in self._services.window.modules():
            if not has_no_parameters(module):
                return models.module(module).path, layer
            if not layer and (known := models.modules.get(module)) is not None:
                layer = known.path
        return "", layer

    def _write_unseen_alias(self, source: int, alias: int, autograd_state: int) -> None:
        if autograd_state == ops.HAS_HISTORY:
            self._write_unseen_op("aten::alias", source, ops.HAS_HISTORY, alias)
        else:
            source_state = self._autograd_states.get(source, ops.NO_GRAD)
            self._write_unseen_op("aten::detach", source, source_state, alias)
        if autograd_state != ops.HAS_HISTORY or source in self._detached:
            self._detached.add(alias)

    def _write_saved_copy(self, written: torch.Tensor) -> None:
        """Write the copy that autograd has made of a tensor, if it needs the overwritten value."""
        entry = None if written._is_view() else getattr(written.grad_fn, "_raw_saved_self", None)
        has_no_hook = getattr(entry, "unpack_hook", True) is None
        if has_no_hook and (copy := getattr(entry, "data", None)) is not None:
            storages = self.tensors.storage_count
            if self.tensors.storage_id(copy) == storages:
                source, clone = self.tensors.id(written), self.tensors.id(copy, new=True)
                self._write_unseen_op("aten::clone", source, ops.HAS_HISTORY, clone)

    def _write_unseen_op(self, name: str, source: int, source_state: int, result: int) -> None:
        self.count += 1
        stack, module = self._services.recorder.stacks.current_stack(), self._module_paths()[0]
        self.places[self.count - 1] = (stack, module)
        self._writer.emit(
            ops.Op(
                stack,
                self._services.operators.describe(name).id,
                module,
                torch.is_grad_enabled(),
                (("tensor", source),),
                (),
                ((source, source_state),),
                (),
                inferred=True,
            )
        )
        self._writer.emit(ops.OpResult((result,)))


def encode_argument(
    value: Any, use: Callable[[torch.Tensor], tuple[int, int]], inputs: list[tuple[int, int]]
) -> Any:
    """Encode an op's argument, and add to `inputs` what `use` returns for each of its tensors."""
    if issubclass(type(value), torch.Tensor):
        inputs.append(use(value))
        return ("tensor", inputs[-1][0])
    if value is None or safe_inspect.is_plain_number(value) or type(value) is str:
        return value
    if issubclass(type(value), (list, tuple)):
        return ("list", *[encode_argument(item, use, inputs) for item in value])
    if type(value) is complex:
        return ("complex", value.real, value.imag)
    if type(value) is torch.device:
        return ("device", str(value))
    if type(value) in _CONSTANTS:
        return ("torch", str(value).removeprefix("torch."))
    return ("opaque", type(value).__name__)


def tensors_of(value: Any) -> Iterator[torch.Tensor]:
    if safe_inspect.is_a(value, torch.Tensor):
        yield value
    elif safe_inspect.is_a(value, (list, tuple)):
        for item in value:
            yield from tensors_of(item)


def _tensor_ids(encoded: Any) -> Iterator[int]:
    """Yield the ids of the tensors in an encoded argument."""
    if type(encoded) is tuple and encoded[0] == "tensor":
        yield encoded[1]
    elif type(encoded) is tuple and encoded[0] == "list":
        for item in encoded[1:]:
            yield from _tensor_ids(item)


def autograd_state_of(tensor: torch.Tensor) -> int:
    if not tensor.requires_grad:
        return ops.NO_GRAD
    # Asking a view whether it is a leaf could make autograd build it a new node.
    return ops.HAS_HISTORY if tensor._is_view() or not tensor.is_leaf else ops.LEAF


def _written_arguments(schema: Any) -> Iterator[tuple[int, str]]:
    namespace, _, name = schema.name.partition("::")
    for position, argument in enumerate(schema.arguments):
        declared = argument.alias_info is not None and argument.alias_info.is_write
        # The schemas of collectives do not say what they write.
        receives = argument.name.startswith("output") or name in _WRITING_COLLECTIVES
        if declared or (namespace == "c10d" and position == 0 and receives):
            yield position, argument.name
