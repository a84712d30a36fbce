from collections import Counter
from dataclasses import dataclass

from ....replayer.state.gradients import Contribution
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Leftovers from a phase that has ended reach one update. A fault in the loop reaches every one.
_MIN_UPDATES = 3


@dataclass
class _Mixture:
    update: Update
    leftover: Contribution
    served: Optimizer
    own: BackwardPass


class ForeignGradient(Rule):
    """A step includes gradients left by a backward that served another optimizer.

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

    The other optimizer must have stepped before this one's own backward began. If every backward
    comes first, the losses may be meant for both, and the rule is quiet.
    """

    probes = ("optimizers", "backward", "modules", "samples")

    def prepare(self) -> None:
        self._pending: list[_Mixture] = []
        self._counts: Counter[tuple[int, int]] = Counter()

    def why_not_applicable(self) -> str | None:
        stepped = sum(bool(optimizer.updates) for optimizer in self.state.optimizers.inner())
        return None if stepped > 1 else "fewer than two optimizers stepped"

    def on_update(self, update: Update) -> None:
        fresh, unseen = update.fresh, self.state.gradients.cleared_unseen
        own = fresh[-1].source if len(fresh) > 1 and not update.skipped else None
        for leftover in fresh[:-1] if own is not None else ():
            assert own is not None
            if leftover.source is None or leftover.edited or leftover.parameters & unseen:
                continue
            for other, step in leftover.source.stepped_by.items():
                served = self.state.optimizers[other]
                if served is not update.optimizer and step.order < own.call.order:
                    self._pending.append(_Mixture(update, leftover, served, own))
                    return

    def on_backward(self, backward: BackwardPass) -> None:
        """By now, a loss that feeds several optimizers has been stepped on by all of them."""
        pending, self._pending = self._pending, []
        for mixture in pending:
            assert mixture.leftover.source is not None
            if len(mixture.own.stepped_by) == 1:
                key = (mixture.update.call.event.stack, mixture.leftover.source.call.event.stack)
                self._counts[key] += 1
                if not self.seen_again(key) and self._counts[key] >= _MIN_UPDATES:
                    self.report(key, self._describe(mixture, self._counts[key]))

    def _describe(self, mixture: _Mixture, count: int) -> RawFinding:
        update, leftover, served = mixture.update, mixture.leftover, mixture.served
        assert leftover.source is not None
        names, step = (
            self.state.parameters.names(leftover.parameters),
            messages.step(update.optimizer),
        )
        clues = [
            RawEvidence(leftover.source.call, f"this backward also left gradients on {names}"),
            RawEvidence(
                leftover.source.stepped_by[served.id], f"another optimizer ({served.name}) used it"
            ),
            RawEvidence(
                mixture.own.call, "this backward added to the leftovers, which nothing cleared"
            ),
            RawEvidence(update.call, f"{step} used the sum of both"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{step} includes gradients left by a backward that served another optimizer",
            update.call,
            clues,
            "call this optimizer's zero_grad() just before its own backward",
            leftover.parameters,
            count=count,
        )
