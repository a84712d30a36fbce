"""Finds the update that put a NaN or an infinity into the weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Ops whose result can be finite where their derivative is not.
_SINGULAR_OPS = frozenset(
    {"sqrt", "acos", "asin", "acosh", "atan2", "std", "_linalg_svd", "_linalg_eigh"}
)
# These are only candidates, so a long list would bury the facts.
_MAX_SINGULAR_OPS_SHOWN = 3


@dataclass(eq=False)
class _Damage:
    """The parameters that an update, or else a CUDA graph's `replay`, left non-finite.

    Each counts if it was so at its first sample since, which need not be the same for all.
    """

    update: Update
    replay: Location | None
    parameters: Mask = 0
    sampled: Mask = 0


class NonFinite(Rule):
    """A NaN or an infinity in the loss or the gradients reached the weights.

    One such update ruins the model for good, and the job keeps running. The loss may well be finite
    in the step that does the damage: the derivative of `sqrt` at 0 is infinite, and `torch.where`
    does not stop a NaN gradient from the branch that it leaves out.

    ## Example

    ```python
    distance = (left - right).square().sum(1).sqrt()
    ```

    Use instead:

    ```python
    distance = ((left - right).square().sum(1) + 1e-9).sqrt()
    ```

    ## Limits

    - Weights are sampled: immediately after a non-finite loss or gradient norm, and otherwise on a
      schedule. So a NaN that stays in a few elements and never reaches the loss may be missed, or
      attributed to a later step.
    - A device reports a loss a few steps late, when its graph is gone. So the first op to meet a
      NaN is named only in the steps of `--ops`, where the recorder waits for the device.
    - If the job returns to finite weights, as a learning-rate search does, the finding is a note.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.LOSSES, Fact.WEIGHTS)

    def prepare(self) -> None:
        self._last_updates: dict[Optimizer, Update] = {}
        # The first update with a non-finite loss or norm since the weights were last sampled.
        self._first_bad_updates: dict[Optimizer, Update] = {}
        self._unsampled: Mask = 0  # of those updates' parameters
        self._singular_ops: dict[int, list[Op]] = {}  # by the backward's stack id
        self._damage: _Damage | None = None
        self._first_loss: float | None = None
        self._last_loss: float | None = None

    def on_update(self, update: Update) -> None:
        if not update.skipped and update.contributions:
            self._last_updates[update.optimizer] = update
            if _pass_with_non_finite_loss(update) or _has_non_finite_norm(update):
                self._first_bad_updates.setdefault(update.optimizer, update)
                self._unsampled |= update.parameters

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        self._unsampled &= ~sample.parameters
        earlier = self.state.parameters.non_finite & ~sample.became_non_finite
        # Keep the earlier damage, unless the job had recovered from it.
        damage = self._damage if self._damage and self._damage.parameters & earlier else None
        for optimizer in self.state.optimizers.holding(sample.parameters):
            affected = sample.became_non_finite & optimizer.parameters
            first_bad = self._first_bad_updates.get(optimizer)
            if affected or not self._unsampled & optimizer.parameters:
                self._first_bad_updates.pop(optimizer, None)
            if (
                affected
                and damage is None
                and (update := first_bad or self._last_updates.get(optimizer))
            ):
                replay = self.state.training_replay
                is_unseen = (
                    not first_bad and replay is not None and replay.order > update.call.order
                )
                damage = self._damage = _Damage(update, replay if is_unseen else None)
            if damage is not None and damage.update.optimizer is optimizer:
                damage.parameters |= affected & ~damage.sampled
                damage.sampled |= sample.parameters

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            by_line = {op.event.stack: op for op in behind(backward) if _is_singular(op)}
            in_order = sorted(by_line.values(), key=lambda op: op.number)
            self._singular_ops[backward.call.event.stack] = in_order[:_MAX_SINGULAR_OPS_SHOWN]

    def on_backward(self, backward: BackwardPass) -> None:
        if backward.loss is not None and not backward.scaled:
            self._first_loss = backward.loss if self._first_loss is None else self._first_loss
            self._last_loss = backward.loss

    def measurement(self) -> str:
        first, last = self._first_loss, self._last_loss
        course = "" if first is None else f"; the first loss was {first:.4g}, the last {last:.4g}"
        return f"the weights were finite in every sample{course}"

    def conclude(self) -> Iterator[RawFinding]:
        if (damage := self._damage) is None:
            unconfirmed = filter(_may_have_applied_it, self._first_bad_updates.values())
            yield from map(self._describe_unconfirmed, islice(unconfirmed, 1))
            return
        finding = self._describe_replay(damage) if damage.replay else self._describe(damage)
        if not damage.parameters & self.state.parameters.non_finite:
            finding.severity = Severity.NOTE
            finding.message += "; the job later went back to finite weights"
        yield finding

    def _describe(self, damage: _Damage) -> RawFinding:
        update, names = damage.update, self.state.parameters.names(damage.parameters)
        outcome = f"left {names} non-finite"
        return self._finding(
            update, f"reached the weights, and ruined {names}", outcome, damage.parameters
        )

    def _describe_unconfirmed(self, update: Update) -> RawFinding:
        """Describe an update after which the run ended, before the weights could be sampled."""
        outcome = "used those gradients; the run ended before the weights were sampled again"
        finding = self._finding(
            update, "was stepped on, and may have reached the weights", outcome, update.parameters
        )
        if not _has_non_finite_norm(update):
            finding.severity = Severity.WARNING  # a NaN loss can still have finite gradients
        return finding

    def _describe_replay(self, damage: _Damage) -> RawFinding:
        assert damage.replay is not None
        names = self.state.parameters.names(damage.parameters)
        return RawFinding(
            Severity.ERROR,
            f"{names} became non-finite while a CUDA graph was replayed",
            damage.replay,
            [RawEvidence(damage.replay, "the steps inside its replays cannot be seen")],
            "run the same steps without the graph, to find the one at fault",
            damage.parameters,
        )

    def _finding(self, update: Update, effect: str, outcome: str, affected: Mask) -> RawFinding:
        bad = _pass_with_non_finite_loss(update)
        backward = bad or next(reversed(update.sources), None)
        if bad is not None:
            what, fix = f"a loss of {bad.loss}", self._fix_for_loss(bad)
            evidence = [*self._first_ops(bad), RawEvidence(bad.call, f"backward ran on {what}")]
        else:
            what = "a non-finite update"
            fix = "add an epsilon to the input of ops such as sqrt, or lower the learning rate"
            evidence = list(self._possible_causes(backward)) if backward else []
        evidence.append(RawEvidence(update.call, f"{messages.step(update.optimizer)} {outcome}"))
        return RawFinding(
            Severity.ERROR,
            f"{what} {effect}",
            backward.call if backward is not None else update.call,
            evidence,
            f"{fix}; skip the step when the gradient norm is not finite",
            affected,
        )

    def _first_ops(self, backward: BackwardPass) -> Iterator[RawEvidence]:
        for saved in backward.saved:
            if saved.non_finite:
                at = Location(self.state.definitions.stack(saved.stack), backward.call.step, 0)
                note = f"{messages.node_name(saved.node)} is the first op known to have met one"
                yield RawEvidence(at, f"{note}, in a tensor {list(saved.shape)}")

    def _fix_for_loss(self, backward: BackwardPass) -> str:
        fix = "check the batch and the ops that lead to the loss"
        was_searched = backward.window is not None and backward.window.full
        if backward.is_loss_late and not was_searched:
            fix += f" (for the first op, {messages.rerun_with_ops(backward.call.step)})"
        return fix

    def _possible_causes(self, backward: BackwardPass) -> Iterator[RawEvidence]:
        for op in self._singular_ops.get(backward.call.event.stack, []):
            note = f"possible cause: {op.name} can be finite where its derivative is not"
            yield RawEvidence(Location(op.stack, backward.call.step, 0), note)
        loss = "" if backward.loss is None else f" on a finite loss of {backward.loss:.4g}"
        yield RawEvidence(backward.call, f"backward ran{loss}")


def _may_have_applied_it(update: Update) -> bool:
    """A scaler may skip inside a fused step, and a job may replace the NaNs in its gradients."""
    return not update.through_scaler and not any(c.edited for c in update.fresh)


def _is_non_finite(number: float | None) -> bool:
    return number is not None and not math.isfinite(number)


def _pass_with_non_finite_loss(update: Update) -> BackwardPass | None:
    return next((source for source in update.sources if _is_non_finite(source.loss)), None)


def _has_non_finite_norm(update: Update) -> bool:
    return any(c.clipping is not None and _is_non_finite(c.clipping.norm) for c in update.fresh)


def _is_singular(op: Op) -> bool:
    exponents = [a for a in op.event.arguments[1:] if type(a) is float] if op.name == "pow" else []
    is_root = any(0 < exponent < 1 for exponent in exponents)
    return op.reads_attached and (op.name in _SINGULAR_OPS or is_root)
