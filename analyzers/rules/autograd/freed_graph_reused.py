"""Finds the tensor that led a backward into a graph which an earlier backward had freed."""

from ....replayer import torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.op_window import BackwardPass, behind
from ....traces.records import ops
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class FreedGraphReused(Rule):
    """Backward reached a graph that an earlier backward had already freed.

    Backward frees the tensors that the graph saved. A tensor that outlives its step, such as a
    recurrent state, a cached encoding or a running loss total, still leads into that graph, and the
    next backward fails when it gets there. torch suggests `retain_graph=True`, which is seldom the
    right fix.

    ## Example

    ```python
    for chunk in chunks:
        output, hidden = rnn(chunk, hidden)
        criterion(output).backward()
    ```

    Use instead:

    ```python
    for chunk in chunks:
        output, hidden = rnn(chunk, hidden)
        hidden = hidden.detach()
        criterion(output).backward()
    ```

    ## Limits

    Outside an op window, the line that made the tensor is not known. The finding then points at the
    forward that came before it.
    """

    needs = (Fact.BACKWARDS,)

    def on_backward(self, backward: BackwardPass) -> None:
        failure = backward.call.failure
        if failure is not None and torch_errors.is_freed_graph(failure):
            self.report(backward.call.event.stack, self._describe(backward))

    def _describe(self, backward: BackwardPass) -> RawFinding:
        carried, earlier = backward.carried, self.state.last_backward
        failure = backward.call.failure
        assert failure is not None
        evidence = []
        origin = None
        if carried is not None and (stack := self.state.definitions.stack(carried.stack)):
            origin = Location(stack, carried.step, 0)
            evidence.append(
                RawEvidence(
                    origin, f"{messages.node_name(carried.node)} made a tensor with a graph"
                )
            )
        if earlier is not None:
            evidence.append(
                RawEvidence(earlier.call, "backward ran through that graph and freed it")
            )
        evidence += [
            RawEvidence(forward, "a new forward ran") for forward in backward.forwards[-1:]
        ]
        evidence.append(
            RawEvidence(backward.call, f"backward reached it again and raised {failure.name}")
        )
        is_same_line = earlier is not None and earlier.call.event.stack == backward.call.event.stack
        if is_same_line or backward.forwards:
            which = "made here" if origin else "made before training began"
            origin = origin or _reader_of_old_tensor(backward) or backward.call
            message = f"a tensor {which} is used again after a backward has freed its graph"
            fix = "detach() it before it is carried on, or compute it anew for each backward"
            return RawFinding(Severity.ERROR, message, origin, evidence, fix, failure=failure)
        message = "two backward passes share a graph, and the first has freed it"
        fix = "add the losses and call backward once, or give the first retain_graph=True"
        return RawFinding(Severity.ERROR, message, backward.call, evidence, fix, failure=failure)


def _reader_of_old_tensor(backward: BackwardPass) -> Location | None:
    """Return the last op that read a tensor whose graph was built before the op window."""
    feeding = behind(backward)
    readers = (
        op
        for op in feeding
        for use in op.inputs
        if use.autograd_state == ops.HAS_HISTORY and not use.sources
    )
    return max(readers, key=lambda op: op.number, default=None)
