from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Pattern, Recurrences
from ...engine.rule import RawEvidence, RawFinding, Rule


class UnsyncedStep(Rule):
    """A data-parallel model steps on gradients that were never reduced across the ranks.

    `DistributedDataParallel` all-reduces gradients during backward, but only if the forward went
    through the wrapper, outside `no_sync()`. Calling `.module` directly, or running the last
    micro-batch under `no_sync()`, skips the reduction without any error. Each rank then trains a
    model of its own, on its own share of the data.

    ## Example

    ```python
    loss = criterion(model.module(x), y)
    ```

    Use instead:

    ```python
    loss = criterion(model(x), y)
    ```

    ## Limits

    - Only `DistributedDataParallel` is checked, and a line must be unsynced in three steps.
    - A job that all-reduces anything larger than a scalar between backward and step is assumed to
      reduce its gradients by hand.
    - A job that all-reduces tensors the size of its weights is assumed to use local SGD.
    - Once a wrapper that has trained is deleted, its model may train alone.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.COLLECTIVES)
    min_updates = MIN_OCCASIONS
    call_types = (events.Forward,)
    explains = ("distributed/replica-drift",)

    def prepare(self) -> None:
        self._last_wrapper_forward: Call[events.Forward] | None = None
        # By wrapper. A rank may take a step or two alone, to warm up or to try a batch size.
        self._unsynced: Recurrences[Update] = Recurrences()

    def why_not_applicable(self) -> str | None:
        if self.state.replicas.averagings:
            return "the job seems to average its weights instead of its gradients"
        return (
            None
            if self.state.replicas.wrappers
            else "no DistributedDataParallel spanned several ranks"
        )

    def on_call(self, call: Call[Any]) -> None:
        if call.event.grad_enabled and call.event.module in self.state.replicas.wrappers:
            self._last_wrapper_forward = call

    def on_update(self, update: Update) -> None:
        for module, wrapper in self.state.replicas.wrappers.items():
            if wrapper.is_dropped:
                continue
            backward = update.unreduced(wrapper.parameters)
            if update.parameters & wrapper.parameters:
                self._unsynced[module].record(None if backward is None else update)
            if backward is not None and not self.seen_again(key := backward.call.event.stack):
                self.report(key, self._describe(update, backward, module))

    def conclude(self) -> Iterator[RawFinding]:
        uses_local_sgd = self.state.replicas.averagings > 0
        if not uses_local_sgd and self._unsynced.at_least(Pattern.INTERMITTENT):
            yield from (each for each in super().conclude() if each.count > 1)

    def _describe(self, update: Update, backward: BackwardPass, module: int) -> RawFinding:
        state, step = self.state, messages.step(update.optimizer)
        wrapper = state.replicas.wrappers[module]
        model_forwards = [
            forward
            for forward in backward.forwards
            if state.contents.get(forward.event.module, 0) & wrapper.parameters
        ]
        forward = max(model_forwards, key=lambda forward: forward.order, default=None)
        if not wrapper.syncs:
            why = "no_sync covered the last micro-batch"
            fix = "run the last micro-batch's forward and backward outside no_sync"
            forward = forward or self._last_wrapper_forward
        elif forward is None or forward.event.module != module:
            why = "the forward bypassed DistributedDataParallel"
            fix = "call the wrapper itself, and not its .module or one of that module's methods"
        else:
            why = "this backward did not start the wrapper's reduction"
            fix = (
                "cast or move the model only before wrapping it, and give each forward one backward"
            )
            forward = None
        at = forward or backward.call
        peers = formatting.ranks(wrapper.ranks)
        evidence = [
            RawEvidence(wrapper.built, f"the model was replicated on {peers}"),
            RawEvidence(at, why),
            RawEvidence(backward.call, "backward issued no all_reduce"),
            RawEvidence(update.call, f"{step} used this rank's gradients alone"),
        ]
        message = f"{step} used gradients that were not reduced over the ranks: {why}"
        return RawFinding(Severity.ERROR, message, at, evidence, fix, wrapper.parameters)
