"""Finds forwards that use a copy of a weight from before its last update."""

from ....replayer.state.op_window import Window, behind
from ....replayer.state.ops import Op
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class StaleWeights(Rule):
    """The forward keeps using a copy of a weight, although the optimizer has changed the weight.

    The gradients still reach the weight, so it moves, but they are those of the old copy. One
    `autocast` region casts each weight once, and keeps the result until the region ends. A matrix
    that is built from parameters once, and cached, goes stale in the same way.

    ## Example

    ```python
    with torch.autocast("cuda"):
        for batch in loader:
            loss_of(batch).backward()
            optimizer.step()
    ```

    Use instead:

    ```python
    for batch in loader:
        with torch.autocast("cuda"):
            loss = loss_of(batch)
        loss.backward()
        optimizer.step()
    ```

    ## Limits

    - One op window must hold both the copy and its use after a step, as the first window does.
    - A detached copy may be a target network or a frozen reference, and is not reported.
    """

    needs = (Fact.BACKWARDS, Fact.UPDATES, Fact.OPS)
    min_updates = 2
    explains = ("memory/graph-retained",)

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            earlier = [p for p in window.passes if p.call.order < backward.call.order]
            steps = [(id, step) for each in earlier for id, step in each.stepped_by.items()]
            if not steps or not backward.stepped_by or backward.call.failure:
                continue
            for op in sorted(behind(backward), key=lambda op: op.number):
                for copy in _copies_read_by(op):
                    for id, step in steps:
                        optimizer = self.state.optimizers[id]
                        stale = copy.parameters & optimizer.parameters & backward.written
                        if stale and copy.order < step.order < op.order:
                            names = self.state.parameters.names(stale)
                            evidence = [
                                RawEvidence(copy, f"{copy.name.strip('_')} copied {names}"),
                                RawEvidence(
                                    step, f"{messages.step(optimizer)} changed the original"
                                ),
                                RawEvidence(op, "the next forward read the old copy"),
                            ]
                            message = (
                                f"the forward uses a copy of {names} from before the last step"
                            )
                            finding = RawFinding(Severity.ERROR, message, op, evidence, _fix(copy))
                            self.report(backward.call.event.stack, finding)
                            return


def _copies_read_by(op: Op) -> list[Op]:
    """Return the ops that made this one's inputs from parameters alone, in memory of their own."""
    return [
        source
        for use in op.inputs
        if use.attached and op.event.grad_enabled
        for source in use.sources[:1]
        if source.inputs and all(each.tensor.parameter is not None for each in source.inputs)
        if use.tensor.storage not in (None, *(each.tensor.storage for each in source.inputs))
        if len(use.sources) == 1 and use.tensor.shape
    ]


def _fix(copy: Op) -> str:
    if copy.name == "_to_copy":
        return "leave torch.autocast after each forward, or make the cast anew in each"
    return "compute it from the parameters in each forward"
