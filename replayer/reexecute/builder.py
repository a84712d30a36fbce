"""Builds a window's graph by rehearsing it, since only a trial tells which ops run on meta."""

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
from .partial_graph import Stage, tensors_in
from .select_window import SelectedWindow, failure_of

# A rehearsal starts again for each operator whose backward turns out not to run on meta.
_MAX_REHEARSALS = 12


@dataclass
class Built:
    """`failing` is the node that raised the recorded failure in rehearsal, at `node_op`'s node."""

    graph: fx.Graph
    counts: OpCounts = field(default_factory=OpCounts)
    failing: fx.Node | None = None
    node_op: Op | None = None


class _StartAgain(Exception):
    """Another op has been set aside."""


def build(excerpt: SelectedWindow) -> Built:
    set_aside: set[tuple[int, int | None]] = set()
    with isolated():
        for _ in range(_MAX_REHEARSALS - 1):
            with contextlib.suppress(_StartAgain), torch.enable_grad():
                return _Rehearsal(excerpt, set_aside, is_last=False).run()
        return _Rehearsal(excerpt, set_aside, is_last=True).run()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Under real autograd whatever the caller's mode, and without warnings meant for the job."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore")
        yield


class _Rehearsal:
    """`set_aside` holds operator ids that are not to run: at one stack, or (None) at any."""

    def __init__(
        self, excerpt: SelectedWindow, set_aside: set[tuple[int, int | None]], is_last: bool
    ) -> None:
        self._excerpt, self._set_aside, self._is_last = excerpt, set_aside, is_last
        self._stage = Stage()
        self._built = Built(self._stage.graph)
        self._tally = self._built.counts
        self._makers: list[tuple[int, Op]] = []  # with the first sequence number of their nodes
        self._reached: Op | None = None  # whose node the running backward has come to

    def run(self) -> Built:
        failing = self._excerpt.failing
        for action in self._excerpt.actions:
            if failure_of(action) is not None and action is not failing:
                # A backward that the failing op ended has no failure of its own.
                self._tally.caught += failure_of(action) is not self._excerpt.failure
            elif isinstance(action, Op):
                self._op(action)
            else:
                self._backward(action)
        self._stage.set_grad_enabled(True)
        self._stage.graph.output(None)
        return self._built

    def _op(self, op: Op) -> None:
        stage, name = self._stage, self._excerpt.operator(op)
        # Autograd detaches an output to save it, before that output has its history.
        with_graph = op.event.grad_enabled and op.name != "detach"
        inputs = {use.tensor.id: stage.read(use, with_graph) for use in op.inputs}
        sources = list(inputs.values()) if op.event.grad_enabled else []
        stage.set_grad_enabled(op.event.grad_enabled)
        self._makers.append((torch.autograd._get_sequence_nr(), op))
        if (node := self._attempt(op, inputs)) is None:
            self._tally.substituted[name] += 1
            self._substitute(op, inputs, sources)
            return
        node.meta.update(op=op.number, step=op.step, module=op.event.module)
        self._tally.executed += 1
        if not self._take_outputs(op, node, sources):
            self._tally.adjusted[name] += 1

    def _attempt(self, op: Op, inputs: dict[int, fx.Node]) -> fx.Node | None:
        """The op's node, if it does on meta what it did then or has no recorded result."""
        stage, event, name = self._stage, op.event, self._excerpt.operator(op)
        overload = allowed_ops.resolve(name)
        is_set_aside = self._set_aside & {(event.operator, None), (event.operator, event.stack)}
        if overload is None or is_set_aside:
            return None
        try:
            args, kwargs = arguments.bind(overload, event, inputs.__getitem__)
            values, keywords = stage.evaluate((args, kwargs))
            arguments.check_pieces(overload, values, keywords)
        except (arguments.Unusable, KeyError):
            return None
        try:
            return stage.append(overload, args, kwargs, overload(*values, **keywords))
        except Exception as error:
            # An operator that also fails where the job's did not proves nothing by failing here.
            is_credible = name not in self._tally.substituted
            if is_credible and op.failure and outcome.is_same_op_failure(op.failure, error):
                self._built.failing = stage.append(overload, args, kwargs)
                return self._built.failing
            return None

    def _take_outputs(self, op: Op, node: fx.Node, sources: list[fx.Node]) -> bool:
        """Whether all were as recorded. Kernels differ, mostly in the size of their workspaces."""
        stage = self._stage
        results = list(tensors_in(stage.values[node]))
        as_recorded = True
        for position, tensor in enumerate(op.outputs):
            layout = arguments.layout_of(tensor)
            # A backward kernel may return gradients that the real one left out.
            while len(results) > len(op.outputs) and not _fits(results[position][1], layout):
                del results[position]
            if position < len(results) and _fits(results[position][1], layout):
                stage.keep(tensor, stage.pick(node, results[position][0]))
            else:
                stage.invent(tensor, sources)
                as_recorded = False
        return as_recorded

    def _substitute(self, op: Op, inputs: dict[int, fx.Node], sources: list[fx.Node]) -> None:
        # Collectives and fused optimizers write without telling autograd.
        if op.namespace == "aten" and not op.name.startswith("_fused_"):
            for written in op.event.writes:
                if written in inputs:
                    self._stage.call(runtime.overwrite, inputs[written])
        for tensor in op.outputs:
            if not self._stage.holds(tensor):
                self._stage.invent(tensor, sources)

    def _backward(self, backward: BackwardPass) -> None:
        stage, event = self._stage, backward.call.event
        if not backward.roots:
            self._tally.skipped_passes += 1
            return
        roots = [stage.read(root, with_graph=True) for root in backward.roots]
        inputs, retain_graph = None, event.retain_graph
        if event.limited:
            known = (stage.parameters.get(number) for number in members(backward.written))
            inputs = [node for node in known if node and stage.values[node].requires_grad] or None
            # With its inputs unknown it covers more than it did, and must not free all that.
            if inputs is None and not outcome.is_about_freed_graph(self._excerpt.failure):
                retain_graph = True
        args = (roots, retain_graph, inputs) if inputs else (roots, retain_graph)
        try:
            with self._following(stage.evaluate(roots)):
                runtime.backward(*stage.evaluate(args))
        except Exception as error:
            if not outcome.is_same_backward_failure(backward, error, self._reached):
                self._blame(error)
                self._tally.skipped_passes += 1
                return
            self._built.failing = stage.append(runtime.backward, args, {})
            self._built.node_op = self._reached
        else:
            stage.append(runtime.backward, args, {})
        self._tally.backward_passes += 1

    def _blame(self, error: Exception) -> None:
        """The job did not fail so: meta lacks a kernel, or the job escaped a check of autograd's.

        It can do that through `.data` or hooks on saved tensors, which a window does not show.
        """
        if self._reached is not None and not self._is_last:
            event = self._reached.event
            key = (event.operator, event.stack if outcome.is_autograd_check(error) else None)
            if key not in self._set_aside:
                self._set_aside.add(key)
                raise _StartAgain

    @contextlib.contextmanager
    def _following(self, roots: list[torch.Tensor]) -> Iterator[None]:
        """Keeps `_reached` up to date."""
        self._reached = None
        nodes: list[Any] = list({root.grad_fn for root in roots} - {None})
        seen = set(nodes)
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                reach = functools.partial(self._reach, node._sequence_nr())
                hooks.callback(node.register_prehook(reach).remove)
                for following, _ in node.next_functions:
                    if following is not None and following.next_functions and following not in seen:
                        seen.add(following)
                        nodes.append(following)
            yield

    def _reach(self, sequence: int, gradients: object) -> None:
        position = bisect.bisect_right(self._makers, sequence, key=lambda maker: maker[0])
        self._reached = self._makers[position - 1][1] if position else None


def _fits(value: torch.Tensor, layout: arguments.Layout) -> bool:
    return value.is_meta and value.shape == layout.shape and value.dtype == layout.dtype
