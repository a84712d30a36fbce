"""Searches the graph of a non-finite loss for where that began.

A graph holds only the tensors that backward needs, so the results of some nodes can be read and the
rest cannot. The search goes back from the loss, and stops at each result that is finite. That
passes over the infinities which a model means to have, such as those of an attention mask.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....traces.records import events
from ....traces.records.kinds import Record
from ...torch_compat import no_dispatch
from ...tracking import safe_inspect
from ...tracking.forward_inputs import ForwardInputs
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import OpLog
from ...tracking.tensor_reader import TensorReader
from .graph_nodes import NodePlaces, in_order_of_creation, is_leaf, nodes_behind
from .saved_tensors import Node, SavedTensors

# The names under which a node saves its own first result.
_RESULT_NAMES = ("result", "result0", "output")

# Those of its other results, and of what it masks with. These may hold anything.
_IGNORED_NAMES = ("result", "logsumexp", "attn_mask", "attn_bias", "total_weight", "running_")

_MAX_SUSPECTS = 32
_MAX_ROWS_READ = 65_536


class _Found(NamedTuple):
    """A tensor that is not finite, and the node that made it or, for an input, read it."""

    tensor: torch.Tensor
    node: Node
    has_nan: bool
    is_input: bool


class NonFiniteSearch:
    def __init__(
        self,
        models: ModelRegistry,
        reader: TensorReader,
        places: NodePlaces,
        saved: SavedTensors,
        inputs: ForwardInputs,
    ) -> None:
        self._models, self._reader, self._places = models, reader, places
        self._saved, self._inputs = saved, inputs

    def find(self, loss: torch.Tensor, log: OpLog | None) -> Iterator[Record]:
        """Yield a `NonFiniteTensor` and its `GraphNode` events. `log` is the open window's."""
        nodes = in_order_of_creation(nodes_behind([loss]))
        if not nodes or loss.grad_fn is None:
            return
        finite, found = self._read_graph(nodes, loss)
        reached = set(_back_to_finite(loss.grad_fn, finite))
        position = {node: number for number, node in enumerate(nodes)}
        candidates = [each for each in found if each.node in reached]
        if not candidates:
            return
        first = min(candidates, key=lambda each: (position[each.node], not each.is_input))
        is_weight = is_leaf(first.node)
        yield events.NonFiniteTensor(
            safe_inspect.shape_of(first.tensor),
            self._rows(first.tensor),
            first.has_nan,
            first.is_input or (is_weight and self._models.parameter_id(first.tensor) is None),
            self._models.parameter_id(first.tensor) if is_weight else None,
            self._are_inputs_finite(),
        )
        if is_weight:
            return
        suspects = [first.node] if first.is_input else _back_to_finite(first.node, finite)
        if log is not None:
            self._places.learn(nodes, log)
        places = self._places.of(nodes)
        for node in [node for node in suspects if not is_leaf(node)][:_MAX_SUSPECTS]:
            parameter = self._last_parameter(nodes[: position[node] + 1])
            yield events.GraphNode(node.name(), *places.get(node, (0, "")), parameter)

    def _read_graph(self, nodes: list[Node], loss: torch.Tensor) -> tuple[set[Node], list[_Found]]:
        """Return the nodes whose results are finite, and the tensors that are not."""
        tensors = [(node.variable, node, False) for node in nodes if is_leaf(node)]
        tensors.append((loss, loss.grad_fn, False))
        for node, name, tensor in self._saved.of(nodes):
            if name in _RESULT_NAMES:
                tensors.append((tensor, node, False))
            elif tensor.grad_fn is not None:
                tensors.append((tensor, tensor.grad_fn, False))
            elif not tensor.requires_grad and not name.startswith(_IGNORED_NAMES):
                # A custom Function saves its results and its inputs under one name.
                tensors.append((tensor, node, name != "tensors"))
        finite, found = set(), []
        for tensor, node, is_input in tensors:
            if (extremes := self._extremes(tensor)) is None:
                continue
            if not all(map(math.isfinite, extremes)):
                found.append(_Found(tensor, node, math.isnan(extremes[0]), is_input))
            elif not is_input and _has_one_result(node):
                finite.add(node)
        return finite - {each.node for each in found if not each.is_input}, found

    def _extremes(self, tensor: torch.Tensor) -> list[float] | None:
        if not tensor.is_floating_point():
            return None
        return self._reader.read_now(tensor, lambda values: torch.stack(torch.aminmax(values)))

    def _rows(self, tensor: torch.Tensor) -> tuple[int, ...]:
        def affected(values: torch.Tensor) -> torch.Tensor:
            rows = values[:_MAX_ROWS_READ]
            return rows.isfinite().reshape(len(rows), -1).all(1).logical_not()

        flags = self._reader.read_now(tensor, affected) if tensor.dim() else None
        return tuple(
            [row for row, flag in enumerate(flags or ()) if flag][: events.MAX_NON_FINITE_ROWS]
        )

    def _are_inputs_finite(self) -> bool | None:
        with no_dispatch():
            storages = self._inputs.storages()
        answer = True if storages else None
        for whole, is_filled in (each or (None, False) for each in storages):
            extremes = None if whole is None else self._extremes(whole)
            if extremes is not None and all(map(math.isfinite, extremes)):
                continue
            # One whose highest element is finite may be a mask, with its minus infinities.
            if extremes is not None and is_filled and not math.isfinite(extremes[1]):
                return False
            answer = None
        return answer

    def _last_parameter(self, nodes: list[Node]) -> int | None:
        edges = (edge for node in reversed(nodes) for edge, _ in node.next_functions)
        leaves = (edge.variable for edge in edges if edge is not None and is_leaf(edge))
        return next((p for p in map(self._models.parameter_id, leaves) if p is not None), None)


def _has_one_result(node: Node) -> bool:
    """Return False for a split or the like, of which one finite part says nothing of the rest."""
    return not node.name().startswith(("Split", "Unbind", "UnsafeSplit"))


def _back_to_finite(start: Node, finite: set[Node]) -> list[Node]:
    """Return a node and those before it, nearest first, up to the ones with finite results."""
    nodes, seen = [start], {start}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and earlier not in finite:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
