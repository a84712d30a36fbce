"""Finds GradScaler calls that are out of order or missing."""

from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.gradients import Contribution
from ....replayer.state.optimizers import Update
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_ORDER_FIX = "call scale(loss).backward(), unscale_ (optional), step and update, in that order"
_UPDATE_FIX = "call scaler.update() once after each step, and also when a batch is skipped"

# The errors that a GradScaler raises: torch's message, what it means, and the fix.
_REFUSALS = (
    (Phrase.UNSCALED_TWICE, "unscale_ ran twice with no update() in between", _UPDATE_FIX),
    (Phrase.UNSCALED_AFTER_STEP, "unscale_ ran after step, before update()", _ORDER_FIX),
    (Phrase.STEPPED_TWICE, "scaler.step ran twice with no update() in between", _UPDATE_FIX),
    (Phrase.UPDATE_WITHOUT_STEP, "update() ran with no step before it", _ORDER_FIX),
    (
        Phrase.NOTHING_TO_UNSCALE,
        "the scaler found no gradients to unscale for this step",
        "run the scaled backward before unscale_ and step, and clear after them",
    ),
    (Phrase.NEVER_SCALED, "the scaler was used before scale() was ever called", _ORDER_FIX),
)

# Enough to show one iteration's unscale_, step and update.
_MAX_CALLS_SHOWN = 3


class ScalerOrder(Rule):
    """A GradScaler's `scale`, `unscale_`, `step` and `update` are out of order, or one is missing.

    Some wrong orders raise an error, often one batch after the mistake. Others raise nothing: a
    plain `optimizer.step()` uses gradients that are thousands of times too large, a loss that was
    never scaled is still divided by the scale, and a backward after `unscale_` is never unscaled.

    ## Example

    ```python
    scaler.unscale_(optimizer)
    if too_large(model):
        continue
    scaler.step(optimizer)
    scaler.update()
    ```

    Use instead:

    ```python
    scaler.unscale_(optimizer)
    if not too_large(model):
        scaler.step(optimizer)
    scaler.update()
    ```

    ## Limits

    Gradients that the job modifies itself may have been unscaled by hand, and are not reported.
    """

    needs = (Fact.SCALER_CALLS, Fact.UPDATES, Fact.GRADIENTS, Fact.EVERY_CALL)
    explains = ("autograd/non-finite", "optimizer/clip-scaled-gradient")

    def on_failure(self, call: Call[Any]) -> None:
        failure = call.failure
        if failure is None or call.enclosing(events.ScalerCall) is not call:
            return
        for phrase, message, fix in _REFUSALS:
            if phrase.is_in(failure) and not Phrase.HALF_GRADIENTS.is_in(failure):
                evidence = self._calls_before_error(phrase)
                raised = f"scaler.{call.event.method}() raised {formatting.quote(failure)}"
                evidence.append(RawEvidence(call, raised))
                finding = RawFinding(Severity.ERROR, message, call, evidence, fix, failure=failure)
                self.report(call.event.stack, finding)
                return

    def on_update(self, update: Update) -> None:
        if not self.state.scaler_calls or update.skipped or self.state.loss_scale == 1:
            return
        for contribution in update.fresh:
            if not contribution.edited and (finding := self._check_scaling(update, contribution)):
                self.report((finding.at.stack, finding.message), finding)
                return

    def _check_scaling(self, update: Update, contribution: Contribution) -> RawFinding | None:
        """Return a finding if these gradients were not unscaled as often as they were scaled."""
        source, step = contribution.source, messages.step(update.optimizer)
        if source is None:
            return None
        unscaled, unscaled_again = contribution.unscaled_by, contribution.unscaled_again_by
        if source.scaled and unscaled and not unscaled_again:
            return None  # as in nearly every step, which should format no text
        scale = f"{self.state.loss_scale:g}" if self.state.loss_scale else "the scale"
        wrote = RawEvidence(source.call, f"backward wrote gradients scaled by {scale}")

        if source.scaled and unscaled is None:
            used = RawEvidence(update.call, f"{step} used them as they were")
            if not update.through_scaler:
                message = f"{step} bypassed the scaler, and used gradients that are still scaled"
                fix = "call scaler.step(optimizer) and then scaler.update()"
                return _error(message, update.call, [wrote, used], fix, contribution)
            if (early := self._unscale_before(source.call, update)) is not None:
                too_early = RawEvidence(early, "unscale_ ran, so step will not unscale again")
                message = "unscale_ ran before the last backward, whose gradients stay scaled"
                fix = "call unscale_ once, after the last backward and before the step"
                return _error(message, early, [too_early, wrote, used], fix, contribution)

        if source.scaled and unscaled and unscaled_again:
            between = [c for c in self.state.scaler_calls if c.event.method == "update"][-1:]
            evidence = [
                wrote,
                RawEvidence(unscaled, "unscale_ divided them"),
                *(
                    RawEvidence(call, "update() reset the scaler's record of that")
                    for call in between
                ),
                RawEvidence(unscaled_again, "they were divided again"),
            ]
            message = "gradients were unscaled twice, which makes them far too small"
            at = between[0] if between else unscaled_again
            return _error(message, at, evidence, _ORDER_FIX, contribution)

        # `scaled` is None where the trace cannot tell.
        if source.scaled is False and (update.through_scaler or unscaled):
            evidence = [
                RawEvidence(source.call, "backward ran on a loss that was not scaled"),
                RawEvidence(
                    unscaled or update.call, f"its gradients were still divided by {scale}"
                ),
            ]
            message = "a loss that was never scaled is unscaled, so its gradients are far too small"
            fix = "call scaler.scale(loss).backward() for every loss"
            return _error(message, source.call, evidence, fix, contribution)
        return None

    def _unscale_before(self, backward: Call[Any], update: Update) -> Call[Any] | None:
        """Return this optimizer's `unscale_` between the last `update()` and the backward."""
        optimizers = self.state.optimizers
        for call in reversed(self.state.scaler_calls):
            if call.event.method == "update":
                break
            is_early = call.event.method == "unscale_" and call.order < backward.order
            if is_early and optimizers.innermost(call.event.optimizer) is update.optimizer:
                return call
        return None

    def _calls_before_error(self, phrase: Phrase) -> list[RawEvidence]:
        state = self.state
        calls = [c for c in state.scaler_calls if c.event.method != "get_scale"][-_MAX_CALLS_SHOWN:]
        evidence = [RawEvidence(call, f"scaler.{call.event.method}() ran") for call in calls]
        if phrase is Phrase.NOTHING_TO_UNSCALE:
            if state.clears:
                evidence.append(messages.clear_evidence(state, state.clears[-1], "ran"))
            if state.last_backward is not None:
                evidence.append(RawEvidence(state.last_backward.call, "backward ran"))
            evidence.sort(key=lambda item: item.at.order)
        return evidence


def _error(
    message: str, at: Call[Any], evidence: list[RawEvidence], fix: str, contribution: Contribution
) -> RawFinding:
    return RawFinding(Severity.ERROR, message, at, evidence, fix, contribution.parameters)
