"""Finds the update that put a NaN or an infinity into the weights, and where that began."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ....replayer.engine.run import Process
from ....replayer.foldable import Accumulator, is_finite
from ....replayer.formatting import plural
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _batches
from ._nan_origin import Origin, OriginFinder

# A loss that grew by this factor over so many passes did not overflow because of one batch.
_DIVERGENCE_FACTOR, _RECENT_LOSSES = 1e3, 16

_STEPS_ON_RUINED_WEIGHTS = 2
_MAX_OTHER_RANKS_SHOWN = 3
_MAX_PASSES_SHOWN = 4

_SKIP = "skip the step when the gradient norm is not finite"


class _Loss(NamedTuple):
    """`stack` is the id of its backward's."""

    stack: int
    step: int
    order: int
    loss: float


class _RecentLosses(Accumulator):
    """The last finite ones."""

    def __init__(self) -> None:
        self._fields: deque[tuple[int, int, int, float]] = deque(maxlen=_RECENT_LOSSES)

    def add(self, fields: tuple[int, int, int, float]) -> None:
        self._fields.append(fields)

    @property
    def all(self) -> list[_Loss]:
        return list(map(_Loss._make, self._fields))


@dataclass(eq=False)
class _Damage:
    """The parameters that an update, or else a CUDA graph's `replay`, left non-finite.

    Each counts if it was so at its first sample since, which need not be the same for all.
    `bad_gradients` is what the optimizer's momentum showed, if that was sampled in time.
    `latest` is the last update before the sample.
    """

    update: Update
    latest: Update
    replay: Location | None
    parameters: Mask = 0
    sampled: Mask = 0
    bad_gradients: bool | None = None


@dataclass(eq=False)
class _Finding(RawFinding):
    """`is_own` means that this rank's loss was not finite. If not, `batches` has its data."""

    is_own: bool = False
    batches: list[RawEvidence] = field(default_factory=list)


