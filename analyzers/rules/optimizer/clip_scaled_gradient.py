from ....replayer.state.clipping import Clipping
from ....replayer.state.gradients import Contribution
from ....replayer.state.optimizers import Update
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A job may clip scaled gradients to a scaled limit. One that is at least this share of the scale is
# taken for that if the job asked for the scale, or if no ordinary limit is as large.
_SHARE_OF_SCALE = 0.01
_LARGEST_ORDINARY_LIMIT = 100


class ClipScaledGradient(Rule):
    """Gradients are clipped while they are still multiplied by the loss scale.

    A `GradScaler` multiplies the loss by thousands. Clipping at that point cuts the scaled gradient
    down to the limit, and `scaler.step` then divides by the scale, which leaves almost nothing.

    ## Example

    ```python
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    ```

    Use instead:

    ```python
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    ```

    ## Limits

    Gradients that the job has written to itself may have been unscaled by hand, and a limit of the
    same order as the scale may have been scaled too. Both are left alone.
    """

    probes = ("optimizers", "backward", "clipping", "scalers", "samples")
    needs_every_call = True

    def why_not_applicable(self) -> str | None:
        if not self.state.scaler_calls:
            return "no GradScaler was enabled"
        return super().why_not_applicable() if self.state.clippings else "nothing was clipped"

    def on_update(self, update: Update) -> None:
        scale = self.state.loss_scale
        if update.skipped or scale is None or scale <= 1:
            return
        for contribution in update.fresh:
            clipping = contribution.clipping
            if clipping and _was_scaled(contribution, clipping) and not self._allows_for(clipping):
                key = clipping.call.event.stack
                if not self.seen_again(key):
                    self.report(key, self._describe(update, contribution, clipping, scale))
                return

    def _allows_for(self, clipping: Clipping) -> bool:
        limit, scale = clipping.call.event.limit, self.state.loss_scale or 1
        asked = any(call.event.method == "get_scale" for call in self.state.scaler_calls)
        is_large = limit >= _SHARE_OF_SCALE * scale and (asked or limit > _LARGEST_ORDINARY_LIMIT)
        is_tensor = limit != limit
        return clipping.only_measures or is_large or is_tensor

    def _describe(
        self, update: Update, contribution: Contribution, clipping: Clipping, scale: float
    ) -> RawFinding:
        assert contribution.source is not None
        name, limit = messages.clip(clipping), clipping.call.event.limit
        norm = f" from a norm of {clipping.norm:.4g}" if clipping.norm else ""
        clues = [
            RawEvidence(contribution.source.call, f"backward wrote gradients scaled by {scale:g}"),
            RawEvidence(clipping.call, f"{name} limited them to {limit:g}{norm}"),
            RawEvidence(
                contribution.unscaled_by or update.call, f"they were then divided by {scale:g}"
            ),
        ]
        is_bound = clipping.norm is None or clipping.norm > limit
        return RawFinding(
            Severity.ERROR if is_bound else Severity.WARNING,
            f"{name} ran before unscale_, so the real limit is {limit / scale:.3g}, not {limit:g}",
            clipping.call,
            clues,
            "call scaler.unscale_(optimizer) before clipping",
            contribution.parameters,
        )


def _was_scaled(contribution: Contribution, clipping: Clipping) -> bool:
    source, unscaled = contribution.source, contribution.unscaled_by
    if source is None or not source.scaled or contribution.edited:
        return False
    return unscaled is None or unscaled.order > clipping.call.order
