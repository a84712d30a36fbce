from typing import Any

from ....replayer.state.calls import Call
from ....replayer.state.definitions import Mask, members
from ....replayer.state.op_window import BackwardPass
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class UnusedParameters(Rule):
    """DistributedDataParallel waits for gradients that never come.

    It reduces once every trainable parameter has its gradient. If the loss does not depend on some,
    the reduction never finishes, and the next forward raises an error that lists them by number.

    ## Example

    ```python
    model = DistributedDataParallel(BertModel(config))
    loss = criterion(model(tokens).last_hidden_state)  # the pooler is not used
    ```

    Use instead:

    ```python
    model = DistributedDataParallel(BertModel(config, add_pooling_layer=False))
    ```

    ## Limits

    `find_unused_parameters=True` also ends the error, at the price of a graph walk in every step.
    """

    probes = ("backward", "modules", "collectives")
    call_types = (events.Forward,)
    explains = ("autograd/no-gradient", "distributed/unsynced-step")

    def prepare(self) -> None:
        self._reached: dict[int, Mask] = {}  # by wrapper, since its last forward
        self._passes: dict[int, BackwardPass] = {}

    def why_not_applicable(self) -> str | None:
        return None if self.state.replicas.wrappers else "no DistributedDataParallel was used"

    def on_backward(self, backward: BackwardPass) -> None:
        for module, wrapper in self.state.replicas.wrappers.items():
            if backward.written & wrapper.parameters:
                self._reached[module] = self._reached.get(module, 0) | backward.written
                self._passes[module] = backward

    def on_call_end(self, call: Call[Any]) -> None:
        if not isinstance(call.event, events.Forward):
            return
        if call.failure is None:
            # Lightning's backward may run inside the wrapper's forward.
            last = self._passes.get(call.event.module)
            if call.event.grad_enabled and last is not None and last.call.order < call.order:
                self._reached.pop(call.event.module, None)
        elif Phrase.UNFINISHED_REDUCTION.is_in(call.failure):
            known = self.state.replicas.wrappers
            for module in [call.event.module] if call.event.module in known else known:
                if module in self._reached:
                    self.report(module, self._describe(call, module))

    def _describe(self, call: Call[events.Forward], module: int) -> RawFinding:
        state, wrapper = self.state, self.state.replicas.wrappers[module]
        unused = wrapper.parameters & state.parameters.trainable & ~self._reached[module]
        names = state.parameters.names(unused) if unused else "some parameters"
        clues = [
            RawEvidence(
                messages.made_at(state, first), f"{state.parameters.with_shape(first)} was made"
            )
            for first in list(members(unused))[:1]
        ]
        clues += [
            RawEvidence(
                wrapper.built, "DistributedDataParallel was set to wait for every gradient"
            ),
            RawEvidence(self._passes[module].call, f"backward did not reach {names}"),
            RawEvidence(
                call, "the next forward found the reduction unfinished, and raised RuntimeError"
            ),
        ]
        fix = "remove or freeze them, or pass find_unused_parameters=True"
        if wrapper.finds_unused:
            fix = "use every output of the forward in the loss, or detach those that are not"
        message = f"DistributedDataParallel waits for the gradients of {names}, which never come"
        at = wrapper.built if not wrapper.finds_unused else self._passes[module].call
        return RawFinding(Severity.ERROR, message, at, clues, fix, unused, call.failure)
