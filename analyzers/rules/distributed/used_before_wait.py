"""Finds the results of asynchronous collectives that are used before anything waited for them."""

from ....replayer import formatting
from ....replayer.state import reductions
from ....replayer.state.op_window import Window
from ....replayer.state.ops import Op
from ....traces.records.definitions import ProcessGroup
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class UsedBeforeWait(Rule):
    """The tensor of an asynchronous collective is used before anything has waited for it.

    With `async_op=True`, and with `irecv`, the call returns before the tensor is filled. What the
    job reads then depends on timing: its own value, the result, or a mixture. If it is a gradient,
    the replicas drift apart.

    ## Example

    ```python
    dist.all_reduce(bucket, async_op=True)
    bucket /= world_size
    ```

    Use instead:

    ```python
    work = dist.all_reduce(bucket, async_op=True)
    work.wait()
    bucket /= world_size
    ```

    ## Limits

    - Only the steps in op windows are checked, and not what happens inside backward.
    - Any wait counts for all the collectives before it, so waiting for the wrong one is missed.
    """

    needs = (Fact.COLLECTIVES, Fact.OPS)
    explains = ("distributed/replica-drift",)

    def prepare(self) -> None:
        self._has_occasion = False

    def why_not_applicable(self) -> str | None:
        return None if self._has_occasion else "no op window showed an asynchronous collective"

    def _is_root_of_broadcast(self, op: Op) -> bool:
        """Its tensor is only read."""
        event, state = op.collective, self.state
        group = state.definitions.get(ProcessGroup, event.group) if event else None
        is_broadcast = event is not None and event.operation == "broadcast"
        root = group.ranks[event.peer or 0 :][:1] if event and group else ()
        return is_broadcast and root == (state.rank,)

    def on_window(self, window: Window) -> None:
        if (self.state.world_size or 1) < 2:
            return
        self._has_occasion |= window.shows_waits and any(
            op.collective and op.collective.asynchronous and reductions.is_issued_by_job(op)
            for op in window.ops
        )
        for collective, op in reductions.early_uses(window):
            if self._is_root_of_broadcast(collective) and not op.event.writes:
                continue
            name = formatting.collective(collective.name)
            evidence = [
                RawEvidence(collective, f"an asynchronous {name} was started"),
                RawEvidence(op, f"{op.name} used its tensor, with no wait() in between"),
            ]
            message = f"the tensor of an asynchronous {name} is used before it is waited for"
            fix = "keep the handle that the call returns, and call its wait() before this line"
            self.report(op.stack, RawFinding(Severity.WARNING, message, op, evidence, fix))
