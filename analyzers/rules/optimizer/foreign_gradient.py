"""Finds steps that include gradients from a loss that belongs to another optimizer."""

from collections import Counter
from dataclasses import dataclass

from ....replayer.state.gradients import Contribution
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Leftovers from a phase that has ended reach one update. A fault in the loop reaches every one.
_MIN_AFFECTED_UPDATES = 3


@dataclass
class _MixedUpdate:
    """An update that included leftovers from a backward that another optimizer had used."""

    update: Update
    leftover: Contribution
    other_optimizer: Optimizer
    own_backward: BackwardPass


class ForeignGradient(Rule):
    """A step includes gradients left by a backward that was meant for another optimizer.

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
    - It must happen in at least three updates.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.GRADIENT_VALUES)
    min_updates = _MIN_AFFECTED_UPDATES + 1

    def prepare(self) -> None:
        self._pending: list[_MixedUpdate] = []
        self._counts: Counter[tuple[int, int]] = Counter()  # by the step's and backward's stack ids

    def why_not_applicable(self) -> str | None:
        stepped = [optimizer for optimizer in self.state.optimizers.inner() if optimizer.updates]
        return None if len(stepped) > 1 else "fewer than two optimizers stepped"

    def on_update(self, update: Update) -> None:
        if update.skipped or len(update.fresh) < 2:
            return
        own_backward = update.fresh[-1].source
        if own_backward is None:
            return
        for leftover in update.fresh[:-1]:
            cleared_through_data = leftover.parameters & self.state.gradients.cleared_unseen
            if leftover.source is None or leftover.edited or cleared_through_data:
                continue
            for optimizer_id, step in leftover.source.stepped_by.items():
                other = self.state.optimizers[optimizer_id]
                if other is not update.optimizer and step.order < own_backward.call.order:
                    self._pending.append(_MixedUpdate(update, leftover, other, own_backward))
                    return

    def on_backward(self, backward: BackwardPass) -> None:
        """Count the pending updates whose own loss turned out to serve a single optimizer.

        This waits for the next backward, since by then all that share a loss have stepped on it.
        """
        pending, self._pending = self._pending, []
        for mixed in pending:
            assert mixed.leftover.source is not None
            if len(mixed.own_backward.stepped_by) == 1:
                key = (mixed.update.call.event.stack, mixed.leftover.source.call.event.stack)
                self._counts[key] += 1
                if not self.seen_again(key) and self._counts[key] >= _MIN_AFFECTED_UPDATES:
                    self.report(key, self._describe(mixed, self._counts[key]))

    def _describe(self, mixed: _MixedUpdate, count: int) -> RawFinding:
        update, leftover, other = mixed.update, mixed.leftover, mixed.other_optimizer
        assert leftover.source is not None
        names = self.state.parameters.names(leftover.parameters)
        step = messages.step(update.optimizer)
        evidence = [
            RawEvidence(leftover.source.call, f"this backward also left gradients on {names}"),
            RawEvidence(
                leftover.source.stepped_by[other.id], f"another optimizer ({other.name}) used it"
            ),
            RawEvidence(
                mixed.own_backward.call,
                "this backward added to the leftovers, which nothing cleared",
            ),
            RawEvidence(update.call, f"{step} used the sum of both"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{step} includes gradients left by a backward meant for another optimizer",
            update.call,
            evidence,
            "call this optimizer's zero_grad() just before its own backward",
            leftover.parameters,
            count=count,
        )