class NonFinite(Rule):
    """A NaN or an infinity in the loss or the gradients reached the weights.

    One such update ruins the model for good, and the job keeps running. The finding names the
    first rank, whether the value began in the input, the forward, the backward or the update, and
    the dataset indices of that batch. For the forward it names the op, its module and its line.

    The loss may well be finite in the step that does the damage: the derivative of `sqrt` at 0 is
    infinite, and `torch.where` does not stop a NaN gradient from the branch that it leaves out.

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
    - A graph keeps only some results, so the op is one of those since the last finite result. The
      finding lists the candidates if there are several. Their lines come from an op window that saw
      the same graph; with none, the nearest weight is named.
    - A NaN that begins in backward shows only when its graph is gone. So does any on a device,
      outside the steps of `--ops`. For those, `tracerec run --capture` names the op.
    - It is a note if the job returns to finite weights, as a learning-rate search does, or if it
      skips the steps whose loss is not finite.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.LOSSES, Fact.WEIGHTS)
    spreads = True

    def prepare(self) -> None:
        self._last_updates: dict[Optimizer, Update] = {}
        # The first update with a non-finite loss or norm since the weights were last sampled.
        self._first_bad_updates: dict[Optimizer, Update] = {}
        self._unsampled: Mask = 0  # of those updates' parameters
        self._samples_inside_step: list[WeightSample] = []
        self._origins = OriginFinder(self.state)
        self._damage: _Damage | None = None
        self._first_loss: float | None = None
        self._recent = _RecentLosses()
        self._last_finite_order = 0
        self._first_bad_pass: BackwardPass | None = None
        self._divergence: list[RawEvidence] = []
        self._bad_passes = self._end_of_first_streak = 0

    def on_update(self, update: Update) -> None:
        if not update.skipped and update.contributions:
            self._last_updates[update.optimizer] = update
            if _pass_with_non_finite_loss(update) or _has_non_finite_norm(update):
                self._first_bad_updates.setdefault(update.optimizer, update)
                self._unsampled |= update.parameters
        while self._samples_inside_step:
            self._take_sample(self._samples_inside_step.pop(0))

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        """One from the end of a step shows that step's result, and so waits for its update."""
        call, last = self.state.calls.innermost, self.state.last_backward
        if call is not None and isinstance(step := call.event, events.Step):
            has_run = not step.closure or (last is not None and last.call.order > call.order)
            if has_run and not self.state.optimizers[step.optimizer].wraps:
                self._samples_inside_step.append(sample)
                return
        self._take_sample(sample)

    def _take_sample(self, sample: WeightSample) -> None:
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
                latest = self._last_updates[optimizer]
                damage = self._damage = _Damage(update, latest, replay if is_unseen else None)
            if damage is not None and damage.update.optimizer is optimizer:
                damage.parameters |= affected & ~damage.sampled
                damage.sampled |= sample.parameters

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.MOMENTUM and (damage := self._damage) is not None:
            is_fresh = self._last_updates.get(damage.update.optimizer) is damage.update
            if is_fresh and mask_of(values.keys) & damage.parameters:
                damage.bad_gradients = damage.bad_gradients or bool(values.non_finite)

    def on_window(self, window: Window) -> None:
        self._origins.on_window(window)

    def on_backward(self, backward: BackwardPass) -> None:
        if _is_non_finite(backward.loss) and not _may_be_scaled_too_far(backward):
            if self._first_bad_pass is None:
                self._first_bad_pass, self._divergence = backward, list(self._growth(backward))
            if self._last_finite_order < self._first_bad_pass.call.order:
                self._end_of_first_streak = backward.call.order
            self._bad_passes += 1
        elif backward.loss is not None and backward.scaled is False:
            self._first_loss = backward.loss if self._first_loss is None else self._first_loss
            call = backward.call
            self._recent.add((call.event.stack, call.step, call.order, backward.loss))
            self._last_finite_order = call.order

    def measurement(self) -> str:
        course = ""
        if recent := self._recent.all:
            first, last = self._first_loss, recent[-1].loss
            course = f"; the first loss was {first:.4g}, the last {last:.4g}"
        return f"the weights were finite in every sample{course}"

    def conclude(self) -> Iterator[RawFinding]:
        unconfirmed = next(filter(_may_have_applied_it, self._first_bad_updates.values()), None)
        if (damage := self._damage) is not None:
            finding = self._describe_replay(damage) if damage.replay else self._describe(damage)
            if not damage.parameters & self.state.parameters.non_finite:
                finding.severity = Severity.NOTE
                finding.message += "; the job later went back to finite weights"
            yield finding
        elif unconfirmed is not None:
            yield self._describe_unconfirmed(unconfirmed)
        elif self._first_bad_pass is not None:
            finding = self._of_loss(self._first_bad_pass, "was kept from the weights")
            finding.severity, finding.count = Severity.NOTE, self._bad_passes
            yield finding

    def is_final(self, finding: RawFinding) -> bool:
        """A job that means to go back to finite weights does not train on with ruined ones."""
        damage = self._damage
        steps = self.state.step - damage.update.call.step if damage else 0
        return finding.severity is Severity.ERROR and steps > _STEPS_ON_RUINED_WEIGHTS

    @classmethod
    def across_ranks(
        cls, found: list[tuple[Process, _Finding]]
    ) -> list[tuple[Process, RawFinding]]:
        """Keep the earliest. A rank whose own loss was finite only got it through the reduction."""
        (process, first), *others = sorted(
            found, key=lambda f: (f[1].severity, f[1].at.step, not f[1].is_own, f[0].rank or 0)
        )
        first.involves = [other for other, _ in others]
        alike = [(p, f) for p, f in others if f.at.step == first.at.step]
        if first.is_own and (count := sum(f.is_own for _, f in alike)):
            first.message += f"; the loss of {plural(count, 'other rank')} was not finite either"
        shown, own = alike[: _MAX_OTHER_RANKS_SHOWN * (not first.is_own)], len(first.batches)
        first.evidence[own:own] = [e._replace(process=p) for p, f in shown for e in f.batches]
        return [(process, first)]

    def _how_to_name_the_op(self) -> str:
        if any(not event.problem for event, _, _ in self.state.captures):
            return "`tracerec replay --execute --capture FOLDER` names the op"
        return "to name the op, record again with `tracerec run --capture FOLDER`"

    def _growth(self, bad: BackwardPass) -> Iterator[RawEvidence]:
        earlier = [b for b in self._recent.all if b.stack == bad.call.event.stack]
        losses = [abs(each.loss) for each in earlier]
        usual = max(abs(self._first_loss or 0), *losses[:1], 0)
        if losses and losses[-1] > _DIVERGENCE_FACTOR * usual > 0:
            note = f"the loss had grown from {losses[0]:.3g} in step {earlier[0].step}"
            last = Location(bad.call.stack, earlier[-1].step, earlier[-1].order)
            yield RawEvidence(last, f"{note} to {losses[-1]:.3g}")

    def _describe(self, damage: _Damage) -> _Finding:
        names = self.state.parameters.names(damage.parameters)
        effect = f"reached the weights, and ruined {names}"
        outcome = f"left {names} non-finite"
        if damage.latest is not damage.update and not _is_surely_ruinous(damage.update):
            outcome += f", then or by step {damage.latest.call.step}"
        return self._finding(damage, effect, outcome)

    def _describe_unconfirmed(self, update: Update) -> _Finding:
        """Describe an update after which the run ended, before the weights could be sampled."""
        finding = self._finding(
            _Damage(update, update, None, update.parameters),
            "was stepped on, and may have reached the weights",
            "used those gradients; the run ended before the weights were sampled again",
        )
        if not _has_non_finite_norm(update):
            finding.severity = Severity.WARNING  # a NaN loss can still have finite gradients
        return finding

    def _describe_replay(self, damage: _Damage) -> _Finding:
        assert damage.replay is not None
        names = self.state.parameters.names(damage.parameters)
        return _Finding(
            Severity.ERROR,
            f"{names} became non-finite while a CUDA graph was replayed",
            damage.replay,
            [RawEvidence(damage.replay, "the steps inside its replays cannot be seen")],
            "run the same steps without the graph, to find the one at fault",
            damage.parameters,
        )

    def _finding(self, damage: _Damage, effect: str, outcome: str) -> _Finding:
        update = damage.update
        bad = _pass_with_non_finite_loss(update)
        finding = self._of_loss(bad, effect) if bad else self._of_update(damage, effect)
        step = messages.step(update.optimizer)
        finding.evidence.append(RawEvidence(update.call, f"{step} {outcome}"))
        finding.fix += f"; {_SKIP}"
        finding.parameters = damage.parameters
        return finding

    def _of_loss(self, backward: BackwardPass, effect: str) -> _Finding:
        fix = f"check the batch and the ops that lead to the loss ({self._how_to_name_the_op()})"
        origin = self._origins.of_loss(backward) or Origin("", fix)
        first = self._first_bad_pass
        if first and self._divergence and backward.call.order <= self._end_of_first_streak:
            backward = first
            origin = Origin(
                "as training diverged", "lower the learning rate", None, self._divergence
            )
        message = f"a loss of {backward.loss}{_batches.on_rank(self.state)} {effect}"
        found = backward.non_finite
        shape, rows = (found.shape, found.rows) if found else ((), ())
        return _Finding(
            Severity.ERROR,
            f"{message}; it began {origin.where}" if origin.where else message,
            origin.at or backward.call,
            [
                *_batches.evidence(self.state, backward, shape, rows),
                *origin.evidence,
                RawEvidence(backward.call, f"backward ran on a loss of {backward.loss}"),
            ],
            origin.fix,
            is_own=True,
        )

    def _of_update(self, damage: _Damage, effect: str) -> _Finding:
        """Describe damage that came after a finite loss."""
        update = damage.update
        passes = update.passes[-_MAX_PASSES_SHOWN:]
        bad_gradients = _were_gradients_bad(damage)
        at = passes[-1].call if passes and bad_gradients is not False else update.call
        batches = [e for backward in passes for e in _batches.evidence(self.state, backward)]
        evidence, where = list(batches), ""
        fix = "add an epsilon to the input of ops such as sqrt, or lower the learning rate"
        if bad_gradients is False:
            where = "in the update, or in a write that followed it: the gradients were finite"
            fix = "check the optimizer's rate and eps, which float16 rounds to 0, and such writes"
        elif passes:
            evidence += self._origins.singular_ops(passes[-1], damage.parameters)
            fix += f" ({self._how_to_name_the_op()})"
            if passes[-1].loss is not None:
                where = "in backward" if bad_gradients else "in backward or in the update"
                where += ", on one of the ranks" if passes[-1].reduced else ""
        for backward in passes[-1:]:
            loss = "" if backward.loss is None else f" on a finite loss of {backward.loss:.4g}"
            evidence.append(RawEvidence(backward.call, f"backward ran{loss}"))
        message = f"a non-finite update {effect}" + (f"; it began {where}" if where else "")
        return _Finding(Severity.ERROR, message, at, evidence, fix, batches=batches)


