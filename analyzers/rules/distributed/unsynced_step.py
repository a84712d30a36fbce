from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A rank may take a step or two alone, to warm up or to try a batch size.
_FEWEST = 3


class UnsyncedStep(Rule):
    """A replicated model steps on gradients that were never reduced over the ranks.

    DistributedDataParallel reduces in the backward of a forward that went through it with syncing
    on. Calling `.module` directly, or leaving `no_sync` on for the last micro-batch, skips that.
    Each rank then trains a model of its own, on its own share of the data.

    ## Example

    ```python
    loss = criterion(model.module(x), y)
    ```

    Use instead:

    ```python
    loss = criterion(model(x), y)
    ```

    ## Limits

    A job that all-reduces anything larger than a scalar between backward and step is taken to
    reduce its gradients by hand. One that all-reduces tensors the size of its weights is taken for
    local SGD.
    """

    probes = ("optimizers", "backward", "modules", "collectives")
    call_types = (events.Forward,)

    def prepare(self) -> None:
        self._wrapped: Call[events.Forward] | None = None  # the last forward through a wrapper

    def why_not_applicable(self) -> str | None:
        has_wrappers = self.state.replicas.wrappers
        return (
            super().why_not_applicable() if has_wrappers else "no DistributedDataParallel was used"
        )

    def on_call(self, call: Call[Any]) -> None:
        is_forward = isinstance(call.event, events.Forward) and call.event.grad_enabled
        if is_forward and call.event.module in self.state.replicas.wrappers:
            self._wrapped = call

    def on_update(self, update: Update) -> None:
        for module, wrapper in self.state.replicas.wrappers.items():
            backward = update.unreduced(wrapper.parameters)
            if backward is not None and not self.seen_again(key := backward.call.event.stack):
                self.report(key, self._describe(update, backward, module))

    def conclude(self) -> Iterator[RawFinding]:
        if not self.state.replicas.averagings:
            yield from (found for found in super().conclude() if found.count >= _FEWEST)

    def _describe(self, update: Update, backward: BackwardPass, module: int) -> RawFinding:
        state, step = self.state, messages.step(update.optimizer)
        wrapper = state.replicas.wrappers[module]
        own = [
            f
            for f in backward.forwards
            if state.contents.get(f.event.module, 0) & wrapper.parameters
        ]
        forward = max(own, key=lambda forward: forward.order, default=None)
        if not wrapper.syncs:
            why = "no_sync covered the last micro-batch"
            fix = "run the last micro-batch's forward and backward outside no_sync"
        elif forward is None or forward.event.module != module:
            why = "the forward bypassed DistributedDataParallel"
            fix = "call the wrapper itself, and not its .module or one of that module's methods"
        else:
            why = "this backward did not start the wrapper's reduction"
            fix = "run one backward for each forward through the wrapper"
        at = forward or (self._wrapped if not wrapper.syncs else None) or backward.call
        clues = [
            RawEvidence(
                wrapper.built,
                f"the model was replicated on {formatting.ranks(state.replicas.peers)}",
            ),
            RawEvidence(at, why),
            RawEvidence(backward.call, "backward issued no all_reduce"),
            RawEvidence(update.call, f"{step} used this rank's gradients alone"),
        ]
        message = f"{step} used gradients that were not reduced over the ranks: {why}"
        return RawFinding(Severity.ERROR, message, at, clues, fix, wrapper.parameters)
