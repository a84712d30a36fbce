"""Finds weights that go back to their start while their optimizer does not."""

from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.definitions import Mask, mask_of, members, union
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class PartialReset(Rule):
    """The weights are reset to their first values, but the optimizer keeps its state.

    Each fold or trial should start alike. If only the weights are restored, the next one begins
    with the last one's momentum and decayed learning rate, so their results cannot be compared.

    ## Example

    ```python
    for fold in folds:
        model.load_state_dict(initial)
        train(model, optimizer, fold)
    ```

    Use instead:

    ```python
    for fold in folds:
        model.load_state_dict(initial)
        train(model, torch.optim.Adam(model.parameters()), fold)
    ```

    ## Limits

    Only a `load_state_dict` of the weights that training began with is recognized. Going back to a
    later state, such as the best one, is often meant to keep the optimizer as it is.
    """

    needs = (Fact.LOADS, Fact.UPDATES, Fact.WEIGHTS)
    call_types = (events.LoadOptimizerState, events.LoadWeights)

    def prepare(self) -> None:
        self._first_digests: dict[int, int] = {}
        self._stepped: Mask = 0
        self._first_rates: dict[Optimizer, float | None] = {}
        # What the last load since each optimizer's step brought: the first weights, or others.
        self._resets: dict[Optimizer, Call[Any]] = {}
        self._loaded_other: set[Optimizer] = set()
        self._moves_on: set[Optimizer] = set()  # has trained on from some other load
        self._restored: set[Optimizer] = set()  # since their last step

    def on_values(self, values: events.Values) -> None:
        state, digests = self.state, dict(zip(values.keys, values.digests, strict=False))
        if values.subject == events.WEIGHTS and (new := mask_of(digests) & ~self._stepped):
            self._first_digests.update((p, digests[p]) for p in members(new))
        elif values.subject == events.LOADED_WEIGHTS and events.LoadWeights in state.last:
            same = mask_of(p for p, each in digests.items() if self._first_digests.get(p) == each)
            for optimizer in state.optimizers.holding(mask_of(digests)):
                moved: Mask = optimizer.parameters & state.parameters.changed & mask_of(digests)
                if moved and not moved & ~same and optimizer.updates:
                    self._resets[optimizer] = state.last[events.LoadWeights]
                elif optimizer.updates:
                    self._loaded_other.add(optimizer)

    def on_call(self, call: Call[Any]) -> None:
        optimizers = self.state.optimizers
        if isinstance(call.event, events.LoadWeights):
            for optimizer in optimizers.holding(self.state.definitions.mask(call.event.parameters)):
                self._resets.pop(optimizer, None)
                self._loaded_other.discard(optimizer)
        else:
            self._restored.add(optimizers.innermost(call.event.optimizer))

    def conclude(self) -> Iterator[RawFinding]:
        """Meta-learning also goes back to the first weights, but only after its first task."""
        moving_on = union(optimizer.parameters for optimizer in self._moves_on)
        yield from (each for each in super().conclude() if not each.parameters & moving_on)

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        self._stepped |= optimizer.parameters
        if optimizer.updates == 1 and self.has_room(self._first_rates, optimizer):
            self._first_rates[optimizer] = optimizer.rate
        if optimizer in self._loaded_other:
            self._moves_on.add(optimizer)
        load, is_restored = self._resets.pop(optimizer, None), optimizer in self._restored
        self._restored.discard(optimizer)
        if load is None or is_restored:
            return
        first, rate = self._first_rates.get(optimizer), optimizer.rate
        is_scheduled = self.state.schedules.driving(optimizer) is not None
        if is_scheduled and first and rate is not None and rate < first:
            kept = f"at a learning rate of {rate:.3g}, where it had begun at {first:.3g}"
        elif optimizer.state_before_step:
            kept = f"with the state of {formatting.plural(optimizer.updates - 1, 'earlier step')}"
        else:
            return
        evidence = [
            RawEvidence(load, "the weights went back to their first values"),
            RawEvidence(update.call, f"{messages.step(optimizer)} went on {kept}"),
        ]
        message = f"the weights are reset, but their {optimizer.name} is not"
        fix = "build a new optimizer and scheduler along with each reset"
        finding = RawFinding(Severity.WARNING, message, load, evidence, fix, optimizer.parameters)
        self.report(load.stack, finding)
