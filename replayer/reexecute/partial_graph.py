"""An fx graph under construction, which runs each node as it is added."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ...traces.records import ops
from ..state.ops import Op, Use
from . import runtime
from .arguments import layout_of


class PartialGraph:
    """A graph, the meta value of each node, and the node that stands for each recorded tensor."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self.parameters: dict[int, fx.Node] = {}
        self._nodes: dict[int, fx.Node] = {}  # by the window's tensor id
        self._grad_enabled = True

    def evaluate(self, arguments: Any) -> Any:
        """Replace each node in a structure of arguments by its value."""
        return fx.node.map_arg(arguments, self.values.__getitem__)

    def append(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any = None
    ) -> fx.Node:
        """Add the node for a call that has already been run, and gave `value`."""
        name = getattr(target, "overloadpacket", target).__name__
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        self.values[node] = value
        return node

    def call(self, target: Callable[..., Any], *args: Any) -> fx.Node:
        """Run a call, and add its node."""
        return self.append(target, args, {}, target(*self.evaluate(args)))

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self._grad_enabled:
            self._grad_enabled = enabled
            self.call(torch._C._set_grad_enabled, enabled)

    def holds(self, tensor: ops.Tensor) -> bool:
        return tensor.id in self._nodes

    def keep(self, tensor: ops.Tensor, node: fx.Node) -> fx.Node:
        """Make `node` stand for a recorded tensor from now on."""
        self._nodes[tensor.id] = node
        if tensor.parameter is not None:
            self.parameters.setdefault(tensor.parameter, node)
        return node

    def pick(self, node: fx.Node, path: tuple[int, ...]) -> fx.Node:
        """Return a node for the item at `path` in a nested result."""
        for index in path:
            node = self.call(operator.getitem, node, index)
        return node

    def add_stand_in(self, tensor: ops.Tensor, sources: list[fx.Node]) -> fx.Node:
        """Add a stand-in for a recorded tensor, through which gradients reach `sources`."""
        layout = layout_of(tensor)
        sources = [node for node in dict.fromkeys(sources) if self.values[node].requires_grad]
        if sources and layout.is_differentiable:
            return self.keep(tensor, self.call(runtime.stand_in, *layout, sources))
        return self.keep(tensor, self.call(runtime.tensor, *layout))

    def read(self, use: Use, with_graph: bool) -> fx.Node:
        """Return the node for an input, with the autograd state that was recorded for it.

        A window does not show the calls that change that state: `requires_grad_`, `detach_` and
        custom Functions. Where the meta tensor disagrees with the record, nodes are added to make
        it agree.
        """
        tensor, layout = use.tensor, layout_of(use.tensor)
        autograd_state = use.autograd_state if layout.is_differentiable else ops.NO_GRAD
        if tensor.id not in self._nodes:
            self.keep(tensor, self.call(runtime.tensor, *layout, autograd_state == ops.LEAF))
        node = self._nodes[tensor.id]
        value = self.values[node]
        if not with_graph:
            return node
        if autograd_state == ops.NO_GRAD and value.requires_grad:
            return self.call(torch.ops.aten.detach.default, node)
        if autograd_state == ops.LEAF and (not value.requires_grad or _has_history(value)):
            node = self.call(torch.ops.aten.detach.default, node)
            return self.keep(tensor, self.call(runtime.make_leaf, node))
        if autograd_state == ops.HAS_HISTORY and not _has_history(value):
            sources = list(dict.fromkeys(self._behind_function(use)))
            return self.keep(tensor, self.call(runtime.stand_in, *layout, sources))
        return node

    def _behind_function(self, use: Use) -> Iterator[fx.Node]:
        """Yield the inputs of a custom Function, whose own ops ran without a graph."""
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
    """Yield each tensor in a nested result with its path, in the order that the recorder uses."""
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
