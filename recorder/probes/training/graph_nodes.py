"""Lists the nodes of an autograd graph, and tells which line made each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ...core import limits
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import OpLog
from .saved_tensors import Node

MAX_NODES = 200_000


def node_of(output: Any) -> Node | None:
    """Return the node of a tensor or of a gradient edge."""
    return output.grad_fn if safe_inspect.is_a(output, torch.Tensor) else output.node


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def nodes_behind(outputs: Sequence[Any]) -> list[Node]:
    """Return a graph's nodes, breadth first from the roots."""
    nodes = list(dict.fromkeys(filter(None, map(node_of, outputs))))
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen and len(nodes) < MAX_NODES:
                seen.add(following)
                nodes.append(following)
    return nodes


def in_order_of_creation(nodes: list[Node]) -> list[Node]:
    """Return the leaves, and then the other nodes as the forward made them."""
    return sorted(nodes, key=lambda node: -1 if is_leaf(node) else node._sequence_nr())


class NodePlaces:
    """Gives the nodes of any step the lines and modules that an op window saw for the same nodes.

    Two nodes are the same if they are the same operation on the same nodes, all the way down to the
    parameters, and have as many such twins before them. A hash of that is a node's key.
    """

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._places: dict[int, tuple[int, str]] = {}

    def learn(self, nodes: list[Node], log: OpLog) -> None:
        if len(self._places) >= limits.MAX_OP_STACKS:
            self._places.clear()
        for node, key in self._keys(nodes).items():
            # An op that a signal handler's exception cut short has no place.
            if (op := log.node_ops.get(node._sequence_nr(), -1)) in log.places:
                self._places[key] = log.places[op]

    def of(self, nodes: list[Node]) -> dict[Node, tuple[int, str]]:
        """Return the stack and the module's path of each node that is known."""
        keys = self._keys(nodes).items()
        return {node: self._places[key] for node, key in keys if key in self._places}

    def _keys(self, nodes: list[Node]) -> dict[Node, int]:
        keys: dict[Node, int] = {}
        twins: Counter[int] = Counter()
        for node in in_order_of_creation(nodes):
            if is_leaf(node):
                keys[node] = hash(("leaf", self._models.parameter_id(node.variable)))
            else:
                key = hash((node.name(), *[keys.get(edge) for edge, _ in node.next_functions]))
                keys[node] = hash((key, twins[key]))
                twins[key] += 1
        return keys
