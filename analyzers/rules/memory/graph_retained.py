from collections.abc import Iterator

from ....replayer.state.calls import Location
from ....replayer.state.memory import CUDA, HOST
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op
from ....traces.records import events, ops
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# The recorder marks five steps' graphs and counts them five steps later.
_MIN_ALIVE = 4


class GraphRetained(Rule):
    """The autograd graphs of past steps stay alive.

    A tensor with a `grad_fn` keeps its whole graph. Adding it to a running total, appending it to a
    list or carrying it into the next step keeps every step's graph, with whatever backward did not
    free. With `retain_graph=True` that is all its activations, and each backward gets slower too.

    ## Example

    ```python
    total += loss
    ```

    Use instead:

    ```python
    total += loss.detach()
    ```

    ## Limits

    A graph must outlive five further steps, so accumulation and short histories are left alone. A
    list leaves no mark of the line that appends to it: the finding then points at the tensor.
    """

    probes = ("lifetimes", "backward", "modules", "memory")
    reads_gradients = False
    explains = ("memory/growth", "memory/out-of-memory")

    def prepare(self) -> None:
        self._alive: dict[int, tuple[events.GraphsAlive, Location]] = {}  # by stack
        self._retaining: BackwardPass | None = None
        self._carriers: list[Op] = []
        self._losses: dict[int, Op] = {}  # by backward stack
        self._late: list[Op] = []

    def on_graphs_alive(self, count: events.GraphsAlive, at: Location) -> None:
        if count.across_steps and count.alive >= _MIN_ALIVE:
            self._alive.setdefault(count.stack, (count, at))

    def on_backward(self, backward: BackwardPass) -> None:
        """One that is followed by a plain backward in the same step only shares its graph."""
        if backward.call.event.accumulates and not self._alive:
            self._retaining = backward if backward.call.event.retain_graph else None

    def on_window(self, window: Window) -> None:
        live = [op for op in window.ops if op.event.grad_enabled and op.reads_attached]
        self._carriers += [op for op in live if _builds_on_itself(op)][:1]
        for backward in window.passes:
            for source in (source for root in backward.roots for source in root.sources):
                self._losses.setdefault(backward.call.event.stack, source)
        after = (op for op in live if op.call is None and _outlives_backward(op, window))
        self._late = self._late or [op for op in after if op.outputs and op.name != "detach"][:1]

    def conclude(self) -> Iterator[RawFinding]:
        if not self._alive:
            return
        state = self.state
        count, made = next(iter(self._alive.values()))
        at, how, fix = self._cause(made)
        clues = [
            RawEvidence(
                made, f"the graphs of {count.alive} earlier steps from this line were still alive"
            ),
            RawEvidence(at, how),
        ]
        diagnosis = RawFinding(
            Severity.WARNING, f"the graph of every step stays alive: {how}", at, clues, fix
        )
        for device in (CUDA, HOST):
            if (found := state.memory.growth(device)) is not None:
                clues += [_messages.site_clue(state, site) for site in found[1][:1]]
                clues.append(_messages.climb_clue(state, device, found[0], at))
                if _messages.exhausted(state) == device:
                    _messages.mark_fatal(state, diagnosis)
                break
        yield diagnosis

    def _cause(self, made: Location) -> tuple[Location, str, str]:
        fix = "keep only its detach() or item()"
        if self._retaining is not None:
            how = "backward(retain_graph=True) frees nothing, and something carries the graph on"
            return self._retaining.call, how, "detach() the carried state, and drop retain_graph"
        if self._carriers:
            return self._carriers[0], "this adds each step's tensor to the last, graph and all", fix
        loss = next((self._losses[stack] for stack in self._alive if stack in self._losses), None)
        return (
            loss or next(iter(self._late), made),
            "the tensor made here is kept with its graph",
            fix,
        )


def _builds_on_itself(op: Op) -> bool:
    """Whether it reads, with its graph, what the same line made in an earlier step."""
    return any(
        use.autograd_state == ops.HAS_HISTORY
        and source.step < op.step
        and source.event.stack == op.event.stack
        for use in op.inputs
        for source in use.sources
    )


def _outlives_backward(op: Op, window: Window) -> bool:
    made = (source.order for source in op.parents)
    return any(
        order < backward.call.order < op.order for order in made for backward in window.passes
    )
