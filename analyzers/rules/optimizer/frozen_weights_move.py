"""Finds weights that an optimizer keeps changing after the job has frozen them."""

from collections.abc import Iterator

from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, union
from ....replayer.state.optimizers import Update
from ....replayer.state.parameters import WeightSample
from ....traces.records import events
from ....traces.records.kinds import Record
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, Rule


class FrozenWeightsMove(Rule):
    """Weights that the job has frozen are still changed by their optimizer.

    An optimizer skips only the parameters whose `.grad` is None. One that is frozen while it holds
    a gradient, even a zeroed one, goes on moving by momentum and weight decay. And
    `layer.requires_grad = False` freezes nothing: it only sets an attribute of the module.

    ## Example

    ```python
    model.encoder.requires_grad = False
    ```

    Use instead:

    ```python
    model.encoder.requires_grad_(False)
    ```

    ## Limits

    - A freeze is noticed when the recorder next scans the model, which may be many steps later.
    - Gradients that the job assigns to frozen parameters itself, as to master weights, are meant.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.WEIGHTS)
    min_updates = MIN_OCCASIONS
    explains = ("optimizer/stale-gradient",)
    is_about_layers = True
    event_types = (events.Trainable,)

    def prepare(self) -> None:
        self._ever_frozen: Mask = 0
        self._frozen_since_sample: Mask = 0
        self._stepped_on: dict[Mask, Update] = {}  # frozen parameters, on an old gradient

    @property
    def _flagged(self) -> Mask:
        """A job that has really frozen a parameter knows how to, and keeps the flag for itself."""
        return self.state.parameters.flagged & ~self._ever_frozen

    def on_event(self, event: Record) -> None:
        self._ever_frozen |= self.state.parameters.in_modules & ~self.state.parameters.trainable

    def on_update(self, update: Update) -> None:
        fresh = union(contribution.parameters for contribution in update.fresh)
        self._frozen_since_sample &= ~fresh
        held = update.optimizer.parameters & self.state.gradients.present
        frozen = held & (self._frozen_since_sample | self._flagged & fresh)
        if frozen and not update.skipped and self.has_room(self._stepped_on, frozen):
            self._stepped_on.setdefault(frozen, update)

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        frozen = self._frozen_since_sample & ~self.state.parameters.trainable
        for parameters, update in self._stepped_on.items():
            if moved := parameters & sample.changed & (frozen | self._flagged):
                self.report(update.optimizer, self._describe(update, moved))
        self._stepped_on.clear()
        self._frozen_since_sample |= sample.parameters
        self._frozen_since_sample &= ~self.state.parameters.trainable

    def why_not_applicable(self) -> str | None:
        was_frozen = self.state.optimizers.ever_held & ~self.state.parameters.trainable
        return None if was_frozen or self._flagged else "no optimizer holds a frozen weight"

    def conclude(self) -> Iterator[RawFinding]:
        for finding in super().conclude():
            finding.count = 1  # the repeats are those of the samples
            yield finding

    def _describe(self, update: Update, moved: Mask) -> RawFinding:
        optimizer, names = update.optimizer, self.state.parameters.names(moved)
        if moved & self._flagged:
            why = "requires_grad = False on a module only sets an attribute"
            fix = "call requires_grad_(False) on the module"
        else:
            why = "an old gradient keeps momentum and weight decay going"
            fix = "set .grad to None when freezing, as zero_grad() does by default"
        evidence = [RawEvidence(update.call, f"{messages.step(optimizer)} changed {names}")]
        message = f"{names} should be frozen, but still {messages.agree(moved, 'moves', 'move')}"
        return RawFinding(Severity.WARNING, f"{message}: {why}", update.call, evidence, fix, moved)
