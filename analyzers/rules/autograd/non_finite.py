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

# Finite where they are defined, with a derivative that is not.
_STEEP = frozenset({"sqrt", "acos", "asin", "acosh", "atan2", "std", "_linalg_svd", "_linalg_eigh"})
_STEEP_SHOWN = 3


class NonFinite(Rule):
    """A NaN or an infinity in the loss or the gradients reached the weights.

    One such update ruins the model for good, and the job runs on. The loss may well be finite at
    the step that does the damage: the derivative of `sqrt` at 0 is not, and `torch.where` does not
    stop a NaN from the branch that it leaves out.

    ## Example

    ```python
    distance = (left - right).square().sum(1).sqrt()
    ```

    Use instead:

    ```python
    distance = ((left - right).square().sum(1) + 1e-9).sqrt()
    ```

    ## Limits

    Weights are sampled, at once after a non-finite loss or norm and otherwise on a schedule. So a
    NaN that stays in a few elements and never reaches the loss may be missed, or dated late. If the
    job goes back to finite weights, as a search for a learning rate does, this is a note.
    """

    probes = ("optimizers", "backward", "samples")
    reads_gradients = False

    def prepare(self) -> None:
        self._latest: dict[Optimizer, Update] = {}
        self._suspects: dict[Optimizer, Update] = {}  # the first since its weights were last clean
        self._steep: dict[int, list[Op]] = {}  # by backward stack
        self._found: RawFinding | None = None
        self._backward: BackwardPass | None = None

    def on_update(self, update: Update) -> None:
        if not update.skipped and update.contributions:
            self._latest[update.optimizer] = update
            if _bad_pass(update) or _bad_norm(update):
                self._suspects.setdefault(update.optimizer, update)

    def on_weights(self, sample: WeightSample, moment: Location) -> None:
        for optimizer in self.state.optimizers.holding(sample.parameters):
            suspect, latest = self._suspects.pop(optimizer, None), self._latest.get(optimizer)
            spoiled = sample.became_non_finite & optimizer.parameters
            recovered = self._found and not self._found.parameters & self._was_bad(sample)
            if spoiled and latest is not None and (self._found is None or recovered):
                self._found = self._describe(suspect or latest, spoiled)

    def _was_bad(self, sample: WeightSample) -> Mask:
        return self.state.parameters.non_finite & ~sample.became_non_finite

    def on_window(self, window: Window) -> None:
        for backward in window.passes:
            feeding = behind(backward)
            steep = {op.event.stack: op for op in feeding if _is_steep(op)}
            found = sorted(steep.values(), key=lambda op: op.number)[:_STEEP_SHOWN]
            self._steep[backward.call.event.stack] = found

    def conclude(self) -> Iterator[RawFinding]:
        diagnosis, backward = self._found, self._backward
        if diagnosis is None:
            return
        if backward is not None and not _is_bad(backward.loss):
            for op in self._steep.get(backward.call.event.stack, []):
                place = Location(op.stack, backward.call.step, 0)
                note = f"a suspect: {op.name} can be finite where its derivative is not"
                diagnosis.evidence.insert(-2, RawEvidence(place, note))
        if not diagnosis.parameters & self.state.parameters.non_finite:
            diagnosis.severity = Severity.NOTE
            diagnosis.message += "; the job later went back to finite weights"
        yield diagnosis

    def _describe(self, update: Update, spoiled: Mask) -> RawFinding:
        state, bad = self.state, _bad_pass(update)
        self._backward = backward = bad or next(reversed(update.sources), None)
        names, clues = state.parameters.names(spoiled), []
        for saved in [saved for saved in bad.saved if saved.non_finite] if bad else []:
            place = Location(state.definitions.stack(saved.stack), update.call.step, 0)
            note = f"{messages.node_name(saved.node)} is the first op known to have met one"
            clues.append(RawEvidence(place, f"{note}, in a tensor {list(saved.shape)}"))
        if bad is not None:
            clues.append(RawEvidence(bad.call, f"backward ran on a loss of {bad.loss}"))
            what, fix = f"a loss of {bad.loss}", "check the batch and the ops that lead to the loss"
        else:
            what, fix = (
                "a non-finite update",
                "keep such ops away from their edge, or lower the rate",
            )
            if backward is not None:
                loss = "" if backward.loss is None else f" on a finite loss of {backward.loss:.4g}"
                clues.append(RawEvidence(backward.call, f"backward ran{loss}"))
        clues.append(
            RawEvidence(update.call, f"{messages.step(update.optimizer)} left {names} non-finite")
        )
        return RawFinding(
            Severity.ERROR,
            f"{what} reached the weights, and ruined {names}",
            backward.call if backward is not None else update.call,
            clues,
            f"{fix}; skip the step when the gradient norm is not finite",
            spoiled,
        )


def _is_bad(number: float | None) -> bool:
    return number is not None and not math.isfinite(number)


def _bad_pass(update: Update) -> BackwardPass | None:
    return next((source for source in update.sources if _is_bad(source.loss)), None)


def _bad_norm(update: Update) -> bool:
    return any(c.clipping is not None and _is_bad(c.clipping.norm) for c in update.fresh)


def _is_steep(op: Op) -> bool:
    exponents = [a for a in op.event.arguments[1:] if type(a) is float] if op.name == "pow" else []
    return op.reads_attached and (op.name in _STEEP or any(0 < power < 1 for power in exponents))
