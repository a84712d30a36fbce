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
from .graph_nodes import MAX_NODES, NodePlaces, is_leaf, node_of, nodes_behind
from .saved_tensors import Node, Saved, SavedTensors

_MAX_REPORTED = 64


class WalkServices(NamedTuple):
    writer: EventWriter
    models: ModelRegistry
    sequences: AutogradSequence
    places: NodePlaces
    window: CurrentWindow
    saved: SavedTensors


class GraphWalk:
    """The graph behind the `outputs` of one backward pass, which `inputs` may limit."""

    def __init__(
        self, services: WalkServices, outputs: Sequence[Any], inputs: Sequence[Any]
    ) -> None:
        self._writer, self._models, self._sequences, self._places, window, self._saved = services
        self._log = window.log
        self._last_steps = self._sequences.last_steps
        self._outputs = outputs
        self._inputs = inputs

    def record_graph(self) -> bool:
        """Record the graph's leaves, and saved tensors that changed without autograd noticing.

        A fused optimizer or a write through `.data` bumps no version counter, so the backward pass
        silently uses the new values. Return whether there was such a tensor.
        """
        nodes = nodes_behind(self._outputs)
        if self._log is not None:
            self._places.learn(nodes, self._log)
        leaves = [node.variable for node in nodes if is_leaf(node)]
        leaves += [o for o in self._outputs if node_of(o) is None and o.requires_grad]
        ids = [self._models.parameter_id(leaf) for leaf in leaves]
        weights = sum(
            known is not None or isinstance(leaf, torch.nn.Parameter)
            for leaf, known in zip(leaves, ids, strict=True)
        )
        reached = self._writer.parameter_set(sorted(known for known in ids if known is not None))
        if len(nodes) < MAX_NODES:
            self._writer.emit(events.Graph(len(nodes), reached, weights, len(leaves) - weights))
        else:
            self._writer.unseen(events.SAVED_TENSORS, f"a graph has over {MAX_NODES:,} nodes")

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
        nodes = nodes_behind(self._outputs)
        outdated = self._saved.outdated(nodes)
        self._report([(s, self._describe(s)._replace(outdated=True)) for s in outdated])
        sequences = self._sequences
        earlier = sequences.last_backward
        if earlier is None or sequences.why_unordered(earlier.sequence):
            return
        old = [n for n in nodes if not is_leaf(n) and n._sequence_nr() < earlier.sequence]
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

    def _needed(self, nodes: list[Node]) -> set[Node]:
        """Return the nodes that pass a gradient towards `inputs` through an activation.

        Only at those does a layer's saved weight enter the result.
        """
        leaves = {id(target) for target in self._inputs}
        leads_to_input = set(filter(None, map(node_of, self._inputs)))
        leads_to_input.update(
            node for node in nodes if is_leaf(node) and id(node.variable) in leaves
        )
        # A parameter, or a transpose or cast of one.
        weights = {n for n in nodes if is_leaf(n) and isinstance(n.variable, torch.nn.Parameter)}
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
