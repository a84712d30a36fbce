"""Remembers the ops of a forward that keeps repeating them, so that it need not be watched.

Watching an op costs more than a small op does, and nearly all of a step's ops are in the forward of
its model. A forward is taken on trust once it has made the very same ops several times: from the
same call, for inputs of the same layout, and with the same numbers in its modules and globals. It
must read nothing but its inputs and its modules' tensors, and no value into Python. It is still
watched now and then, and a replay compares its loss with the recorded one.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ....traces.records import ops
from ....traces.records.captures import WEIGHT, CapturedAlias
from ...core import limits
from ...core.python_core import Call
from ...tracking import model_structure, safe_inspect
from .tape import Tape, Value

_REPEATS_TO_TRUST = 3
_CALLS_BETWEEN_CHECKS = 1000
_MAX_FORWARDS = 32

# How far into a forward's arguments and results to look for tensors.
_MAX_ITEMS, _MAX_DEPTH = 256, 4

_PLAIN = (bool, int, float, str, type(None))

# A dictionary and a key in it.
Variable = tuple[dict[str, Any], str]


class _Template(NamedTuple):
    """A forward's rows. Ids count down from -1, beginning with its inputs, unlike any tape's."""

    rows: list[Any]
    weights: list[Value]  # which it only reads
    held: list[Value]  # its modules' other tensors; it overwrites those that were copied
    outputs: list[tuple[int, tuple[int, ...]] | None]  # each with its shape


@dataclass
class _Entry:
    template: _Template | None
    repeats: int = 1
    dictionaries: list[dict[str, Any]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    expected: list[Any] = field(default_factory=list)

    def variables(self) -> list[Any]:
        found = map(dict.get, self.dictionaries, self.keys)
        return [value if type(value) in _PLAIN else type(value) for value in found]


@dataclass
class Forward:
    """A forward that has begun. It is watched, unless it has a `template`."""

    key: Hashable
    inputs: list[int]
    first_row: int
    surprises: int
    template: _Template | None = None
    variables: dict[tuple[int, str], Variable] = field(default_factory=dict)


class ForwardCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def begin(self, call: Call, tape: Tape, context: Hashable, may_reuse: bool) -> Forward:
        """Put a forward's inputs on the tape, and its ops too if they are known."""
        arguments = [*call.args[1:], *call.kwargs.values()]
        items = list(safe_inspect.nested_items(arguments, _MAX_ITEMS, _MAX_DEPTH))
        inputs = [tape.use(item) for item in items if _is_plain_tensor(item)]
        shapes = [_signature(item) for item in items]
        key = (call.event, context, *call.kwargs, *shapes, *map(inputs.index, inputs))
        forward = Forward(key, inputs, len(tape.rows), tape.surprises)
        entry = self._entries.get(key)
        if entry is None or entry.template is None or entry.repeats < _REPEATS_TO_TRUST:
            return forward
        is_checked = entry.repeats % _CALLS_BETWEEN_CHECKS == 0
        if may_reuse and not is_checked and entry.variables() == entry.expected:
            entry.repeats += 1
            forward.template, tape.is_reused = entry.template, True
            _put_on_tape(entry.template, inputs, tape)
        return forward

    def end(self, forward: Forward, call: Call, tape: Tape) -> None:
        results = safe_inspect.tensors_in(call.result, _MAX_ITEMS, _MAX_DEPTH)
        results = list(filter(_is_plain_tensor, results))
        if forward.template is not None:
            for tensor, output in zip(results, forward.template.outputs, strict=False):
                if output is not None and output[1] == tensor.shape:
                    described = tape.define(tensor)
                    tape.rows += (described, CapturedAlias(described.id, output[0]))
            return
        entry = self._entries.get(forward.key)
        if entry is not None and entry.template is None:
            return
        template = _template(forward, results, tape)
        if entry is not None and entry.variables() == entry.expected:
            entry.repeats += 1
            entry.template = template if template == entry.template else None
            return
        variables = [*_fields(call.args[0]), *forward.variables.values()] if template else []
        entry = _Entry(template, 1, [d for d, _ in variables], [key for _, key in variables])
        entry.expected = entry.variables()
        limits.put_bounded(self._entries, forward.key, entry, _MAX_FORWARDS)


def plain_variables(namespace: dict[str, Any], names: Iterable[str]) -> list[Variable]:
    return [(namespace, n) for n in names if n in namespace and type(namespace[n]) in _PLAIN]


def _fields(root: nn.Module) -> list[Variable]:
    namespaces = (safe_inspect.attributes(module) for _, module in model_structure.walk(root))
    return [v for each in namespaces for v in plain_variables(each, list(each))]


def _is_plain_tensor(item: Any) -> bool:
    return safe_inspect.is_a(item, torch.Tensor) and safe_inspect.has_own_storage(item)


def _signature(item: Any) -> object:
    if _is_plain_tensor(item):
        return item.shape, item.stride(), item.dtype, item.requires_grad
    return (type(item), item) if type(item) in _PLAIN else type(item)


def _put_on_tape(template: _Template, inputs: list[int], tape: Tape) -> None:
    tape.rows += [CapturedAlias(~number, source) for number, source in enumerate(inputs)]
    tape.rows += template.weights
    for kept in template.held:
        if _is_plain_tensor(tensor := kept.tensor()):
            tape.add(value := replace(kept, is_copy=False), tensor)
            if kept.is_copy:
                value.preserve()
    tape.rows += template.rows


def _template(forward: Forward, results: list[torch.Tensor], tape: Tape) -> _Template | None:
    """Return the rows of a forward with ids of their own, or None if it cannot be reused."""
    if tape.surprises != forward.surprises:
        return None
    ids = {source: ~number for number, source in reversed(list(enumerate(forward.inputs)))}
    template = _Template([], [], [], [])

    def new(described: ops.Tensor) -> ops.Tensor:
        ids[described.id] = ~(len(forward.inputs) + len(ids))
        return described._replace(id=ids[described.id])

    def renumber(argument: Any) -> Any:
        if type(argument) is not tuple or argument[0] not in ("tensor", "list"):
            return argument
        if argument[0] == "tensor":
            return "tensor", ids[argument[1]]
        return "list", *map(renumber, argument[1:])

    if any(tape.values[id].is_copy for id in forward.inputs if id in tape.values):
        return None  # it may be the forward that overwrites them
    for row in tape.rows[forward.first_row :]:
        if type(row) is ops.Tensor:
            template.rows.append(new(row))
        elif type(row) is ops.OpResult:
            template.rows.append(ops.OpResult(tuple([ids[id] for id in row.outputs])))
        elif type(row) is ops.Op:
            for id in (id for id, _ in row.inputs if id not in ids):
                if (value := tape.values.get(id)) is None or value.attribute is None:
                    return None
                kept = replace(value, described=new(value.described), held=None)
                is_read_only = value.role == WEIGHT and not value.is_copy
                (template.weights if is_read_only else template.held).append(kept)
            template.rows.append(
                row._replace(
                    arguments=tuple(map(renumber, row.arguments)),
                    keywords=tuple([(key, renumber(value)) for key, value in row.keywords]),
                    inputs=tuple([(ids[id], state) for id, state in row.inputs]),
                )
            )
    found = ((tape.find(tensor), tuple(tensor.shape)) for tensor in results)
    template.outputs.extend((ids[id], shape) if id in ids else None for id, shape in found)
    return template
