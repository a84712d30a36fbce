"""Finds optimizer steps that overwrite weights between a forward and its backward."""

from ....replayer import torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.definitions import mask_of
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class StepBeforeBackward(Rule):
    """A step overwrote weights that a later backward needs.

    A forward saves weights for its backward by reference. If the optimizer steps in between, the
    backward finds new values. torch raises an error at the backward, which is not the line at
    fault. A fused optimizer, or one that writes through `.data`, bypasses even that check, and the
    gradients are silently wrong.

    ## Example

    ```python
    first_loss.backward(retain_graph=True)
    optimizer.step()
    second_loss.backward()
    optimizer.step()
    ```

    Use instead:

    ```python
    first_loss.backward(retain_graph=True)
    second_loss.backward()
    optimizer.step()
    ```

    ## Limits

    - Weights that were saved through a saved-tensor hook, as under non-reentrant checkpointing, are
      not seen. Up to torch 2.9, no saved weights are seen once the job has used such a hook.
    - The silent form is not seen once graphs have been built on several threads.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.SAVED_TENSORS)
    explains = (
        "autograd/saved-tensor-overwritten",
        "optimizer/discarded-gradient",
        "optimizer/foreign-gradient",
        "optimizer/stale-gradient",
        "optimizer/step-without-gradient",
    )

    def on_backward(self, backward: BackwardPass) -> None:
        failure = backward.call.failure
        raised = failure is not None
        if failure is not None and not torch_errors.is_overwritten_tensor(failure):
            return
        overwritten: dict[Optimizer, list[events.SavedTensor]] = {}
        for saved in backward.saved:
            # Outdated versions explain torch's error. Without an error, look for silent writes.
            if saved.outdated != raised:
                continue
            for optimizer in (self.state.optimizers[id] for id in saved.stepped):
                if _overwrote(optimizer, saved):
                    overwritten.setdefault(optimizer, []).append(saved)
        for optimizer, saved_weights in overwritten.items():
            assert optimizer.last_step is not None
            key = (optimizer.last_step.event.stack, raised)
            if not self.seen_again(key):
                self.report(key, self._describe(backward, optimizer, saved_weights))

    def _describe(
        self, backward: BackwardPass, optimizer: Optimizer, overwritten: list[events.SavedTensor]
    ) -> RawFinding:
        state, step, failure = self.state, optimizer.last_step, backward.call.failure
        first = overwritten[0]
        assert step is not None
        assert first.parameter is not None
        parameters = mask_of(saved.parameter for saved in overwritten)
        saved_at = Location(state.definitions.stack(first.stack), step.step, 0)
        evidence = [
            RawEvidence(
                saved_at, f"the forward saved {state.parameters.with_shape(first.parameter)}"
            )
        ]
        earlier = state.last_backward
        graph_was_retained = earlier is not None and earlier.call.event.retain_graph
        if earlier is not None and graph_was_retained and earlier.call.order < step.order:
            evidence.append(RawEvidence(earlier.call, "backward(retain_graph=True) kept the graph"))
        names = state.parameters.names(parameters)
        evidence.append(RawEvidence(step, f"{optimizer.name}.step() wrote {names} in place"))
        if failure is not None:
            outcome = f"needed the old value and raised {failure.name}"
        else:
            how = "a fused step" if optimizer.settings.get("fused") else "this optimizer"
            outcome = f"used the new value, so its gradients are wrong; {how} escapes torch's check"
        evidence.append(RawEvidence(backward.call, f"backward {outcome}"))
        return RawFinding(
            Severity.ERROR,
            "optimizer.step() overwrote weights that a later backward needs",
            step,
            evidence,
            "run both backward passes, then step once"
            if graph_was_retained
            else "step after this backward, or run the forward again after the step",
            optimizer.parameters | backward.written,
            failure,
        )


def _overwrote(optimizer: Optimizer, saved: events.SavedTensor) -> bool:
    """Return whether the optimizer's last step changed this saved weight."""
    if optimizer.last_step is None:
        return False
    if saved.outdated:
        return True
    # A warm-up may begin at a learning rate of 0, and then nothing changes.
    lr_is_zero = bool(optimizer.learning_rates) and all(lr == 0 for lr in optimizer.learning_rates)
    return not lr_is_zero and bool(optimizer.last_updated & mask_of([saved.parameter]))
