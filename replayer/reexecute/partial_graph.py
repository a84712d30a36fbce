"""A graph under construction, which runs each node as it is added, and the tensors it holds."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ...traces.records import ops
from ..state.ops import Op, Use
from . import runtime
from .arguments import layout_of


class Stage:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self.parameters: dict[int, fx.Node] = {}
        self._nodes: dict[int, fx.Node] = {}  # by the window's tensor id
        self._grad_enabled = True

    def evaluate(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, self.values.__getitem__)

    def append(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any = None
    ) -> fx.Node:
        """A call that has been tried already."""
        name = getattr(target, "overloadpacket", target).__name__
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        self.values[node] = value
        return node

    def call(self, target: Callable[..., Any], *args: Any) -> fx.Node:
        return self.append(target, args, {}, target(*self.evaluate(args)))

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self._grad_enabled:
            self._grad_enabled = enabled
            self.call(torch._C._set_grad_enabled, enabled)

    def holds(self, tensor: ops.Tensor) -> bool:
        return tensor.id in self._nodes

    def keep(self, tensor: ops.Tensor, node: fx.Node) -> fx.Node:
        self._nodes[tensor.id] = node
        if tensor.parameter is not None:
            self.parameters.setdefault(tensor.parameter, node)
        return node

    def pick(self, node: fx.Node, path: tuple[int, ...]) -> fx.Node:
        for index in path:
            node = self.call(operator.getitem, node, index)
        return node

    def invent(self, tensor: ops.Tensor, sources: list[fx.Node]) -> fx.Node:
        """A tensor as it was recorded, through which gradients reach `sources`."""
        layout = layout_of(tensor)
        sources = [node for node in dict.fromkeys(sources) if self.values[node].requires_grad]
        if sources and layout.is_differentiable:
            return self.keep(tensor, self.call(runtime.stand_in, *layout, sources))
        return self.keep(tensor, self.call(runtime.tensor, *layout))

    def read(self, use: Use, with_graph: bool) -> fx.Node:
        """The tensor, standing to autograd as it did then.

        A window misses what changes that: `requires_grad_`, `detach_` and custom Functions.
        """
        tensor, layout = use.tensor, layout_of(use.tensor)
        standing = use.autograd_state if layout.is_differentiable else ops.NO_GRAD
        if tensor.id not in self._nodes:
            self.keep(tensor, self.call(runtime.tensor, *layout, standing == ops.LEAF))
        node = self._nodes[tensor.id]
        value = self.values[node]
        if not with_graph:
            return node
        if standing == ops.NO_GRAD and value.requires_grad:
            return self.call(torch.ops.aten.detach.default, node)
        if standing == ops.LEAF and (not value.requires_grad or _has_history(value)):
            node = self.call(torch.ops.aten.detach.default, node)
            return self.keep(tensor, self.call(runtime.make_leaf, node))
        if standing == ops.HAS_HISTORY and not _has_history(value):
            sources = list(dict.fromkeys(self._behind_function(use)))
            return self.keep(tensor, self.call(runtime.stand_in, *layout, sources))
        return node

    def _behind_function(self, use: Use) -> Iterator[fx.Node]:
        """The inputs of a custom Function, whose own ops ran without a graph."""
        pending: list[Op] = list(use.sources)
        seen = set(pending)
        while pending:
            for read in pending.pop().inputs:
                node = self._nodes.get(read.tensor.id)
                value = self.values[node] if node is not None else None
                is_leaf = (
                    read.autograd_state == ops.LEAF and value is not None and value.requires_grad
                )
                if node is not None and (is_leaf or _has_history(self.values[node])):
                    yield node
                    continue
                earlier = [
                    op for op in read.sources if not op.event.grad_enabled and op not in seen
                ]
                seen.update(earlier)
                pending += earlier


def tensors_in(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each with the indexes that lead to it, in the order in which the recorder lists them."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, (*path, index))


def _has_history(value: torch.Tensor) -> bool:
    try:
        return value.grad_fn is not None
    except RuntimeError:  # a view taken without a graph, whose base has been written since
        return False
