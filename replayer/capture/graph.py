"""Builds the fx graph of a captured step, from the rows in its file."""

import operator
from dataclasses import dataclass, field
from typing import Any

import safetensors
import torch
from torch import fx

from ...traces.errors import DamagedFrame, TracerecError
from ...traces.format import codec
from ...traces.records import captures, definitions, ops
from ..reexecute import allowed_ops, arguments
from . import runtime
from .outcome import Source
from .selection import Capture

_CPU = torch.device("cpu")
_RANDOM = torch.Tag.nondeterministic_seeded

# The arguments of the fused attention ops that `runtime.attention` takes, and its names for them.
_ATTENTION = {"attn_bias": "attn_mask", **{n: n for n in ("dropout_p", "is_causal", "scale")}}


class CannotReplay(Exception):
    """The capture is sound, but its step cannot be run here. The message says why."""


@dataclass
class CapturedGraph:
    """`sources` says what the nodes of ops and values are. `failing` raised in the job."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    sources: dict[fx.Node, Source] = field(default_factory=dict)
    layouts: dict[fx.Node, arguments.Layout] = field(default_factory=dict)
    roots: list[fx.Node] = field(default_factory=list)
    failing: fx.Node | None = None
    draws_on_device: bool = False
    has_custom_function: bool = False


def build(capture: Capture, peers: dict[int, Capture]) -> CapturedGraph:
    path = capture.verified_path()
    try:
        payload = bytes(runtime.read([str(path)], captures.GRAPH).view(torch.uint8).tolist())
        return _Builder(capture, peers).run([row for _, row in codec.decode(payload)])
    except (safetensors.SafetensorError, DamagedFrame, LookupError, TypeError) as error:
        raise forged(capture, error) from None


def forged(capture: Capture, cause: object) -> TracerecError:
    return TracerecError(
        f"{capture.path} is not a capture that tracerec wrote ({str(cause)[:200]}); record it again"
    )


class _Builder:
    def __init__(self, capture: Capture, peers: dict[int, Capture]) -> None:
        self._capture, self._peers = capture, peers
        self._built = CapturedGraph()
        self._described: dict[int, ops.Tensor] = {}
        # For each id its node, or else the name of the op that it needs and that cannot be run.
        self._nodes: dict[int, fx.Node | str] = {}
        self._weights: dict[str, fx.Node] = {}
        self._paths = {capture.rank: str(capture.path)}
        self._grad_enabled = True

    def run(self, rows: list[Any]) -> CapturedGraph:
        op = None
        for row in rows:
            self._built.failing = self._built.failing if type(row) is not ops.OpResult else None
            if type(row) is ops.Tensor:
                self._described[row.id] = row
            elif type(row) is captures.CapturedValue:
                self._value(row)
            elif type(row) is captures.CapturedAlias and row.source in self._nodes:
                self._nodes[row.tensor] = self._nodes[row.source]
            elif type(row) is ops.Op:
                op = row
            elif type(row) is ops.OpResult and op is not None:
                self._op(op, [self._described[id] for id in row.outputs])
            elif type(row) is ops.OpFailure and op is not None and row is rows[-1]:
                self._built.failing = _required(self._op(op, []))
            elif type(row) is ops.Roots:
                self._set_grad_enabled(True)
                self._built.roots = [_required(self._nodes[id]) for id, _ in row.tensors]
                self._call(runtime.backward, self._built.roots)
        self._built.graph.output(None)
        return self._built

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        name = getattr(target, "overloadpacket", target).__name__
        return self._built.graph.create_node("call_function", target, args, kwargs, name=name)

    def _set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self._grad_enabled:
            self._grad_enabled = enabled
            self._call(torch._C._set_grad_enabled, enabled)

    def _value(self, value: captures.CapturedValue) -> None:
        if value.role == captures.DEVICE_GENERATOR:
            return
        if value.name in self._weights:
            self._nodes[value.tensor] = self._weights[value.name]
            return
        paths = [self._path(rank) for rank in value.ranks or [self._capture.rank]]
        node = self._call(runtime.read, paths, value.name, value.dimension)
        if value.role == captures.GENERATOR:
            self._call(torch.set_rng_state, node)
            return
        layout = arguments.layout_of(self._described[value.tensor])
        if value.ranks:  # it may have been cast as it was gathered
            node = self._call(torch.ops.aten._to_copy.default, node, dtype=layout.dtype)
        self._built.layouts[node] = layout
        node = self._call(runtime.with_strides, node, layout.stride)
        if value.requires_grad:
            node = self._call(runtime.make_leaf, node)
        if value.role == captures.WEIGHT:
            self._weights[value.name] = node
        elif value.requires_grad:  # a leaf could not be written in place
            self._set_grad_enabled(True)
            node = self._call(torch.ops.aten.clone.default, node)
        self._nodes[value.tensor] = node
        self._built.sources[node] = Source(value.name, role=value.role)

    def _path(self, rank: int) -> str:
        if rank not in self._paths and rank not in self._peers:
            step = self._capture.step
            raise CannotReplay(
                f"rank {rank} holds a shard of the weights, and did not capture step {step}; "
                f"record again with --capture-step {step}"
            )
        if rank not in self._paths:
            self._paths[rank] = str(self._peers[rank].verified_path())
        return self._paths[rank]

    def _op(self, op: ops.Op, outputs: list[ops.Tensor]) -> fx.Node | str:
        table = self._capture.definitions
        name = found.name if (found := table.get(definitions.Operator, op.operator)) else "unknown"
        inputs = (self._nodes[id] for id, _ in op.inputs)
        node = next((each for each in inputs if isinstance(each, str)), None) or self._add(op, name)
        if isinstance(node, str):
            self._nodes.update(dict.fromkeys([tensor.id for tensor in outputs], node))
            return node
        self._built.sources[node] = Source(name, op.module, table.stack(op.stack))
        self._built.has_custom_function |= op.inferred
        target: Any = node.target
        is_on_device = any(tensor.device != "cpu" for tensor in outputs)
        draws = node.kwargs.get("dropout_p") or _RANDOM in getattr(target, "tags", ())
        self._built.draws_on_device |= bool(draws) and is_on_device
        returns: Any = target._schema.returns if target is not runtime.attention else []
        is_single = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
        for position, tensor in enumerate(outputs):
            if position and (name in allowed_ops.EQUIVALENTS or target is runtime.attention):
                self._nodes[tensor.id] = name  # only the backward of the real op reads these
                continue
            result = node if is_single else self._call(operator.getitem, node, position)
            if not position:
                self._built.layouts[result] = arguments.layout_of(tensor)
            if is_on_device and not position and not any(r.alias_info for r in returns):
                result = self._call(
                    runtime.with_strides, result, arguments.layout_of(tensor).stride
                )
            self._nodes[tensor.id] = result
        return node

    def _add(self, op: ops.Op, name: str) -> fx.Node | str:
        """Add an op's node, or return its name if it may not be called so."""
        if (overload := allowed_ops.resolve_for_values(name)) is None:
            return name
        self._set_grad_enabled(op.grad_enabled)
        states = iter(op.inputs)
        try:
            args, kwargs = arguments.bind(
                overload, op, lambda id: self._read(id, next(states)[1], op), _CPU
            )
        except (arguments.UnusableArguments, StopIteration):
            return name
        if name in allowed_ops.EQUIVALENTS:
            equivalent, count = allowed_ops.EQUIVALENTS[name]
            return self._call(equivalent, *args[:count])
        if "empty" in overload.__name__:  # its memory may hold anything, NaN included
            return self._call(torch.ops.aten.zero_.default, self._call(overload, *args, **kwargs))
        if name not in allowed_ops.DEVICE_ATTENTION:
            return self._call(overload, *args, **kwargs)
        given = dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs
        options = {ours: given[theirs] for theirs, ours in _ATTENTION.items() if theirs in given}
        return self._call(runtime.attention, *args[:3], **options)

    def _read(self, id: int, autograd_state: int, op: ops.Op) -> fx.Node:
        node = _required(self._nodes[id])
        if autograd_state == ops.HAS_HISTORY or not op.grad_enabled:
            return node
        node = self._call(runtime.as_recorded, node, autograd_state == ops.LEAF)
        if autograd_state == ops.LEAF:
            self._nodes[id] = node
        return node


def _required(node: fx.Node | str) -> fx.Node:
    if isinstance(node, str):
        raise CannotReplay(f"it needs {node[:80]}, which is not an op that a replay calls")
    return node
