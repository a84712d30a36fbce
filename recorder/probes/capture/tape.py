"""The ops of one micro-batch, with the tensors that they read and that none of them made.

Those are the batch, the weights and the buffers. Whatever the ops make is only numbered, and is
freed as it would be without a tape. A tensor is known by the memory that it covers, so a detached
alias has the number of its source.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ....traces.records import captures, ops
from ...tracking import model_structure, safe_inspect
from ...tracking.op_log import autograd_state_of, encode_argument, tensors_of
from ...tracking.tensor_table import name_of

_MAX_COPY_BYTES = 64 << 20
_GENERATOR_ID = 1 << 62  # which no op reads


class Attribute(NamedTuple):
    """Where a module holds a tensor: in its `_parameters`, its `_buffers` or its own fields."""

    module: "weakref.ref[nn.Module]"
    table: str
    name: str

    def get(self) -> Any:
        fields = safe_inspect.attributes(self.module())
        return (fields.get(self.table, {}) if self.table else fields).get(self.name)


@dataclass
class Value:
    """A tensor from outside the tape. A weight is not held, but fetched when it is saved."""

    described: ops.Tensor
    role: str
    requires_grad: bool = False
    held: torch.Tensor | None = None
    attribute: Attribute | None = None
    is_copy: bool = False

    def preserve(self) -> None:
        """Copy the contents, which are about to be overwritten."""
        if not self.is_copy and (tensor := self.tensor()) is not None:
            self.held, self.is_copy = tensor.detach().clone(), True

    def tensor(self) -> Any:
        return self.attribute.get() if self.held is None and self.attribute else self.held


class _Storage:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.reference = weakref.ref(storage)
        self.ids: dict[tuple[Any, ...], int] = {}  # by layout, and whether it needs a gradient
        self.values: list[Value] = []
        self.is_blank = False  # it came from `empty`, and no op has written to it since


class Tape:
    """`rows` holds records and `Value`s in order. `described` has each tensor by its id.

    `surprises` counts what a later run of the same code might not repeat: an op that reads a value
    into Python, or one that the tape cannot follow.
    """

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self.described: dict[int, ops.Tensor] = {}
        self.values: dict[int, Value] = {}
        self.held_bytes = self.surprises = self.forwards = self.batches = 0
        self.is_reused = self.is_closed = False
        self._storages: dict[int, _Storage] = {}

    def begin_op(
        self, op: ops.Op, args: Iterable[Any], kwargs: dict[str, Any], modules: list[nn.Module]
    ) -> ops.Op:
        """Return an op with its arguments filled in. `modules` may hold what it reads."""
        inputs: list[tuple[int, int]] = []

        def use(tensor: torch.Tensor) -> tuple[int, int]:
            # A custom Function hides the history of its own tensors, which a replay does give them.
            state = ops.HAS_HISTORY if op.inferred else autograd_state_of(tensor)
            return self.use(tensor, modules), state

        arguments = tuple([encode_argument(value, use, inputs) for value in args])
        keywords = tuple([(k, encode_argument(v, use, inputs)) for k, v in kwargs.items()])
        return op._replace(arguments=arguments, keywords=keywords, inputs=tuple(inputs))

    def end_op(self, op: ops.Op, result: Any, is_blank: bool) -> None:
        if is_blank:
            self._storage(result).is_blank = True
        outputs = [self.define(tensor) for tensor in tensors_of(result)]
        self.rows += (op, *outputs, ops.OpResult(tuple([tensor.id for tensor in outputs])))

    def use(self, tensor: torch.Tensor, modules: Iterable[nn.Module] = ()) -> int:
        """Return a tensor's id, and make a `Value` of it if the tape does not know it."""
        if (known := self.find(tensor)) is not None:
            return known
        attribute = next(_attributes_holding(tensor, modules), None)
        value = Value(self.define(tensor), captures.INPUT, tensor.requires_grad, None, attribute)
        self.values[value.described.id] = value
        self.add(value, tensor)
        return value.described.id

    def add(self, value: Value, tensor: torch.Tensor) -> None:
        """Add a value, whose contents are now those of `tensor`."""
        self.rows.append(value)
        if value.attribute is not None and value.attribute.table == "_parameters":
            value.role = captures.WEIGHT
        else:
            value.role = captures.INPUT if value.attribute is None else captures.BUFFER
            value.held = tensor.detach()
            self.held_bytes += tensor.nbytes
            # Holding a NumPy array's memory would keep the job from resizing or unmapping it.
            storage = tensor.untyped_storage()
            if not (storage.resizable() or storage.is_shared() or tensor.nbytes > _MAX_COPY_BYTES):
                value.held = value.held.clone()
        self._storage(tensor).values.append(value)

    def add_generator(self, role: str, state: torch.Tensor) -> None:
        self.rows.append(Value(_describe(_GENERATOR_ID, state), role, held=state))

    def find(self, tensor: torch.Tensor) -> int | None:
        ids, layout = self._storage(tensor).ids, _layout(tensor)
        known = ids.get((layout, tensor.requires_grad))
        return ids.get((layout, not tensor.requires_grad)) if known is None else known

    def define(self, tensor: torch.Tensor) -> ops.Tensor:
        """Give a tensor a new id."""
        described = _describe(len(self.described), tensor)
        self.described[described.id] = described
        self._storage(tensor).ids[_layout(tensor), tensor.requires_grad] = described.id
        return described

    def before_read(self, tensor: torch.Tensor) -> None:
        """A blank tensor that is read was filled unseen, as by `torch.tensor` or by Triton."""
        if self._storage(tensor).is_blank:
            self.forget(tensor)

    def before_write(self, tensor: torch.Tensor) -> None:
        self._storage(tensor).is_blank = False
        for value in self._storage(tensor).values:
            value.preserve()

    def forget(self, tensor: torch.Tensor) -> None:
        """Make a tensor's next use take its contents, since something unseen writes to it."""
        self.before_write(tensor)
        del self._storages[tensor.untyped_storage()._cdata]

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        storage = tensor.untyped_storage()
        known = self._storages.get(storage._cdata)
        if known is None or known.reference() is not storage:
            known = self._storages[storage._cdata] = _Storage(storage)
        return known


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _describe(id: int, tensor: torch.Tensor) -> ops.Tensor:
    kind = name_of(tensor.dtype), name_of(tensor.device)
    return ops.Tensor(id, None, 0, tuple(tensor.shape), tensor.stride(), 0, *kind)


def _attributes_holding(tensor: torch.Tensor, modules: Iterable[nn.Module]) -> Iterator[Attribute]:
    for module in modules:
        for _, owner in model_structure.walk(module):
            fields = safe_inspect.attributes(owner)
            for table in ("_parameters", "_buffers", ""):
                for name, member in list((fields.get(table, {}) if table else fields).items()):
                    if member is tensor:
                        yield Attribute(weakref.ref(owner), table, name)
