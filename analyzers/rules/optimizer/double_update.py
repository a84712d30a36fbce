"""Finds gradients that are applied to the same parameter twice."""

from collections.abc import Iterator
from typing import NamedTuple

from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Pattern, Recurrences
from ...engine.rule import RawEvidence, RawFinding, Rule


class _Repeat(NamedTuple):
    """An update of `parameters` on the gradients that `other` had applied at `earlier`."""

    update: Update
    parameters: Mask
    other: Optimizer
    earlier: Location


class DoubleUpdate(Rule):
    """A gradient is applied twice: by two optimizers, or by one that lists a parameter twice.

    A module that two models share is in the `parameters()` of both, and so is a tied weight. It
    then trains at twice its learning rate, with twice the weight decay.

    ## Example

    ```python
    optimizer = torch.optim.SGD([*embedding.parameters(), *tied_head.parameters()], lr=0.1)
    ```

    Use instead:

    ```python
    optimizer = torch.optim.SGD(nn.ModuleList([embedding, tied_head]).parameters(), lr=0.1)
    ```

    ## Limits

    - Two optimizers may share a parameter if each steps on a gradient of its own.
    - If either optimizer's `step` is not torch's, it may change other parts of the tensor, and
      nothing is reported.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS)
    min_updates = MIN_OCCASIONS
    explains = ("optimizer/foreign-gradient",)
    may_cause = ("autograd/non-finite",)
    is_about_layers = True

    def prepare(self) -> None:
        self._repeats: Recurrences[_Repeat] = Recurrences()

    def on_update(self, update: Update) -> None:
        key = (update.call.event.stack, update.optimizer.parameters)
        if update.optimizer.is_builtin and not update.skipped and self.has_room(self._repeats, key):
            self._repeats[key].record(self._find_repeat(update))

    def _find_repeat(self, update: Update) -> _Repeat | None:
        optimizer = update.optimizer
        if listed_twice := optimizer.repeated & update.parameters:
            return _Repeat(update, listed_twice, optimizer, update.call)
        for contribution in update.fresh:
            shared = contribution.parameters
            is_refilled = any(c.parameters & shared and not c.used for c in update.fresh)
            for id, step in () if is_refilled or contribution.edited else contribution.used.items():
                other = self.state.optimizers[id]
                if other.is_builtin and other.rate != 0 != optimizer.rate:
                    return _Repeat(update, shared, other, step)
        return None

    def conclude(self) -> Iterator[RawFinding]:
        for (update, parameters, other, earlier), count in self._repeats.at_least(
            Pattern.INTERMITTENT
        ):
            optimizer, names = update.optimizer, self.state.parameters.names(parameters)
            evidence = [
                RawEvidence(s.call, "backward wrote gradients") for s in update.sources[-1:]
            ]
            if other is optimizer:
                why = f"the {optimizer.name} lists a parameter twice"
                fix = "pass each parameter once: list(dict.fromkeys(parameters))"
            else:
                why, fix = "two optimizers step on it", "give each parameter to one optimizer only"
                evidence.append(RawEvidence(earlier, f"{messages.step(other)} applied them"))
            evidence.append(
                RawEvidence(update.call, f"{messages.step(optimizer)} applied them again")
            )
            built = optimizer.built or update.call
            at = Location(built.stack, update.call.step, built.order)
            message = f"each gradient of {names} is applied twice: {why}"
            yield RawFinding(Severity.WARNING, message, at, evidence, fix, parameters, count=count)
