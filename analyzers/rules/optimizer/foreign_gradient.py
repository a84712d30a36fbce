"""Finds steps that include gradients from a loss that belongs to another optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....replayer.state.gradients import Contribution
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Pattern, Recurrences
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass
class _MixedUpdate:
    """An update that included leftovers from a backward that another optimizer had used."""

    update: Update
    leftover: Contribution
    other_optimizer: Optimizer | None  # None if the backward served to change an input
    own_backward: BackwardPass


class ForeignGradient(Rule):
    """A step includes gradients left by a backward meant for another optimizer, or an input.

    A generator's loss passes through the discriminator, and an actor's through the critic, so their
    backward leaves gradients on both networks. Unless those are cleared before the second network's
    own backward, its update also follows a loss that was meant to work against it.

    ## Example

    ```python
    generator_loss.backward()
    generator_optimizer.step()
    generator_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    critic_optimizer.zero_grad()
    ```

    Use instead:

    ```python
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    ```

    ## Limits

    - The other optimizer must have stepped before this optimizer's own backward began. If all the
      backward passes come first, each loss may be meant for both, and nothing is reported.
    - A backward that also differentiates an input, as in an adversarial attack, counts only if it
      runs several times before the step's own. A single one may be the clean half of the loss.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.GRADIENT_VALUES)
    min_updates = MIN_OCCASIONS + 1

    def prepare(self) -> None:
        self._pending: list[tuple[Update, _MixedUpdate | None]] = []
        self._mixed: Recurrences[_MixedUpdate] = Recurrences()  # by the step's stack id
        self._input_passes: set[int] = set()  # the stacks of those that differentiate an input

    def why_not_applicable(self) -> str | None:
        stepped = [optimizer for optimizer in self.state.optimizers.inner() if optimizer.updates]
        has_other_use = len(stepped) > 1 or self._input_passes
        return None if has_other_use else "fewer than two optimizers stepped"

    def on_update(self, update: Update) -> None:
        if update.sources and self.has_room(self._mixed, update.call.event.stack):
            self._pending.append((update, None if update.skipped else self._find_leftover(update)))

    def _find_leftover(self, update: Update) -> _MixedUpdate | None:
        if (own := update.fresh[-1].source) is None:
            return None
        for leftover in update.fresh[:-1]:
            cleared_through_data = leftover.parameters & self.state.gradients.cleared_unseen
            if leftover.source is None or leftover.edited or cleared_through_data:
                continue
            for optimizer_id, step in leftover.source.stepped_by.items():
                other = self.state.optimizers[optimizer_id]
                if other is not update.optimizer and step.order < own.call.order:
                    return _MixedUpdate(update, leftover, other, own)
            stacks = (leftover.source.call.event.stack, own.call.event.stack)
            is_for_input = [stack in self._input_passes for stack in stacks] == [True, False]
            if is_for_input and leftover.count > 1:
                return _MixedUpdate(update, leftover, None, own)
        return None

    def on_backward(self, backward: BackwardPass) -> None:
        """Count the pending updates whose own loss turned out to serve a single optimizer.

        This waits for the next backward, since by then all that share a loss have stepped on it.
        """
        if backward.graph is not None and backward.graph.others:
            self._input_passes.add(backward.call.event.stack)
        pending, self._pending = self._pending, []
        for update, mixed in pending:
            is_foreign = mixed is not None and len(mixed.own_backward.stepped_by) == 1
            self._mixed[update.call.event.stack].record(mixed if is_foreign else None)

    def conclude(self) -> Iterator[RawFinding]:
        for mixed, count in self._mixed.at_least(Pattern.INTERMITTENT):
            yield self._describe(mixed, count)

    def _describe(self, mixed: _MixedUpdate, count: int) -> RawFinding:
        update, leftover, other = mixed.update, mixed.leftover, mixed.other_optimizer
        assert leftover.source is not None
        names = self.state.parameters.names(leftover.parameters)
        step = messages.step(update.optimizer)
        purpose = RawEvidence(leftover.source.call, f"it ran {leftover.count} times, for an input")
        if other is not None:
            used = leftover.source.stepped_by[other.id]
            purpose = RawEvidence(used, f"another optimizer ({other.name}) used it")
        evidence = [
            RawEvidence(leftover.source.call, f"this backward also left gradients on {names}"),
            purpose,
            RawEvidence(
                mixed.own_backward.call,
                "this backward added to the leftovers, which nothing cleared",
            ),
            RawEvidence(update.call, f"{step} used the sum of both"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{step} includes gradients left by a backward meant for "
            + ("another optimizer" if other else "an input"),
            update.call,
            evidence,
            "call this optimizer's zero_grad() just before its own backward",
            leftover.parameters,
            count=count,
        )
