"""Finds optimizers that step while none of their parameters has a gradient."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _StepHistory:
    """One optimizer's steps. A streak is a run of consecutive steps that found no gradient."""

    first_update: Update
    stacks_with_gradient: set[int] = field(default_factory=set)  # of the steps that found one
    empty: Recurrence[Update] = field(default_factory=Recurrence)
    streak_start: Update | None = None
    calls_before_streak: list[RawEvidence] = field(default_factory=list)
    backward_passes_in_streak: int = 0
    others_got_gradients: bool = False  # in the streak
    was_trainable: bool = False


class StepWithoutGradient(Rule):
    """An optimizer keeps stepping although none of its parameters has a gradient.

    torch silently skips a parameter whose `.grad` is None, so a loop that lacks its `backward` runs
    to the end and learns nothing. A step that is placed before the backward is always one batch
    behind: the first step finds nothing, and the last gradients are never used.

    ## Example

    ```python
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    optimizer.step()
    ```

    Use instead:

    ```python
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    ```

    ## Limits

    - An optimizer that had gradients earlier must have torch's own `step`, and the fault must last
      to the end of the run.
    - One whose parameters are all frozen gets a note if other weights train.
    - Gradients that were zeroed instead of set to None may have been filled through `.data`, so a
      step on those is not reported.
    - An optimizer that stops getting gradients while other parameters still do is assumed to
      belong to an unused head. One whose modules are never called gets a note.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.WEIGHTS, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    needs_whole_run = True
    explains = ("optimizer/clip-misplaced", "optimizer/scheduler-order")

    def prepare(self) -> None:
        self._histories: dict[Optimizer, _StepHistory] = {}
        self._last_write = 0  # the order of the last backward that left a gradient

    def on_backward(self, backward: BackwardPass) -> None:
        # Only an engine that shards can hold back the gradients of a whole backward.
        if backward.written or not self.state.replicas.meshes:
            self._last_write = backward.call.order

    def on_update(self, update: Update) -> None:
        state, optimizer = self.state, update.optimizer
        if update.skipped:
            return
        if (history := self._histories.get(optimizer)) is None:
            history = self._histories[optimizer] = _StepHistory(update)
        is_trainable = bool(optimizer.parameters & state.parameters.trainable)
        history.was_trainable |= is_trainable
        if update.contributions or optimizer.parameters & state.gradients.present:
            history.empty.kept()
            history.backward_passes_in_streak, history.others_got_gradients = 0, False
            history.stacks_with_gradient.add(update.call.event.stack)
        elif is_trainable or not history.was_trainable:  # and not merely frozen for a phase
            if not history.empty.streak:
                history.streak_start, history.calls_before_streak = update, self._before(update)
            history.empty.broken(update)
            history.backward_passes_in_streak += update.backward_passes
            since = update.previous.order if update.previous else 0
            history.others_got_gradients |= self._last_write > since

    def conclude(self) -> Iterator[RawFinding]:
        for optimizer, history in self._histories.items():
            if not history.stacks_with_gradient:
                # An optimizer may need no gradient, like one that searches at random.
                if history.empty.lasts and not optimizer.parameters & self.state.parameters.changed:
                    yield self._describe(history)
            elif history.empty.lasts and optimizer.is_builtin and not history.others_got_gradients:
                yield self._describe(history)
            elif (finding := self._check_one_batch_behind(history)) is not None:
                yield finding

    def _before(self, update: Update) -> list[RawEvidence]:
        state = self.state
        evidence = [messages.clear_evidence(state, clear, "ran") for clear in update.clears[-1:]]
        if (forward := state.last.get(events.Forward)) is not None:
            evidence.append(
                RawEvidence(forward, f"{state.module_name(forward.event.module)} ran forward")
            )
        if update.backward_passes and state.last_backward is not None:
            evidence.append(
                RawEvidence(state.last_backward.call, "backward left nothing for this optimizer")
            )
        return sorted(evidence, key=lambda item: item.at.order)

    def _describe(self, history: _StepHistory) -> RawFinding:
        update, parameters = history.streak_start, self.state.parameters
        assert update is not None
        optimizer, step = update.optimizer, messages.step(update.optimizer)
        found = f"{step} found no gradient on {parameters.names(optimizer.parameters)}"
        if not history.was_trainable:
            why, fix = "they are all frozen", "call requires_grad_(True) on what should train"
            steps = (o.last_step for o in self.state.optimizers.inner() if o.last_updated)
            others_train = any(step and step.order > update.call.order for step in steps)
            severity = Severity.NOTE if others_train else Severity.WARNING
        elif history.backward_passes_in_streak and not history.others_got_gradients:
            why = "backward ran, but no gradient reached the shards"
            fix = "switch gradient sync back on for the last backward before each step"
            severity = Severity.WARNING
        elif history.backward_passes_in_streak:
            why, fix = "no backward reached them", "call backward() on this optimizer's own loss"
            in_modules = optimizer.parameters & parameters.in_modules
            is_never_called = in_modules and not in_modules & parameters.called
            severity = Severity.NOTE if is_never_called else Severity.WARNING
        else:
            why, fix = "backward() was not called", "call loss.backward() before the step"
            severity = Severity.ERROR
        return RawFinding(
            severity,
            f"{step} ran with no gradient on any of its parameters: {why}",
            update.call,
            [*history.calls_before_streak, RawEvidence(update.call, found)],
            fix,
            optimizer.parameters,
            count=history.empty.streak,
        )

    def _check_one_batch_behind(self, history: _StepHistory) -> RawFinding | None:
        """Return a finding if a step ran before the first backward, and none after the last."""
        first, state = history.first_update, self.state
        optimizer, step = first.optimizer, messages.step(first.optimizer)
        only_start_was_empty = first is history.streak_start and not first.backward_passes
        same_line_trains = first.call.event.stack in history.stacks_with_gradient
        if not (state.finished and only_start_was_empty and same_line_trains):
            return None
        leftover = (c.source for c in state.gradients.on(optimizer.parameters) if not c.used)
        unused = [source for source in leftover if source and not source.stepped_by]
        if not unused:
            return None
        never_used = "the last backward came after the last step, and was never used"
        evidence = [
            RawEvidence(first.call, f"{step} ran before any backward, and found no gradient"),
            RawEvidence(unused[-1].call, never_used),
        ]
        message = f"{step} comes before backward, so each update uses the previous batch"
        fix = "move the step after backward"
        return RawFinding(
            Severity.WARNING, message, first.call, evidence, fix, optimizer.parameters
        )
