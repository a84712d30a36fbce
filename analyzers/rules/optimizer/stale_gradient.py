"""Finds steps that use gradients which an earlier step already used."""

from ....replayer import formatting, frameworks, torch_errors
from ....replayer.state.definitions import Mask
from ....replayer.state.gradients import Contribution, parameters_of
from ....replayer.state.optimizers import PerSampleReuse, Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, Rule


class StaleGradient(Rule):
    """A step uses gradients, or per-sample state, that an earlier step already used.

    `backward` adds to `.grad`. Unless something clears it after each step, every update repeats all
    earlier batches, and the effective learning rate grows without bound. The same goes for a
    `zero_grad` that misses some of the optimizer's parameters.

    An Opacus optimizer keeps its own sums of clipped per-sample gradients, which only its own
    `zero_grad` clears. Clearing the model, as `transformers.Trainer` does, leaves them in place.

    ## Example

    ```python
    loss.backward()
    private_optimizer.step()
    model.zero_grad()
    ```

    Use instead:

    ```python
    loss.backward()
    private_optimizer.step()
    private_optimizer.zero_grad()
    ```

    ## Limits

    - A sample of the gradients' values must confirm that they are still there, since clearing them
      through `.data` leaves no other sign.
    - Gradients that the job modifies between the step and the next backward count as cleared. If it
      modifies them after that backward, the finding is a warning instead of an error.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.GRADIENT_VALUES)
    min_updates = MIN_OCCASIONS
    explains = ("optimizer/foreign-gradient", "optimizer/step-failed", "optimizer/scaler-order")

    def prepare(self) -> None:
        self._added_to: Mask = 0  # used by a step, and not seen to be cleared before a backward

    def why_not_applicable(self) -> str | None:
        is_unknown = self._added_to & ~self.state.gradients.cleared_unseen
        return "used gradients were added to, and no sample shows a clear" if is_unknown else None

    def on_update(self, update: Update) -> None:
        self._check_closure(update)
        reused = [c for c in update.contributions if update.optimizer.id in c.used]
        if update.skipped or not reused:
            return
        if all(c.edited and not c.survived for c in reused):
            return  # the job may have cleared them by hand
        key = (update.call.event.stack, "gradients")
        if not self.seen_again(key) and (stale := self._confirmed_stale(update, reused)):
            self.report(key, self._describe(update, stale))
        self._added_to |= parameters_of([c for c in reused if c.added_to and c.source])

    def on_per_sample_reuse(self, reuse: PerSampleReuse) -> None:
        finding = self._describe_per_sample(reuse)
        self.report((reuse.call.event.stack, "per sample", finding.failure is None), finding)

    def _check_closure(self, update: Update) -> None:
        """Report an optimizer that ran its closure from two places, with no clear between them."""
        inside = [s.call for s in update.sources if s.call.order > update.call.order]
        places = {tuple(s for s in c.stack if s.module.startswith("torch.optim.")) for c in inside}
        if len(places) > 1 and not self.seen_again(key := (update.call.event.stack, "closure")):
            step = messages.step(update.optimizer)
            evidence = [
                RawEvidence(inside[0], f"{step} ran the closure, and used its gradients"),
                RawEvidence(inside[-1], "it ran the closure again, which added to them"),
            ]
            message = f"{step} runs its closure several times, and the gradients add up"
            fix = "call zero_grad() inside the closure"
            self.report(key, RawFinding(Severity.ERROR, message, update.call, evidence, fix))

    def measurement(self) -> str:
        updates = formatting.plural(self.state.optimizers.updates, "optimizer step")
        return f"no gradient was used twice in {updates}"

    def _confirmed_stale(self, update: Update, reused: list[Contribution]) -> list[Contribution]:
        """Return the reused gradients that the job cannot have replaced through `.data`.

        Samples must have found them nonzero throughout. That alone allows for new values copied
        in, so a backward must also have added to them, or their digest must be unchanged, or there
        must have been no backward of any kind from which to take new values.
        """
        backward, previous = self.state.last.get(events.Backward), update.previous
        no_backward_since_step = (
            backward is not None and previous is not None and backward.order < previous.order
        )
        cannot_be_refilled = no_backward_since_step and not update.fresh
        edited = self.state.gradients.edited_unseen  # only the first such edits are sampled
        still_present = (c for c in reused if c.source and c.survived and c.parameters & ~edited)
        return [c for c in still_present if c.added_to or c.identical or cannot_be_refilled]

    def _describe(self, update: Update, stale: list[Contribution]) -> RawFinding:
        state, optimizer = self.state, update.optimizer
        parameters, first = parameters_of(stale), stale[0]
        names, step = state.parameters.names(parameters), f"{optimizer.name}.step()"
        evidence = []
        if first.source is not None:
            evidence.append(
                RawEvidence(first.source.call, f"backward wrote the gradients of {names}")
            )
        evidence.append(RawEvidence(first.used[optimizer.id], f"{step} used them"))
        evidence += [
            messages.clear_evidence(state, clear, "ran, and did not clear them")
            for clear in update.clears[-1:]
        ]
        added = [c.source for c in update.fresh if c.source and c.parameters & parameters]
        if added:
            evidence.append(
                RawEvidence(added[0].call, "backward added new gradients to the old ones")
            )
        evidence.append(RawEvidence(update.call, f"{step} used the old gradients again"))
        why = "no zero_grad() cleared them"
        if update.clears:
            fix = f"clear through the optimizer ({optimizer.name}.zero_grad()) after each step"
        elif added:
            fix = "call zero_grad() on the optimizer after each step, before the next backward"
        else:
            why = "it is a second step on the same backward"
            fix = "step once for each backward"
        is_certain = not all(c.edited for c in stale)
        return RawFinding(
            Severity.ERROR if is_certain else Severity.WARNING,
            f"{step} used gradients that an earlier step had already used: {why}",
            update.call,
            evidence,
            fix,
            parameters,
        )

    def _describe_per_sample(self, reuse: PerSampleReuse) -> RawFinding:
        optimizer, call, previous = reuse.optimizer, reuse.call, reuse.previous
        state, step = self.state, f"{optimizer.name}.step()"
        kept = " and ".join(sorted(reuse.names))
        clears = [clear for clear in state.clears if clear.order > previous.order]
        evidence = [
            RawEvidence(previous, f"{step} used the per-sample state and left {kept} in place")
        ]
        at = messages.caller_of(clears[0], "zero_grad") if clears else call
        if clears:
            owner = "the model" if clears[0].event.module else "another optimizer"
            missed = f"cleared {owner}, but {optimizer.name}.zero_grad() was never called"
            evidence.append(messages.clear_evidence(state, clears[0], missed))
            message = (
                f"{formatting.clear(state, clears[0])} cleared {owner}, not the {optimizer.name}"
            )
        else:
            message = f"{optimizer.name}.zero_grad() was never called"
        failure = (
            call.failure if call.failure and not torch_errors.is_external(call.failure) else None
        )
        outcome = f"raised {formatting.quote(failure)}" if failure else "used it again"
        evidence.append(RawEvidence(call, f"{step} found the old {kept} and {outcome}"))
        fix = f"call zero_grad() on the {optimizer.name} itself after each step"
        if hook := frameworks.after_step_hook(at.stack):
            fix += f", from {hook}"
        message += ", so its per-sample state was used twice"
        return RawFinding(Severity.ERROR, message, at, evidence, fix, optimizer.parameters, failure)