def _may_be_scaled_too_far(backward: BackwardPass) -> bool:
    """Whether an infinite loss may be a finite one times a GradScaler's scale."""
    is_earlier = backward.non_finite is not None and bool(backward.non_finite.shape)
    return backward.scaled is not False and math.isinf(backward.loss or 0) and not is_earlier


def _were_gradients_bad(damage: _Damage) -> bool | None:
    """Return whether an update was given non-finite gradients, or None if that is unknown."""
    update = damage.update
    if _has_non_finite_norm(update):
        return True
    is_measured = [
        c.clipping and c.clipping.norm is not None and not c.edited for c in update.fresh
    ]
    if damage.bad_gradients is None and is_measured and all(is_measured):
        return False
    return damage.bad_gradients


def _is_surely_ruinous(update: Update) -> bool:
    """A loss that has only overflowed may still have finite gradients, for many steps."""
    return _has_non_finite_norm(update) or any(math.isnan(b.loss or 0) for b in update.passes)


def _may_have_applied_it(update: Update) -> bool:
    """A scaler may skip inside a fused step, and a job may replace the NaNs in its gradients."""
    return not update.through_scaler and not any(c.edited for c in update.fresh)


def _is_non_finite(number: float | None) -> bool:
    return number is not None and not is_finite(number)


def _pass_with_non_finite_loss(update: Update) -> BackwardPass | None:
    if not any(_is_non_finite(each.loss) for each in (*update.recent_passes, *update.sources)):
        return None  # as in nearly every step
    return next((each for each in update.passes if _is_non_finite(each.loss)), None)


def _has_non_finite_norm(update: Update) -> bool:
    return any(c.clipping is not None and _is_non_finite(c.clipping.norm) for c in update.fresh)
