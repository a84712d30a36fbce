"""Builds the fx graph of an op window by a trial run on meta tensors.

Translating each recorded op into a node would give a graph that fails for reasons of its own. Some
ops have no meta kernel, some read values, some return other shapes on meta, and no table says
which. So each op is run as its node is added. An op that works is kept. One that does not is
*substituted*: its outputs become stand-ins with the recorded shapes, which still pass gradients on.
An op that raises is kept only if the job's op raised too, and then it is the reproduction of the
failure.

Backward is run by real autograd, since its checks are what reproduce errors such as an overwritten
saved tensor. But an op whose forward ran may turn out to have no backward on meta, and by then
later nodes depend on its result. So hooks track which op's autograd node is running. If backward
raises an error that the job did not, that op is excluded, and the whole trial starts again with the
op substituted.
"""

import bisect
import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..state.definitions import members
from ..state.op_window import BackwardPass
from ..state.ops import Op
from . import allowed_ops, arguments, outcome, runtime
from .outcome import OpCounts
from .partial_graph import PartialGraph, tensors_in
from .select_window import SelectedWindow, failure_of

# Each operator whose backward does not run on meta costs one more trial run.
_MAX_TRIAL_RUNS = 12


@dataclass
class BuiltGraph:
    """A finished graph.

    `failing` is the node that raised the recorded failure in the trial run. If that node is a
    backward, `node_op` is the op whose autograd node raised.
    """

    graph: fx.Graph
    counts: OpCounts = field(default_factory=OpCounts)
    failing: fx.Node | None = None
    node_op: Op | None = None


class _Restart(Exception):
    """Raised to restart the trial run, after another op has been excluded."""


def build(selected: SelectedWindow) -> BuiltGraph:
    """Return the graph of a window, after as many trial runs as it takes."""
    excluded: set[tuple[int, int | None]] = set()
    with isolated():
        for _ in range(_MAX_TRIAL_RUNS - 1):
            with contextlib.suppress(_Restart), torch.enable_grad():
                return _TrialRun(selected, excluded, is_last=False).run()
        return _TrialRun(selected, excluded, is_last=True).run()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run under real autograd whatever the caller's mode, and hide warnings meant for the job."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore")
        yield


