from typing import Any

from ....replayer.state.calls import Call
from ....replayer.state.definitions import Mask, members
from ....replayer.state.op_window import BackwardPass
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class UnusedParameters(Rule):
    """DistributedDataParallel waits for gradients that never come.

    The wrapper finishes its all-reduce only when every trainable parameter has a gradient. If the
    loss does not depend on some of them, the next forward raises "Expected to have finished
    reduction in the prior iteration", and lists them by index. This rule gives their names.

    ## Example

    ```python
    model = DistributedDataParallel(BertModel(config))
    loss = criterion(model(tokens).last_hidden_state)  # the pooler is not used
    ```

    Use instead:

    ```python
    model = DistributedDataParallel(BertModel(config, add_pooling_layer=False))
    ```

    `find_unused_parameters=True` also avoids the error, but traverses the graph in every step.

    ## Limits

    The rule explains torch's error, so it reports nothing unless that error was raised.
    """

    needs = (Fact.BACKWARDS, Fact.GRADIENTS, Fact.COLLECTIVES)
    is_about_layers = True
    call_types = (events.Forward,)
    explains = ("distributed/replica-drift", "autograd/no-gradient", "distributed/unsynced-step")

    def prepare(self) -> None:
        # Both are keyed by the wrapper's module id.
        self._reached: dict[int, Mask] = {}  # the parameters given a gradient since its forward
        self._last_backward: dict[int, BackwardPass] = {}

    def why_not_applicable(self) -> str | None:
        return (
            None
            if self.state.replicas.wrappers
            else "no DistributedDataParallel spanned several ranks"
        )

    def on_backward(self, backward: BackwardPass) -> None:
        for module, wrapper in self.state.replicas.wrappers.items():
            if backward.written & wrapper.parameters:
                self._reached[module] = self._reached.get(module, 0) | backward.written
                self._last_backward[module] = backward

    def on_call_end(self, call: Call[Any]) -> None:
        called = call.event.module
        if call.failure is None:
            # A forward begins a new reduction. Lightning's backward may run inside the wrapper's
            # forward, though, and then belongs to that new reduction.
            last = self._last_backward.get(called)
            if call.event.grad_enabled and last is not None and last.call.order < call.order:
                self._reached.pop(called, None)
        elif Phrase.UNFINISHED_REDUCTION.is_in(call.failure):
            # If an outer module was called, any wrapper inside it may have raised.
            wrappers = self.state.replicas.wrappers
            for module in [called] if called in wrappers else wrappers:
                if module in self._reached:
                    self.report(module, self._describe(call, module))

    def _describe(self, call: Call[events.Forward], module: int) -> RawFinding:
        state, wrapper = self.state, self.state.replicas.wrappers[module]
        backward = self._last_backward[module].call
        unused = wrapper.parameters & state.parameters.trainable & ~self._reached[module]
        names = state.parameters.names(unused) if unused else "some parameters"
        evidence = []
        if (first := min(members(unused), default=None)) is not None:
            note = f"{state.parameters.with_shape(first)} was made"
            evidence.append(RawEvidence(messages.made_at(state, first), note))
        evidence += [
            RawEvidence(
                wrapper.built, "DistributedDataParallel was set to wait for every gradient"
            ),
            RawEvidence(backward, f"backward did not reach {names}"),
            RawEvidence(
                call, "the next forward found the reduction unfinished, and raised RuntimeError"
            ),
        ]
        fix = "remove or freeze them, or pass find_unused_parameters=True"
        if wrapper.finds_unused:
            fix = "use every output of the forward in the loss, or detach those that are not"
        message = f"DistributedDataParallel waits for the gradients of {names}, which never come"
        at = backward if wrapper.finds_unused else wrapper.built
        return RawFinding(Severity.ERROR, message, at, evidence, fix, unused, call.failure)
