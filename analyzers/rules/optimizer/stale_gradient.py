from ....replayer import formatting, frameworks, torch_errors
from ....replayer.state.gradients import Contribution, parameters_of
from ....replayer.state.optimizers import PerSampleReuse, Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class StaleGradient(Rule):
    """A step uses gradients, or per-sample state, that an earlier step already used.

    `backward` adds to `.grad`. Unless something clears it after each step, every update replays
    all earlier batches, and the effective learning rate grows without bound. The same goes for a
    clear that misses some of the optimizer's parameters.

    An Opacus optimizer keeps clipped per-sample sums of its own, which only its own `zero_grad`
    drops. Clearing the model, as `transformers.Trainer` does, leaves them in place.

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

    A sample of the gradients' values must confirm that they are still there, since a clear through
    `.data` leaves no other mark. Gradients that the job writes to between the step and the next
    backward count as cleared. If it writes to them after that backward, this is a warning.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    explains = ("optimizer/foreign-gradient", "optimizer/step-failed", "optimizer/scaler-order")

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        reused = [c for c in update.contributions if optimizer.id in c.used]
        if update.skipped or not reused:
            return
        key = (update.call.event.stack, "gradients")
        if all(c.edited for c in reused) and not any(c.survived for c in reused):
            return
        # With no backward of any kind since the last step, there was nothing to refill them from.
        last = self.state.last.get(events.Backward)
        is_dry = (
            last is not None and update.previous is not None and last.order < update.previous.order
        )
        unrenewed = [c for c in reused if is_dry and c.source is not None and not update.fresh]
        proven = [
            c
            for c in reused
            if c.source and c.survived and (c.added_to or c.identical or c in unrenewed)
        ]
        if not self.seen_again(key) and proven:
            self.report(key, self._describe(update, proven))

    def on_per_sample_reuse(self, reuse: PerSampleReuse) -> None:
        diagnosis = self._describe_private(reuse)
        self.report((reuse.call.event.stack, "per sample", diagnosis.failure is None), diagnosis)

    def _describe(self, update: Update, stale: list[Contribution]) -> RawFinding:
        state, optimizer = self.state, update.optimizer
        parameters, first = parameters_of(stale), stale[0]
        names, step = state.parameters.names(parameters), f"{optimizer.name}.step()"
        clues = []
        if first.source is not None:
            clues.append(RawEvidence(first.source.call, f"backward wrote the gradients of {names}"))
        clues.append(RawEvidence(first.used[optimizer.id], f"{step} used them"))
        clues += [
            messages.clear_evidence(state, clear, "ran, and did not clear them")
            for clear in update.clears[-1:]
        ]
        added = [c.source for c in update.fresh if c.source and c.parameters & parameters]
        if added:
            clues.append(RawEvidence(added[0].call, "backward added new gradients to the old ones"))
        clues.append(RawEvidence(update.call, f"{step} used the old gradients again"))
        if update.clears:
            fix = f"clear through the optimizer ({optimizer.name}.zero_grad()) after each step"
        elif added:
            fix = "call zero_grad() on the optimizer after each step, before the next backward"
        else:
            fix = "step once for each backward, and call zero_grad() after the step"
        certain = not all(c.edited for c in stale)
        return RawFinding(
            Severity.ERROR if certain else Severity.WARNING,
            f"{step} used gradients that an earlier step had already used: "
            "no zero_grad() cleared them",
            update.call,
            clues,
            fix,
            parameters,
        )

    def _describe_private(self, reuse: PerSampleReuse) -> RawFinding:
        optimizer, call, previous = reuse.optimizer, reuse.call, reuse.previous
        state, step = self.state, f"{optimizer.name}.step()"
        kept = " and ".join(sorted(reuse.names))
        clears = [clear for clear in state.clears if clear.order > previous.order]
        clues = [
            RawEvidence(previous, f"{step} used the per-sample state and left {kept} in place")
        ]
        at = messages.caller_of(clears[0], "zero_grad") if clears else call
        if clears:
            owner = "the model" if clears[0].event.module else "another optimizer"
            missed = f"cleared {owner}, but {optimizer.name}.zero_grad() was never called"
            clues.append(messages.clear_evidence(state, clears[0], missed))
            message = (
                f"{formatting.clear(state, clears[0])} cleared {owner}, not the {optimizer.name}"
            )
        else:
            message = f"{optimizer.name}.zero_grad() was never called"
        failure = (
            call.failure if call.failure and not torch_errors.is_external(call.failure) else None
        )
        outcome = f"raised {formatting.quote(failure)}" if failure else "used it again"
        clues.append(RawEvidence(call, f"{step} found the old {kept} and {outcome}"))
        fix = f"call zero_grad() on the {optimizer.name} itself after each step"
        if hook := frameworks.after_step_hook(at.stack):
            fix += f", from {hook}"
        message += ", so its per-sample state was used twice"
        return RawFinding(Severity.ERROR, message, at, clues, fix, optimizer.parameters, failure)
