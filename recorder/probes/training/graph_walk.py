"""Walks the graph of a backward pass, for what it reaches and what its nodes have saved."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....traces.records import events
from ...core.event_writer import EventWriter
from ...tracking import safe_inspect
from ...tracking.autograd_sequence import AutogradSequence
from ...tracking.model_registry import ModelRegistry
from ...tracking.op_log import CurrentWindow
from ...tracking.tensor_reader import TensorReader
from .saved_tensors import Node, Saved, SavedTensors

_MAX_NODES = 200_000
_MAX_REPORTED = 64
_ELEMENTS_SEARCHED = 4096


class WalkServices(NamedTuple):
    writer: EventWriter
    models: ModelRegistry
    sequences: AutogradSequence
    tensor_reader: TensorReader
    window: CurrentWindow
    saved: SavedTensors


class GraphWalk:
    """The graph behind the `outputs` of one backward pass, which `inputs` may limit."""

    def __init__(
        self, services: WalkServices, outputs: Sequence[Any], inputs: Sequence[Any]
    ) -> None:
        self._writer, self._models, self._sequences, self._tensor_reader, window, self._saved = (
            services
        )
        self._log = window.log
        self._last_steps = self._sequences.last_steps
        self._outputs = outputs
        self._inputs = inputs

    def record_graph(self) -> bool:
        """Record the graph's leaves, and saved tensors that changed without autograd noticing.

        A fused optimizer or a write through `.data` bumps no version counter, so the backward pass
        silently uses the new values. Return whether there was such a tensor.
        """
        nodes = self._nodes()
        leaves = [node.variable for node in nodes if _is_leaf(node)]
        leaves += [o for o in self._outputs if _node_of(o) is None and o.requires_grad]
        ids = [self._models.parameter_id(leaf) for leaf in leaves]
        weights = sum(
            known is not None or isinstance(leaf, torch.nn.Parameter)
            for leaf, known in zip(leaves, ids, strict=True)
        )
        reached = self._writer.parameter_set(sorted(known for known in ids if known is not None))
        if len(nodes) < _MAX_NODES:
            self._writer.emit(events.Graph(len(nodes), reached, weights, len(leaves) - weights))
        else:
            self._writer.unseen(events.SAVED_TENSORS, f"a graph has over {_MAX_NODES:,} nodes")

        last_step = max(self._last_steps.values(), default=0)
        hidden = self._log.hidden_writes if self._log is not None else set()
        suspects = [node for node in nodes if hidden or node._sequence_nr() < last_step]
        if suspects and self._inputs:
            needed = self._needed(nodes)
            suspects = [node for node in suspects if node in needed]
        if any(map(self._saved.is_hidden, suspects)):
            self._writer.unseen(events.SAVED_TENSORS, "a hook hides what a graph saved")
        found = []
        for saved in self._saved.of(suspects):
            described = self._describe(saved)
            if described.stepped or (hidden and self._storage_id(saved.tensor) in hidden):
                found.append((saved, described))
        return self._report(found)

    def post_mortem(self) -> None:
        """After a failure, record overwritten saved tensors and any node of a freed graph."""
        nodes = self._nodes()
        outdated = self._saved.outdated(nodes)
        self._report([(s, self._describe(s)._replace(outdated=True)) for s in outdated])
        sequences = self._sequences
        earlier = sequences.last_backward
        if earlier is None or sequences.why_unordered(earlier.sequence):
            return
        old = [n for n in nodes if not _is_leaf(n) and n._sequence_nr() < earlier.sequence]
        freed: set[Node] = set()  # freed, or leading to a node that is
        for node in sorted(old, key=lambda node: node._sequence_nr()):
            if self._saved.is_freed(node) or any(edge in freed for edge, _ in node.next_functions):
                freed.add(node)
        # Nodes come nearest first, so the first of these is the tensor that was carried over.
        for node in old:
            if node in freed:
                origin = sequences.origin(node._sequence_nr())
                forwards = sequences.forwards_since(earlier.sequence)
                carried = events.CarriedNode(node.name(), origin.stack, origin.step, forwards)
                self._writer.emit(carried)
                return

    def find_non_finite(self) -> None:
        """Record the earliest node that saved a NaN or an infinity."""
        nodes = sorted(self._nodes(), key=lambda node: node._sequence_nr())
        for saved in self._saved.of(nodes):
            if self._tensor_reader.is_non_finite(saved.tensor, _ELEMENTS_SEARCHED):
                self._report([(saved, self._describe(saved)._replace(non_finite=True))])
                return

    def _nodes(self) -> list[Node]:
        """Return the graph's nodes, breadth first from the roots."""
        nodes = list(dict.fromkeys(filter(None, map(_node_of, self._outputs))))
        seen = set(nodes)
        for node in nodes:
            for following, _ in node.next_functions:
                if following is not None and following not in seen and len(nodes) < _MAX_NODES:
                    seen.add(following)
                    nodes.append(following)
        return nodes

    def _needed(self, nodes: list[Node]) -> set[Node]:
        """Return the nodes that pass a gradient towards `inputs` through an activation.

        Only at those does a layer's saved weight enter the result.
        """
        leaves = {id(target) for target in self._inputs}
        leads_to_input = set(filter(None, map(_node_of, self._inputs)))
        leads_to_input.update(
            node for node in nodes if _is_leaf(node) and id(node.variable) in leaves
        )
        # A parameter, or a transpose or cast of one.
        weights = {n for n in nodes if _is_leaf(n) and isinstance(n.variable, torch.nn.Parameter)}
        needed = set()
        for node in sorted(nodes, key=lambda node: node._sequence_nr()):
            following = [edge for edge, _ in node.next_functions if edge is not None]
            if len(following) == 1 and following[0] in weights:
                weights.add(node)
            if onward := [edge for edge in following if edge in leads_to_input]:
                leads_to_input.add(node)
                if not weights.issuperset(onward):
                    needed.add(node)
        return needed

    def _report(self, found: list[tuple[Saved, events.SavedTensor]]) -> bool:
        window = self._log
        for saved, described in found[:_MAX_REPORTED]:
            if window is not None:
                op = window.node_ops.get(saved.node._sequence_nr())
                described = described._replace(op=op, tensor=window.tensors.id(saved.tensor))
            self._writer.emit(described)
        return bool(found)

    def _describe(self, saved: Saved) -> events.SavedTensor:
        sequences, sequence = self._sequences, saved.node._sequence_nr()
        parameter = self._parameter_in(saved.tensor)
        stepped = () if parameter is None else tuple(self._stepped_since(sequence, parameter))
        stack, shape = sequences.origin(sequence).stack, safe_inspect.shape_of(saved.tensor)
        return events.SavedTensor(saved.node.name(), stack, shape, parameter, stepped)

    def _stepped_since(self, sequence: int, parameter: int) -> Iterator[int]:
        """Yield the optimizers of a parameter that have surely stepped since a node was made."""
        for _, known in self._models.optimizers.items():
            last_step = self._last_steps.get(known.id, 0)
            if last_step > sequence and parameter in known.parameters:
                if reason := self._sequences.why_unordered(last_step):
                    self._writer.unseen(events.SAVED_TENSORS, reason)
                else:
                    yield known.id

    def _parameter_in(self, tensor: torch.Tensor) -> int | None:
        """Return the id of the parameter that a saved tensor is, or is a view of."""
        if not safe_inspect.has_own_storage(tensor):
            return self._models.parameter_id(tensor)
        sharing = self._parameters_by_storage.get(tensor.untyped_storage()._cdata, [])
        inside = [(start, p) for start, p in sharing if start <= tensor.storage_offset()]
        return max(inside)[1] if inside else None

    @functools.cached_property
    def _parameters_by_storage(self) -> dict[int, list[tuple[int, int]]]:
        found: dict[int, list[tuple[int, int]]] = {}
        for parameter, tensor in self._models.all_parameters().pairs():
            if safe_inspect.has_own_storage(tensor):
                place = (int(tensor.storage_offset()), parameter)
                found.setdefault(tensor.untyped_storage()._cdata, []).append(place)
        return found

    def _storage_id(self, tensor: torch.Tensor) -> int | None:
        return self._log.tensors.storage_id(tensor) if self._log is not None else None


def _node_of(output: Any) -> Node | None:
    return output.grad_fn if safe_inspect.is_a(output, torch.Tensor) else output.node


def _is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"
