from collections.abc import Iterator

from ....replayer.state.calls import Location
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op
from ....traces.records import events, ops
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# The recorder tracks the graphs of five steps, and counts those still alive five steps later.
_MIN_GRAPHS_ALIVE = 4


class GraphRetained(Rule):
    """The autograd graphs of past steps stay alive.

    A tensor with a `grad_fn` keeps its whole graph alive. Adding the loss to a running total,
    appending it to a list, or carrying a hidden state into the next step therefore keeps the graph
    of every step, with whatever backward did not free. With `retain_graph=True` that includes all
    the activations, and each backward also gets slower.

    ## Example

    ```python
    total += loss
    ```

    Use instead:

    ```python
    total += loss.detach()
    ```

    ## Limits

    - A graph must outlive five further steps, so gradient accumulation and short histories are not
      reported.
    - Appending to a list is not recorded, so in that case the finding points at the line that
      computed the tensor.
    """

    needs = (Fact.BACKWARDS, Fact.MODELS, Fact.GRAPH_LIFETIMES, Fact.MEMORY)
    explains = ("memory/growth", "memory/out-of-memory")

    def prepare(self) -> None:
        self._has_count = False
        self._alive: dict[int, tuple[events.GraphsAlive, Location]] = {}  # by stack id
        # The candidates for the line to blame, most telling first.
        self._retaining_backward: BackwardPass | None = None
        self._accumulating_op: Op | None = None
        self._loss_ops: dict[int, Op] = {}  # by the stack id of the backward
        self._op_after_backward: Op | None = None

    def why_not_applicable(self) -> str | None:
        return None if self._has_count else "no line built a graph in enough steps"

    def on_graphs_alive(self, count: events.GraphsAlive, at: Location) -> None:
        self._has_count |= count.across_steps and count.marked >= _MIN_GRAPHS_ALIVE
        if count.across_steps and count.alive >= _MIN_GRAPHS_ALIVE:
            self._alive.setdefault(count.stack, (count, at))

    def on_backward(self, backward: BackwardPass) -> None:
        # Only the latest backward counts: `retain_graph=True` is harmless if a plain backward
        # follows and frees the shared graph.
        if backward.call.event.accumulates and not self._alive:
            self._retaining_backward = backward if backward.call.event.retain_graph else None

    def on_window(self, window: Window) -> None:
        graph_ops = [op for op in window.ops if op.event.grad_enabled and op.reads_attached]
        if self._accumulating_op is None:
            self._accumulating_op = next(filter(_accumulates_across_steps, graph_ops), None)
        for backward in window.passes:
            for source in (source for root in backward.roots for source in root.sources):
                self._loss_ops.setdefault(backward.call.event.stack, source)
        if self._op_after_backward is None:
            late = (op for op in graph_ops if _extends_graph_after_backward(op, window))
            self._op_after_backward = next(late, None)

    def conclude(self) -> Iterator[RawFinding]:
        if not self._alive:
            return
        state = self.state
        count, built_at = next(iter(self._alive.values()))
        at, how, fix = self._cause(built_at)
        note = f"the graphs of {count.alive} earlier steps from this line were still alive"
        evidence = [RawEvidence(built_at, note), RawEvidence(at, how)]
        message = f"the graph of every step stays alive: {how}"
        finding = RawFinding(Severity.WARNING, message, at, evidence, fix)
        for device in self.state.memory.device_types:
            if (found := state.memory.growth(device)) is not None:
                growth, sites = found
                if sites:
                    finding.evidence += _messages.leak_evidence(state, sites[0])
                finding.evidence.append(_messages.growth_evidence(state, device, growth, at))
                finding.has_consequences_as_evidence = True
                if _messages.exhausted_device(state) == device:
                    _messages.mark_fatal(state, finding)
                break
        yield finding

    def _cause(self, built_at: Location) -> tuple[Location, str, str]:
        """Return the line that most likely keeps the graphs, how it does so, and the fix."""
        if self._retaining_backward is not None:
            how = "backward(retain_graph=True) frees nothing, and something carries the graph on"
            fix = "detach() the carried state, and drop retain_graph"
            return self._retaining_backward.call, how, fix
        fix = "keep only its detach() or item()"
        if self._accumulating_op is not None:
            how = "this adds each step's tensor to the last, graph and all"
            return self._accumulating_op, how, fix
        losses = (self._loss_ops[stack] for stack in self._alive if stack in self._loss_ops)
        at = next(losses, None) or self._op_after_backward or built_at
        return at, "the tensor made here is kept with its graph", fix


def _accumulates_across_steps(op: Op) -> bool:
    """Return whether the op reads, with its graph, the same line's output of an earlier step."""
    return any(
        use.autograd_state == ops.HAS_HISTORY
        and source.step < op.step
        and source.event.stack == op.event.stack
        for use in op.inputs
        for source in use.sources
    )


def _extends_graph_after_backward(op: Op, window: Window) -> bool:
    """Return whether the loop itself computes, after a backward, on a tensor from before it."""
    if op.call is not None or not op.outputs or op.name == "detach":
        return False
    return any(
        source.order < backward.call.order < op.order
        for source in op.parents
        for backward in window.passes
    )
