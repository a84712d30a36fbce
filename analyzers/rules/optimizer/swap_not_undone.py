"""Finds weights that are replaced for an evaluation, and then trained on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....replayer.state.calls import Call
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ....traces.records.kinds import Record
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule


class _Swap(NamedTuple):
    """A write to the watched weight, found at `evaluation`, that `update` then built on."""

    evaluation: Call[Any]
    update: Update


class SwapNotUndone(Rule):
    """The weights are overwritten before each evaluation, and training goes on from the new ones.

    A job that evaluates a moving average of its weights copies that into the model. Unless it
    copies the trained weights back, each evaluation throws away the recent steps.

    ## Example

    ```python
    average.copy_to(model)
    validate(model)
    ```

    Use instead:

    ```python
    trained = copy.deepcopy(model.state_dict())
    average.copy_to(model)
    validate(model)
    model.load_state_dict(trained)
    ```

    ## Limits

    - This is always a note, since pruning and federated averaging look the same.
    - One weight's version counter is watched. It shows no line, and no write through `.data`.
    """

    needs = (Fact.UPDATES, Fact.EVALUATION, Fact.WEIGHT_VERSIONS, Fact.EVERY_CALL)
    event_types = (events.WeightVersion,)

    def prepare(self) -> None:
        self._last: events.WeightVersion | None = None
        self._updates = 0  # of the watched weight, since it was last read
        self._writes_per_update: int | None = None  # the most seen from one forward to the next
        self._evaluation: Call[Any] | None = None  # the first since the last update
        self._was_swapped = False
        self._swaps: Recurrence[_Swap] = Recurrence()

    def on_event(self, event: Record) -> None:
        assert isinstance(event, events.WeightVersion)
        last, call = self._last, self.state.calls.innermost
        if call is None or not isinstance(call.event, events.Forward):
            return
        updates, self._updates, self._last = self._updates, 0, event
        if last is None or last.parameter != event.parameter:
            self._writes_per_update = self._evaluation = None
            return
        writes = event.version - last.version
        if not updates:
            self._was_swapped &= not writes
        elif call.event.grad_enabled:
            if updates == 1:
                self._writes_per_update = max(writes, self._writes_per_update or 0)
        elif self._writes_per_update is not None:
            self._evaluation = call
            self._was_swapped = writes > updates * self._writes_per_update

    def on_update(self, update: Update) -> None:
        if self._last is None or not update.parameters >> self._last.parameter & 1:
            return
        self._updates += not update.skipped
        if self._evaluation is not None:
            self._swaps.record(_Swap(self._evaluation, update) if self._was_swapped else None)
            self._evaluation = None

    def why_not_applicable(self) -> str | None:
        return None if self._swaps.occasions else "no training followed an evaluation"

    def conclude(self) -> Iterator[RawFinding]:
        if self._swaps.is_persistent and self._swaps.example is not None:
            evaluation, update = self._swaps.example
            evidence = [
                RawEvidence(evaluation, "something other than a step had written to the weights"),
                RawEvidence(update.call, f"{messages.step(update.optimizer)} went on from those"),
            ]
            yield RawFinding(
                Severity.NOTE,
                "the weights are overwritten before each evaluation, and no restore was seen",
                update.call,
                evidence,
                "if averaged weights are copied in for the evaluation, copy the trained ones back",
                count=self._swaps.count,
            )
