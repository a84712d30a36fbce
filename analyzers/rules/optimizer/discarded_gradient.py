"""Finds gradients that are cleared, or left to accumulate, without any step using them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer import formatting
from ....replayer.foldable import is_finite
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import union
from ....replayer.state.gradients import Contribution
from ....replayer.state.op_window import BackwardPass, GradientUse, Window
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import LONG_STREAK, MIN_OCCASIONS, Pattern, Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _Discard:
    """Gradients that no step used. `clear` is None unless a `zero_grad` removed them."""

    contribution: Contribution
    source: BackwardPass
    at: Location
    clear: Call[events.ZeroGrad] | None


@dataclass(eq=False)
class _BackwardSite:
    """The history of one line that calls backward."""

    first_discard: _Discard
    optimizer: Optimizer
    affected: Recurrence[Update]  # the steps that followed a discard
    discards: int = 0
    steps: int = 0  # since the first discard
    discards_since_step: int = 0
    steps_without_gradient: int = 0
    is_only_gradient_source: bool = True  # of every affected step
    only_between_epochs: bool = True

    def record_step(self, update: Update, stack: int) -> None:
        self.steps += 1
        if not self.discards_since_step:
            self.affected.kept()
            return
        self.affected.broken(update, self.only_between_epochs)
        self.discards_since_step = 0
        self.steps_without_gradient += not update.contributions
        self.is_only_gradient_source &= all(_comes_from(c, stack) for c in update.contributions)


class DiscardedGradient(Rule):
    """Gradients are regularly cleared before anything used them.

    A `zero_grad` in the middle of gradient accumulation, or between backward and step, throws away
    work: the update sees one micro-batch of several, or nothing. Under accelerate's `accumulate`, a
    `zero_grad` at the top of the block takes effect only on the last micro-batch, which has the
    same result. If the optimizer never steps at all, the model never changes.

    ## Example

    ```python
    for piece in batch.chunk(4):
        optimizer.zero_grad()
        loss_of(piece).backward()
    optimizer.step()
    ```

    Use instead:

    ```python
    optimizer.zero_grad()
    for piece in batch.chunk(4):
        loss_of(piece).backward()
    optimizer.step()
    ```

    ## Limits

    - A job that skips bad batches discards gradients too. So the fault must be persistent, or
      leave half of the steps with no gradient.
    - Gradients that the job reads before clearing them, as SAM and gradient statistics do, count as
      used. So does a backward pass of which any part was used, such as a GAN's.
    - What a backward hook reads cannot be seen. So if the optimizer is from outside torch, and its
      steps use gradients from another `backward` line, the finding is a note.
    - Leftover micro-batches that are discarded when an epoch begins get a note.
    """

    needs = (Fact.BACKWARDS, Fact.UPDATES, Fact.GRADIENTS, Fact.WEIGHTS, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/scheduler-cadence",
        "optimizer/scheduler-order",
        "optimizer/step-without-gradient",
    )

    def prepare(self) -> None:
        # Passes that were cleared at least in part, by their last clear. A step may use the rest.
        self._pending: dict[BackwardPass, _Discard] = {}
        self._sites: dict[int, _BackwardSite] = {}  # by stack id
        self._discards_in_window: list[_Discard] = []
        # What the job's own code did with the gradients, by stack id, where an op window showed it.
        self._uses: dict[int, GradientUse] = {}
        self._discards_before_first_step: dict[Optimizer, list[_Discard]] = {}

    def on_clear(self, cleared: list[Contribution], call: Call[Any] | None) -> None:
        clear = call.enclosing(events.ZeroGrad) if call is not None else None
        for contribution in cleared:
            source = contribution.source
            if source is None or contribution.used:
                continue
            if self._is_for_training(contribution, source) and not _is_in_same_step(source, call):
                at = messages.caller_of(clear, "zero_grad") if clear is not None else source.call
                discard = _Discard(contribution, source, at, clear)
                self._pending[source] = discard
                self._record_if_never_stepped(discard)
        self._resolve_pending()

    def on_update(self, update: Update) -> None:
        self._resolve_pending()
        for stack, site in self._sites.items():
            if update.optimizer.parameters & site.first_discard.contribution.parameters:
                site.record_step(update, stack)

    def on_window(self, window: Window) -> None:
        for discard in self._discards_in_window:
            if discard.source.window is window and discard.source in window.readers:
                stack = discard.source.call.event.stack
                use = window.use_of_gradients(discard.source, discard.contribution.clipping)
                self._uses[stack] = max(use, self._uses.get(stack, use))
        self._discards_in_window.clear()

    def conclude(self) -> Iterator[RawFinding]:
        checked = (self._check_site(stack, site) for stack, site in self._sites.items())
        findings = [finding for finding in checked if finding is not None]
        yield from findings
        reported = union(finding.parameters for finding in findings)
        for optimizer in self.state.optimizers.inner():
            if not optimizer.parameters & reported and self._never_trained(optimizer):
                yield from self._check_never_stepped(optimizer)

    def _is_for_training(self, contribution: Contribution, source: BackwardPass) -> bool:
        """Return whether a step should have used these gradients."""
        optimizers = self.state.optimizers.holding(contribution.parameters)
        # A differentially private optimizer steps on per-sample gradients, and not on `.grad`.
        if not optimizers or any(optimizer.is_dp_optimizer for optimizer in optimizers):
            return False
        if source.graph is not None and source.graph.others:
            # It also differentiated an input, as for a saliency map. Not every graph is walked.
            self._uses[source.call.event.stack] = GradientUse.USED
            return False
        norm = contribution.clipping.norm if contribution.clipping else None
        are_finite = all(value is None or is_finite(value) for value in (source.loss, norm))
        return are_finite and source.call.failure is None

    def _resolve_pending(self) -> None:
        """Count each pending pass as discarded once nothing is left of it for a step to use."""
        state = self.state
        for source, discard in list(self._pending.items()):
            if source.stepped_by:
                del self._pending[source]
                continue
            live = state.gradients.on(state.optimizers.held)
            if not any(contribution.source is source for contribution in live):
                del self._pending[source]
                self._count_discard(discard)

    def _count_discard(self, discard: _Discard) -> None:
        source = discard.source
        stack = source.call.event.stack
        if not self.has_room(self._sites, stack):
            return
        if optimizers := self.state.optimizers.holding(discard.contribution.parameters):
            steps = Recurrence[Update](occasions=optimizers[-1].updates)
            site = self._sites.setdefault(stack, _BackwardSite(discard, optimizers[-1], steps))
            site.discards += discard.contribution.count
            site.discards_since_step += discard.contribution.count
            site.only_between_epochs &= self._epoch_ended_since(source)
        if source.window is not None and source.window is self.state.window:
            self._discards_in_window.append(discard)

    def _epoch_ended_since(self, source: BackwardPass) -> bool:
        data, changes = self.state.data, self.state.mode_changes
        is_exhausted = bool(data.loaders) and data.last_loader is None
        return is_exhausted or (bool(changes) and changes[-1].order > source.call.order)

    def _record_if_never_stepped(self, discard: _Discard) -> None:
        """Remember a discard by the `zero_grad` of an optimizer that has not stepped so far."""
        if discard.clear is None or not discard.clear.event.optimizer:
            return
        optimizer = self.state.optimizers.innermost(discard.clear.event.optimizer)
        if optimizer.updates == 0:
            discards = self._discards_before_first_step.setdefault(optimizer, [])
            if len(discards) < LONG_STREAK:
                discards.append(discard)

    def _check_site(self, stack: int, site: _BackwardSite) -> RawFinding | None:
        use = self._uses.get(stack)
        # A line that also feeds the steps is a training line, even if it logs a gradient norm.
        is_training_line = site.is_only_gradient_source and site.affected.count > 0
        is_for_statistics = use is GradientUse.MEASURED and not is_training_line
        if use is GradientUse.USED or is_for_statistics or site.discards < MIN_OCCASIONS:
            return None
        if site.affected.example is None:
            if self._never_trained(site.optimizer) and site.discards > MIN_OCCASIONS:
                return self._describe_no_step(site.optimizer, site.first_discard, site.discards)
            return None
        if not site.is_only_gradient_source and use is None:
            if self._is_persistent(site):
                self.cannot_tell("no op window showed whether an extra backward is read")
            return None
        if self._is_persistent(site):
            # Another library's optimizer may read an extra backward through hooks, unseen.
            is_certain = site.is_only_gradient_source or site.optimizer.is_builtin
            return self._describe(site, Severity.WARNING if is_certain else Severity.NOTE)
        if site.is_only_gradient_source and site.affected.pattern is Pattern.AT_EPOCH_BOUNDARIES:
            return self._describe(site, Severity.NOTE)
        return None

    def _is_persistent(self, site: _BackwardSite) -> bool:
        """Return whether the discards are too regular for a warm-up or for skipped bad batches."""
        affected = site.affected
        half_are_empty = site.steps_without_gradient >= max(LONG_STREAK, site.steps / 2)
        # One affected step looks like a warm-up, unless the only step was left outside the loop.
        is_only_step = site.is_only_gradient_source and site.optimizer.updates == 1
        is_outside_loop = is_only_step and self.state.finished and site.discards >= LONG_STREAK
        return affected.is_persistent or half_are_empty or is_outside_loop

    def _never_trained(self, optimizer: Optimizer) -> bool:
        """Return whether the job finished with this optimizer's weights unstepped and unchanged."""
        state = self.state
        stepped = union(o.parameters for o in state.optimizers.all() if o.updates or o.last_step)
        unchanged = optimizer.parameters & state.parameters.compared & ~state.parameters.changed
        return (
            state.finished
            and bool(unchanged)
            and not optimizer.parameters & (stepped | state.parameters.changed)
        )

    def _check_never_stepped(self, optimizer: Optimizer) -> Iterator[RawFinding]:
        """Report an optimizer that never stepped, although no whole pass was discarded.

        That happens when its backward also serves another optimizer, or when nothing ever clears
        its gradients.
        """
        discards = self._discards_before_first_step.get(optimizer, [])
        job_read_them = any(self._uses.get(d.source.call.event.stack) for d in discards)
        if len(discards) >= LONG_STREAK and not job_read_them:
            yield self._describe_no_step(optimizer, discards[0], len(discards))
            return
        accumulated = self.state.gradients.on(optimizer.parameters)
        passes = sum(contribution.count for contribution in accumulated)
        if passes < LONG_STREAK:
            return
        last = accumulated[-1]
        if last.source is not None and self._is_for_training(last, last.source):
            discard = _Discard(last, last.source, last.source.call, clear=None)
            yield self._describe_no_step(optimizer, discard, passes)

    def _discard_evidence(self, discard: _Discard, what: str) -> list[RawEvidence]:
        names = self.state.parameters.names(discard.contribution.parameters)
        evidence = [RawEvidence(discard.source.call, f"backward wrote the gradients of {names}")]
        if discard.clear is not None:
            evidence.append(
                messages.clear_evidence(self.state, discard.clear, f"cleared them {what}")
            )
        return evidence

    def _describe(self, site: _BackwardSite, severity: Severity) -> RawFinding:
        update, discard = site.affected.example, site.first_discard
        assert update is not None
        evidence, step = (
            self._discard_evidence(discard, "before any step"),
            messages.step(update.optimizer),
        )
        evidence += [
            RawEvidence(source.call, "backward wrote new gradients")
            for source in update.sources[-1:]
        ]
        found = "used only the new gradients" if update.sources else "found no gradients"
        evidence.append(RawEvidence(update.call, f"{step} {found}"))
        who = (
            formatting.clear(self.state, discard.clear)
            if discard.clear
            else "a manual reset of .grad"
        )
        passes = formatting.plural(site.discards, "backward pass", "backward passes")
        return RawFinding(
            severity,
            f"{who} threw away the gradients of {passes} before any step used them",
            discard.at,
            evidence,
            "call zero_grad() once per step: right after it, or before its first backward",
            discard.contribution.parameters | update.optimizer.parameters,
            count=site.affected.count,
        )

    def _describe_no_step(self, optimizer: Optimizer, discard: _Discard, count: int) -> RawFinding:
        evidence = self._discard_evidence(discard, "unused")
        if optimizer.built is not None:
            built = f"the {optimizer.name} built here never stepped, and its weights never changed"
            evidence.append(RawEvidence(optimizer.built, built))
        return RawFinding(
            Severity.WARNING,
            f"gradients are computed but never used: {messages.step(optimizer)} was never called",
            discard.source.call,
            evidence,
            "call the optimizer's step() after backward",
            optimizer.parameters,
            count=count,
        )


def _is_in_same_step(source: BackwardPass, call: Call[Any] | None) -> bool:
    """Return whether one `step()` made both the backward and the clear.

    A line search runs its closure many times, and keeps what it needs from each.
    """
    step = source.call.enclosing(events.Step)
    return step is not None and call is not None and call.enclosing(events.Step) is step


def _comes_from(contribution: Contribution, stack: int) -> bool:
    source = contribution.source
    return source is not None and source.call.event.stack == stack and not contribution.edited