class _TrialRun:
    """One attempt to build the graph.

    `excluded` holds the operators to substitute, each with a stack's id, or with None for every
    stack. The last attempt excludes no more, and skips a backward that fails.
    """

    def __init__(
        self, selected: SelectedWindow, excluded: set[tuple[int, int | None]], is_last: bool
    ) -> None:
        self._selected, self._excluded, self._is_last = selected, excluded, is_last
        self._partial = PartialGraph()
        self._built = BuiltGraph(self._partial.graph)
        self._counts = self._built.counts
        # Each op, after the first sequence number that its autograd nodes can have.
        self._ops_by_sequence: list[tuple[int, Op]] = []
        self._running_op: Op | None = None  # the op whose autograd node is running

    def run(self) -> BuiltGraph:
        failing = self._selected.failing
        for action in self._selected.actions:
            if failure_of(action) is not None and action is not failing:
                # A backward that raised only because the failing op ran inside it is not counted.
                if failure_of(action) is not self._selected.failure:
                    self._counts.caught += 1
            elif isinstance(action, Op):
                self._op(action)
            else:
                self._backward(action)
        self._partial.set_grad_enabled(True)
        self._partial.graph.output(None)
        return self._built

    def _op(self, op: Op) -> None:
        partial, name = self._partial, self._selected.operator(op)
        # Autograd detaches an output to save it, before that output has its history.
        with_graph = op.event.grad_enabled and op.name != "detach"
        inputs = {use.tensor.id: partial.read(use, with_graph) for use in op.inputs}
        sources = list(inputs.values()) if op.event.grad_enabled else []
        partial.set_grad_enabled(op.event.grad_enabled)
        self._ops_by_sequence.append((torch.autograd._get_sequence_nr(), op))
        if (node := self._attempt(op, inputs)) is None:
            self._counts.substituted[name] += 1
            self._substitute(op, inputs, sources)
            return
        node.meta.update(op=op.number, step=op.step, module=op.event.module)
        self._counts.executed += 1
        if not self._bind_outputs(op, node, sources):
            self._counts.adjusted[name] += 1

    def _attempt(self, op: Op, inputs: dict[int, fx.Node]) -> fx.Node | None:
        """Run an op on meta, and return its node, or None if it must be substituted.

        An op that raises gets a node only if that reproduces the recorded failure.
        """
        partial, event, name = self._partial, op.event, self._selected.operator(op)
        overload = allowed_ops.resolve(name)
        is_excluded = self._excluded & {(event.operator, None), (event.operator, event.stack)}
        if overload is None or is_excluded:
            return None
        try:
            args, kwargs = arguments.bind(overload, event, inputs.__getitem__)
            values, keywords = partial.evaluate((args, kwargs))
            arguments.check_pieces(overload, values, keywords)
        except (arguments.UnusableArguments, KeyError):
            return None
        try:
            return partial.append(overload, args, kwargs, overload(*values, **keywords))
        except Exception as error:
            # An operator that also fails where the job's did not proves nothing by failing here.
            is_credible = name not in self._counts.substituted
            if is_credible and op.failure and outcome.is_same_op_failure(op.failure, error):
                self._built.failing = partial.append(overload, args, kwargs)
                return self._built.failing
            return None

    def _bind_outputs(self, op: Op, node: fx.Node, sources: list[fx.Node]) -> bool:
        """Bind an op's results to the recorded tensors, and return whether all of them matched.

        A result that differs gets a stand-in. Meta kernels differ mostly in the size of their
        workspaces.
        """
        partial = self._partial
        results = list(tensors_in(partial.values[node]))
        as_recorded = True
        for position, tensor in enumerate(op.outputs):
            layout = arguments.layout_of(tensor)
            # A backward kernel may return gradients that the real one left out.
            while len(results) > len(op.outputs) and not _fits(results[position][1], layout):
                del results[position]
            if position < len(results) and _fits(results[position][1], layout):
                partial.keep(tensor, partial.pick(node, results[position][0]))
            else:
                partial.add_stand_in(tensor, sources)
                as_recorded = False
        return as_recorded

    def _substitute(self, op: Op, inputs: dict[int, fx.Node], sources: list[fx.Node]) -> None:
        """Imitate an op that cannot run: bump the version of what it wrote, and add its outputs."""
        # Collectives and fused optimizers write without telling autograd.
        if op.namespace == "aten" and not op.name.startswith("_fused_"):
            for written in op.event.writes:
                if written in inputs:
                    self._partial.call(runtime.overwrite, inputs[written])
        for tensor in op.outputs:
            if not self._partial.holds(tensor):
                self._partial.add_stand_in(tensor, sources)

    def _backward(self, backward: BackwardPass) -> None:
        partial, event = self._partial, backward.call.event
        if not backward.roots:
            self._counts.skipped_passes += 1
            return
        roots = [partial.read(root, with_graph=True) for root in backward.roots]
        inputs, retain_graph = None, event.retain_graph
        if event.limited:
            known = (partial.parameters.get(number) for number in members(backward.written))
            inputs = [node for node in known if node and partial.values[node].requires_grad] or None
            # Without its `inputs`, this backward covers more of the graph than the job's did, and
            # must not free the extra part.
            if inputs is None and not outcome.is_about_freed_graph(self._selected.failure):
                retain_graph = True
        args = (roots, retain_graph, inputs) if inputs else (roots, retain_graph)
        try:
            with self._tracking_nodes(partial.evaluate(roots)):
                runtime.backward(*partial.evaluate(args))
        except Exception as error:
            if not outcome.is_same_backward_failure(backward, error, self._running_op):
                self._exclude_and_restart(error)
                self._counts.skipped_passes += 1
                return
            self._built.failing = partial.append(runtime.backward, args, {})
            self._built.node_op = self._running_op
        else:
            partial.append(runtime.backward, args, {})
        self._counts.backward_passes += 1

    def _exclude_and_restart(self, error: Exception) -> None:
        """Exclude the op whose autograd node raised an error that the job did not, and restart.

        Either meta lacks a kernel, and the operator is excluded everywhere. Or the job escaped one
        of autograd's checks, through `.data` or saved-tensor hooks, which a window does not show.
        Then it is excluded only at this stack.
        """
        if self._running_op is not None and not self._is_last:
            event = self._running_op.event
            key = (event.operator, event.stack if outcome.is_autograd_check(error) else None)
            if key not in self._excluded:
                self._excluded.add(key)
                raise _Restart

    @contextlib.contextmanager
    def _tracking_nodes(self, roots: list[torch.Tensor]) -> Iterator[None]:
        """Hook every autograd node below `roots`, so that `_running_op` follows the backward."""
        self._running_op = None
        nodes: list[Any] = list({root.grad_fn for root in roots} - {None})
        seen = set(nodes)
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                hook = functools.partial(self._on_node, node._sequence_nr())
                hooks.callback(node.register_prehook(hook).remove)
                for following, _ in node.next_functions:
                    if following is not None and following.next_functions and following not in seen:
                        seen.add(following)
                        nodes.append(following)
            yield

    def _on_node(self, sequence: int, gradients: object) -> None:
        position = bisect.bisect_right(self._ops_by_sequence, sequence, key=lambda pair: pair[0])
        self._running_op = self._ops_by_sequence[position - 1][1] if position else None


def _fits(value: torch.Tensor, layout: arguments.Layout) -> bool:
    return value.is_meta and value.shape == layout.shape and value.dtype == layout.dtype
