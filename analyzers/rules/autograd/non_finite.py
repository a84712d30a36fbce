"""Finds the update that put a NaN or an infinity into the weights."""

import math
from collections.abc import Iterator

from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....replayer.state.ops import Op
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Ops whose result can be finite where their derivative is not.
_SINGULAR_OPS = frozenset(
    {"sqrt", "acos", "asin", "acosh", "atan2", "std", "_linalg_svd", "_linalg_eigh"}
)
# These are only candidates, so a long list would bury the facts.
_MAX_SINGULAR_OPS_SHOWN = 3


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
    - If the job returns to finite weights, as a learning-rate search does, the finding is a note.
    """

    probes = ("optimizers", "backward", "samples")
    reads_gradients = False

    def prepare(self) -> None:
        self._last_updates: dict[Optimizer, Update] = {}
        # The first update with a non-finite loss or norm since the weights were last sampled.
        self._first_bad_updates: dict[Optimizer, Update] = {}
        self._singular_ops: dict[int, list[Op]] = {}  # by the backward's stack id
        self._finding: RawFinding | None = None
        self._blamed_backward: BackwardPass | None = None

    def on_update(self, update: Update) -> None:
        if not update.skipped and update.contributions:
            self._last_updates[update.optimizer] = update
            if _pass_with_non_finite_loss(update) or _has_non_finite_norm(update):
                self._first_bad_updates.setdefault(update.optimizer, update)

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        for optimizer in self.state.optimizers.holding(sample.parameters):
            first_bad = self._first_bad_updates.pop(optimizer, None)
            update = first_bad or self._last_updates.get(optimizer)
            affected = sample.became_non_finite & optimizer.parameters
            if not affected or update is None:
                continue
            # Keep the earlier finding, unless the job had recovered from that one.
            already_non_finite = self.state.parameters.non_finite & ~sample.became_non_finite
            if self._finding is None or not self._finding.parameters & already_non_finite:
                self._finding = self._describe(update, affected)

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            by_line = {op.event.stack: op for op in behind(backward) if _is_singular(op)}
            in_order = sorted(by_line.values(), key=lambda op: op.number)
            self._singular_ops[backward.call.event.stack] = in_order[:_MAX_SINGULAR_OPS_SHOWN]

    def conclude(self) -> Iterator[RawFinding]:
        finding, backward = self._finding, self._blamed_backward
        if finding is None:
            return
        if backward is not None and not _is_non_finite(backward.loss):
            for op in self._singular_ops.get(backward.call.event.stack, []):
                location = Location(op.stack, backward.call.step, 0)
                note = f"possible cause: {op.name} can be finite where its derivative is not"
                finding.evidence.insert(-2, RawEvidence(location, note))  # before backward and step
        if not finding.parameters & self.state.parameters.non_finite:
            finding.severity = Severity.NOTE
            finding.message += "; the job later went back to finite weights"
        yield finding

    def _describe(self, update: Update, affected: Mask) -> RawFinding:
        state, bad = self.state, _pass_with_non_finite_loss(update)
        self._blamed_backward = backward = bad or next(reversed(update.sources), None)
        names, evidence = state.parameters.names(affected), []
        for saved in [saved for saved in bad.saved if saved.non_finite] if bad else []:
            location = Location(state.definitions.stack(saved.stack), update.call.step, 0)
            note = f"{messages.node_name(saved.node)} is the first op known to have met one"
            evidence.append(RawEvidence(location, f"{note}, in a tensor {list(saved.shape)}"))
        if bad is not None:
            evidence.append(RawEvidence(bad.call, f"backward ran on a loss of {bad.loss}"))
            what, fix = f"a loss of {bad.loss}", "check the batch and the ops that lead to the loss"
        else:
            what = "a non-finite update"
            fix = "add an epsilon to the input of ops such as sqrt, or lower the learning rate"
            if backward is not None:
                loss = "" if backward.loss is None else f" on a finite loss of {backward.loss:.4g}"
                evidence.append(RawEvidence(backward.call, f"backward ran{loss}"))
        evidence.append(
            RawEvidence(update.call, f"{messages.step(update.optimizer)} left {names} non-finite")
        )
        return RawFinding(
            Severity.ERROR,
            f"{what} reached the weights, and ruined {names}",
            backward.call if backward is not None else update.call,
            evidence,
            f"{fix}; skip the step when the gradient norm is not finite",
            affected,
        )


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
