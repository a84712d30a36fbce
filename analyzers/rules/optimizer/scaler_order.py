from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call, Failure
from ....replayer.state.gradients import Contribution
from ....replayer.state.optimizers import Update
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_ORDER = "keep to scale(loss).backward(), unscale_ (optional), step, update, once each"
_EVERY_PATH = "call scaler.update() once after each step, and also when a batch is skipped"

# torch's message, what it means, and the fix.
_REFUSALS = (
    (Phrase.UNSCALED_TWICE, "unscale_ ran twice with no update() in between", _EVERY_PATH),
    (Phrase.UNSCALED_AFTER_STEP, "unscale_ ran after step, before update()", _ORDER),
    (Phrase.STEPPED_TWICE, "scaler.step ran twice with no update() in between", _EVERY_PATH),
    (Phrase.UPDATE_WITHOUT_STEP, "update() ran with no step before it", _ORDER),
    (
        Phrase.NOTHING_TO_UNSCALE,
        "the scaler found no gradients to unscale for this step",
        "run the scaled backward before unscale_ and step, and clear after them",
    ),
    (Phrase.NEVER_SCALED, "the scaler was used before scale() was ever called", _ORDER),
)

_CALLS_SHOWN = 3


class ScalerOrder(Rule):
    """A GradScaler's `scale`, `unscale_`, `step` and `update` are out of order, or one is missing.

    Some wrong orders raise, often a batch later than the mistake. Others raise nothing: a plain
    `optimizer.step()` uses gradients that are thousands of times too large, an unscaled loss gets
    divided by the scale all the same, and a backward after `unscale_` is never unscaled.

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

    Gradients that the job has written to itself may have been unscaled by hand, and are left alone.
    """

    probes = ("optimizers", "backward", "scalers", "samples")
    needs_every_call = True
    explains = ("autograd/non-finite", "optimizer/clip-scaled-gradient")

    def why_not_applicable(self) -> str | None:
        return None if self.state.counts[events.ScalerCall] else "no GradScaler was enabled"

    def on_failure(self, call: Call[Any]) -> None:
        failure = call.failure
        if failure is None or call.enclosing(events.ScalerCall) is not call:
            return
        for phrase, meaning, fix in _REFUSALS:
            if phrase.is_in(failure) and not Phrase.HALF_GRADIENTS.is_in(failure):
                self.report(call.event.stack, self._describe_refusal(call, failure, meaning, fix))
                return

    def on_update(self, update: Update) -> None:
        if not self.state.scaler_calls or update.skipped or self.state.loss_scale == 1:
            return
        for contribution in update.fresh:
            if not contribution.edited and (found := self._judge(update, contribution)):
                self.report((found.at.stack, found.message), found)
                return

    def _judge(self, update: Update, contribution: Contribution) -> RawFinding | None:
        source, step = contribution.source, messages.step(update.optimizer)
        if source is None:
            return None
        scale = f"{self.state.loss_scale:g}" if self.state.loss_scale else "the scale"
        wrote = RawEvidence(source.call, f"backward wrote gradients scaled by {scale}")
        if source.scaled and contribution.unscaled_by is None:
            used = RawEvidence(update.call, f"{step} used them as they were")
            if not update.through_scaler:
                message = f"{step} bypassed the scaler, and used gradients that are still scaled"
                fix = "call scaler.step(optimizer) and then scaler.update()"
                return _error(message, update.call, [wrote, used], fix, contribution)
            if (early := self._unscale_before(source.call, update)) is not None:
                clues = [
                    RawEvidence(early, "unscale_ ran, so step will not unscale again"),
                    wrote,
                    used,
                ]
                message = "unscale_ ran before the last backward, whose gradients stay scaled"
                fix = "call unscale_ once, after the last backward and before the step"
                return _error(message, early, clues, fix, contribution)
        if source.scaled and (again := contribution.unscaled_again_by) and contribution.unscaled_by:
            between = [c for c in self.state.scaler_calls if c.event.method == "update"][-1:]
            clues = [wrote, RawEvidence(contribution.unscaled_by, "unscale_ divided them")]
            clues += [RawEvidence(call, "update() made the scaler forget that") for call in between]
            clues.append(RawEvidence(again, "they were divided again"))
            message = "gradients were unscaled twice, which shrinks them away"
            return _error(message, between[0] if between else again, clues, _ORDER, contribution)
        if source.scaled is False and (update.through_scaler or contribution.unscaled_by):
            clues = [
                RawEvidence(source.call, "backward ran on a loss that was not scaled"),
                RawEvidence(
                    contribution.unscaled_by or update.call, f"it was divided by {scale} even so"
                ),
            ]
            message = "a loss that was never scaled is unscaled, which shrinks its gradients away"
            fix = "call scaler.scale(loss).backward() for every loss"
            return _error(message, source.call, clues, fix, contribution)
        return None

    def _unscale_before(self, backward: Call[Any], update: Update) -> Call[Any] | None:
        for call in reversed(self.state.scaler_calls):
            if call.event.method == "update":
                break
            is_early = call.event.method == "unscale_" and call.order < backward.order
            if (
                is_early
                and self.state.optimizers.innermost(call.event.optimizer) is update.optimizer
            ):
                return call
        return None

    def _describe_refusal(
        self, call: Call[events.ScalerCall], failure: Failure, meaning: str, fix: str
    ) -> RawFinding:
        state = self.state
        earlier = [c for c in state.scaler_calls if c.event.method != "get_scale"][-_CALLS_SHOWN:]
        clues = [RawEvidence(c, f"scaler.{c.event.method}() ran") for c in earlier]
        if "no gradients" in meaning:
            clues += [
                messages.clear_evidence(state, clear, "ran") for clear in list(state.clears)[-1:]
            ]
            clues += (
                [RawEvidence(state.last_backward.call, "backward ran")]
                if state.last_backward
                else []
            )
            clues.sort(key=lambda clue: clue.at.order)
        clues.append(
            RawEvidence(call, f"scaler.{call.event.method}() raised {formatting.quote(failure)}")
        )
        return RawFinding(Severity.ERROR, meaning, call, clues, fix, failure=failure)


def _error(
    message: str, at: Call[Any], clues: list[RawEvidence], fix: str, contribution: Contribution
) -> RawFinding:
    return RawFinding(Severity.ERROR, message, at, clues, fix, contribution.parameters)
