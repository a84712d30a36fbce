"""Runs a captured graph, and follows each non-finite value back to the op that made it.

A model may make such values on purpose, or make them and drop them again. So the one to report is
not the first of the step, but the one that reaches the loss or a weight's gradient.
"""

import bisect
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...traces.records import captures, events
from ..reexecute.partial_graph import tensors_in
from . import runtime
from .graph import CapturedGraph
from .outcome import Origin, Range, Source


@dataclass
class Taint:
    """The cause of a tensor's non-finite values. One that `is_meant` is only a mask so far."""

    node: fx.Node
    order: int
    origin: Origin
    is_meant: bool = False


class WrongLayout(Exception):
    """A tensor is not of the shape or the dtype that was recorded for it."""


class Interpreter(fx.Interpreter):
    """`found` is the taint that reached the loss or a gradient.

    Without a backward, `latest` is that of the last result that needs a gradient.
    `node` is the one that is running, and `inputs` are those of the last op.
    """

    def __init__(self, built: CapturedGraph) -> None:
        super().__init__(fx.GraphModule(torch.nn.Module(), built.graph))
        self.extra_traceback = False
        self.node: fx.Node | None = None
        self.inputs: list[Range] = []
        self.found: Taint | None = None
        self.latest: Taint | None = None
        self.loss: float | None = None
        self.ops = 0
        self.weights: dict[str, torch.Tensor] = {}
        self.reductions: list[tuple[Any, float]] = []  # each call, and its result
        self.batch_size = 0
        self._built = built
        self._taints: dict[int, Taint] = {}  # by the address of a storage
        # The first sequence number that each op's autograd nodes can have, with the op.
        self._sequences: list[int] = []
        self._ran: list[tuple[fx.Node, list[Range]]] = []

    def run_node(self, n: fx.Node) -> Any:
        self.node, source = n, self._built.sources.get(n)
        if n.target is runtime.backward:
            return self._backward(n)
        if source is None:
            value = self._checked(n, super().run_node(n))
            if n.target is runtime.with_strides and (taint := self._taint(self.env[n.args[0]])):  # type: ignore[index]
                self._taints[value.untyped_storage()._cdata] = taint
            return value
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        tensors = [] if source.role else [t for _, t in tensors_in([*args, *kwargs.values()])]
        self.inputs = [range_of(tensor) for tensor in tensors]
        pairs = zip(tensors, self.inputs, strict=True)
        taints = [t for tensor, r in pairs if r.nans + r.infinities and (t := self._taint(tensor))]
        self._sequences.append(torch.autograd._get_sequence_nr())
        self._ran.append((n, self.inputs))
        value = self._checked(n, super().run_node(n))
        self.ops += not source.role
        results = [tensor for _, tensor in tensors_in(value)]
        is_list = isinstance(value, list)  # the other results of an op are its statistics
        for result in results if is_list else results[:1]:
            self._follow(n, source, result, taints, _has_infinite_number((args, kwargs)))
        self._note(source, (n.target, args, kwargs), tensors, results)
        return value

    def _checked(self, node: fx.Node, value: Any) -> Any:
        layout = self._built.layouts.get(node)
        found = getattr(value, "shape", None), getattr(value, "dtype", None)
        if layout is not None and found != (layout.shape, layout.dtype):
            raise WrongLayout(
                f"a tensor is {found}, and was {layout.shape, layout.dtype} in the job"
            )
        return value

    def _taint(self, tensor: torch.Tensor) -> Taint | None:
        return self._taints.get(tensor.untyped_storage()._cdata)

    def _follow(
        self, node: fx.Node, source: Source, result: torch.Tensor, taints: list[Taint], fills: bool
    ) -> None:
        """Pass the inputs' taint on to a result that is not finite, or give it one of its own."""
        self.latest = None if result.requires_grad else self.latest
        if is_finite(result):
            return
        inherited = min(taints, key=lambda taint: (taint.is_meant, taint.order), default=None)
        has_only_minus_infinity = bool(result.max() < math.inf)
        if inherited is None or (inherited.is_meant and not has_only_minus_infinity):
            origin = Origin(source, self.inputs, tuple(result.shape), rows_of(result))
            origin.mask = inherited.origin.source if inherited else None
            is_meant = has_only_minus_infinity and (fills or source.role != "")
            is_meant |= fills and not result.isnan().any()
            inherited = Taint(node, len(self._ran), origin, is_meant)
        self._taints[result.untyped_storage()._cdata] = inherited
        if result.requires_grad and not inherited.is_meant:
            self.latest = inherited

    def _note(
        self, source: Source, call: Any, inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> None:
        """Keep what explains a spike: the weights, the batch's size, and the terms of the loss."""
        if source.role == captures.WEIGHT:
            self.weights[source.name] = results[0]
        elif source.role == captures.INPUT and results[0].dim():
            self.batch_size = self.batch_size or len(results[0])
        elif results and inputs and results[0].numel() == 1 < inputs[0].numel():
            self.reductions.append((call, abs(results[0].item()) * results[0].requires_grad))

    def _backward(self, node: fx.Node) -> None:
        roots = [self.env[root] for root in self._built.roots]
        self.loss = roots[0].item() if len(roots) == 1 and roots[0].numel() == 1 else None
        tainted = (self._taint(root) for root in roots if not is_finite(root))
        self.found = next(tainted, None)
        if self.found is not None:
            return
        passed_on: dict[Any, Taint] = {}
        nodes = list({root.grad_fn for root in roots} - {None})
        seen = set(nodes)
        for each in nodes:
            each.register_hook(functools.partial(self._after_node, each, passed_on))
            following = {edge for edge, _ in each.next_functions} - seen - {None}
            nodes += [edge for edge in following if edge.next_functions]
            seen |= following
        super().run_node(node)
        leaves = [leaf for leaf in passed_on if hasattr(leaf, "variable")]
        reached = (passed_on[leaf] for leaf in leaves if not is_finite(leaf.variable.grad))
        self.found = min(reached, key=lambda taint: -taint.order, default=None)

    def _after_node(self, node: Any, passed_on: dict[Any, Taint], made: Any, given: Any) -> None:
        for (edge, _), gradient in zip(node.next_functions, made, strict=False):
            if edge is None or gradient is None or is_finite(gradient):
                continue
            if node not in passed_on:
                order = bisect.bisect_right(self._sequences, node._sequence_nr())
                op, inputs = self._ran[order - 1]
                shape, rows = tuple(gradient.shape), rows_of(gradient)
                origin = Origin(self._built.sources[op], inputs, shape, rows, in_backward=True)
                passed_on[node] = Taint(op, order, origin)
            passed_on.setdefault(edge, passed_on[node])


def is_finite(tensor: torch.Tensor | None) -> bool:
    return tensor is None or tensor.is_sparse or bool(tensor.detach().isfinite().all())


def range_of(tensor: torch.Tensor) -> Range:
    values = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    nans = infinities = 0
    if not is_finite(values):
        nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
        values = values[values.isfinite()]
    low, high = (float(each) for each in values.aminmax()) if values.numel() else (None, None)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Range(tuple(tensor.shape), dtype, low, high, nans, infinities)


def rows_of(tensor: torch.Tensor) -> list[int]:
    """Return the first rows that have a NaN or, if none has, an infinity."""
    if not tensor.dim():
        return []
    flags = tensor.isnan() if tensor.isnan().any() else tensor.isinf()
    rows = flags.reshape(len(tensor), -1).any(1).nonzero().flatten()
    return rows[: events.MAX_NON_FINITE_ROWS].tolist()


def _has_infinite_number(arguments: Any) -> bool:
    numbers: list[Any] = []
    fx.node.map_aggregate(arguments, numbers.append)
    return any(type(number) is float and math.isinf(number) for number in numbers)
