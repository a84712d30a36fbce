"""Finds gradients that are clipped before a GradScaler has unscaled them."""

import math

from ....replayer.state.clipping import Clipping
from ....replayer.state.gradients import Contribution
from ....replayer.state.optimizers import Update
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A job may clip scaled gradients on purpose, to a limit that it has scaled too. A limit counts as
# scaled if it is at least this fraction of the loss scale, and either the job called `get_scale()`
# or the limit is larger than anyone would choose for unscaled gradients.
_MIN_SCALED_LIMIT_FRACTION = 0.01
_MAX_ORDINARY_LIMIT = 100


class ClipScaledGradient(Rule):
    """Gradients are clipped while they are still multiplied by the loss scale.

    A `GradScaler` multiplies the loss by thousands. Clipping at that point reduces the scaled
    gradient to the limit, and `scaler.step` then divides it by the scale, which leaves almost
    nothing.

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

    - Gradients that the job modifies itself may have been unscaled by hand, and are not reported.
    - A limit of at least 1% of the loss scale is assumed to be scaled on purpose, if it is above
      100 or the job calls `get_scale()`.
    - A limit that is a tensor is not read, and is not reported.
    """

    needs = (Fact.SCALER_CALLS, Fact.CLIPS, Fact.UPDATES, Fact.GRADIENTS, Fact.EVERY_CALL)

    def on_update(self, update: Update) -> None:
        scale = self.state.loss_scale
        if update.skipped or scale is None or scale <= 1:
            return
        for contribution in update.fresh:
            clipping = contribution.clipping
            if clipping is None or not _was_scaled_when_clipped(contribution, clipping):
                continue
            if not self._limit_may_be_scaled(clipping, scale):
                key = clipping.call.event.stack
                if not self.seen_again(key):
                    self.report(key, self._describe(update, contribution, clipping, scale))
                return

    def _limit_may_be_scaled(self, clipping: Clipping, scale: float) -> bool:
        limit = clipping.call.event.limit
        is_tensor = math.isnan(limit)  # the recorder does not read a tensor's value
        if clipping.only_measures or is_tensor:
            return True
        job_read_scale = any(call.event.method == "get_scale" for call in self.state.scaler_calls)
        is_near_scale = limit >= _MIN_SCALED_LIMIT_FRACTION * scale
        return is_near_scale and (job_read_scale or limit > _MAX_ORDINARY_LIMIT)

    def _describe(
        self, update: Update, contribution: Contribution, clipping: Clipping, scale: float
    ) -> RawFinding:
        assert contribution.source is not None
        name, limit = messages.clip(clipping), clipping.call.event.limit
        norm = f" from a norm of {clipping.norm:.4g}" if clipping.norm else ""
        evidence = [
            RawEvidence(contribution.source.call, f"backward wrote gradients scaled by {scale:g}"),
            RawEvidence(clipping.call, f"{name} limited them to {limit:g}{norm}"),
            RawEvidence(
                contribution.unscaled_by or update.call, f"they were then divided by {scale:g}"
            ),
        ]
        limit_was_exceeded = clipping.norm is None or clipping.norm > limit
        return RawFinding(
            Severity.ERROR if limit_was_exceeded else Severity.WARNING,
            f"{name} ran before unscale_, so the real limit is {limit / scale:.3g}, not {limit:g}",
            clipping.call,
            evidence,
            "call scaler.unscale_(optimizer) before clipping",
            contribution.parameters,
        )


def _was_scaled_when_clipped(contribution: Contribution, clipping: Clipping) -> bool:
    source, unscaled = contribution.source, contribution.unscaled_by
    if source is None or not source.scaled or contribution.edited:
        return False
    return unscaled is None or unscaled.order > clipping.call.order
