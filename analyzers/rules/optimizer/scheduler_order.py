"""Finds schedulers that step before their optimizer, or that belong to one that does not train."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer.state.calls import Call, Location
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.schedulers import Schedule
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _IdleStreak:
    """Consecutive steps of a scheduler between which only another optimizer stepped."""

    call: Call[Any]
    active_optimizer: Optimizer
    lr_changes_at_start: int  # of the active optimizer
    length: int = 0


class SchedulerOrder(Rule):
    """A scheduler steps before its optimizer, or is attached to one that does not train.

    A scheduler sets the first learning rate when it is built. Stepping it before the optimizer
    skips that value and shifts the whole schedule by one, so the last epoch may train at a learning
    rate of 0. A scheduler that was unpickled, or whose optimizer was rebuilt, keeps changing a
    learning rate that nothing uses.

    ## Example

    ```python
    for epoch in range(epochs):
        scheduler.step()
        train(model, optimizer)
    ```

    Use instead:

    ```python
    for epoch in range(epochs):
        train(model, optimizer)
        scheduler.step()
    ```

    ## Limits

    - These are not reported: a `step(epoch)` with an explicit epoch, steps that catch up when a run
      resumes, and steps for an optimizer that starts late.
    - A scheduler that follows a metric may be given a first one before training, so it is never
      reported for stepping early.
    """

    needs = (Fact.SCHEDULES, Fact.UPDATES, Fact.SKIPPED_UPDATES, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    needs_whole_run = True

    def prepare(self) -> None:
        self._first_updates: dict[Optimizer, Update] = {}
        self._last_optimizer: Optimizer | None = None
        self._bursts_before_first_update: dict[Schedule, int] = {}
        # The first step after an update that came from the same line as the scheduler's very first.
        self._repeats_of_first_step: dict[Schedule, Call[Any]] = {}
        self._idle_streaks: dict[Schedule, _IdleStreak] = {}

    def on_update(self, update: Update) -> None:
        self._last_optimizer = update.optimizer
        if update.optimizer.updates == 1:
            self._first_updates[update.optimizer] = update

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        burst, previous = schedule.last, schedule.previous
        if burst.call is not call:
            return  # only the first step of a burst counts
        if burst.updates == 0:
            self._bursts_before_first_update[schedule] = schedule.bursts
        elif call.event.stack == schedule.first.call.event.stack:
            self._repeats_of_first_step.setdefault(schedule, call)

        own_optimizer_stepped = burst.updates != (previous.updates if previous else 0)
        any_optimizer_stepped = burst.all_updates != (previous.all_updates if previous else 0)
        if own_optimizer_stepped:
            self._idle_streaks.pop(schedule, None)
        elif any_optimizer_stepped and (active := self._last_optimizer) is not None:
            streak = self._idle_streaks.get(schedule)
            if streak is None or streak.active_optimizer is not active:
                streak = self._idle_streaks[schedule] = _IdleStreak(call, active, active.lr_changes)
            streak.length += 1

    def conclude(self) -> Iterator[RawFinding]:
        for schedule, repeat in self._repeats_of_first_step.items():
            if self._is_one_step_ahead(schedule):
                yield self._describe_early(schedule, repeat)
        for schedule, streak in self._idle_streaks.items():
            if schedule.changes_lr and self._has_wrong_optimizer(schedule, streak):
                yield self._describe_idle(schedule, streak)

    def _is_one_step_ahead(self, schedule: Schedule) -> bool:
        first, last, optimizer = schedule.first, schedule.last, schedule.optimizer
        stepped_early_once = self._bursts_before_first_update.get(schedule) == 1
        if not stepped_early_once or first.call.event.explicit or not schedule.changes_lr:
            return False
        caught_up_on_resume = first.steps != last.steps
        counts_micro_batches = schedule.bursts > optimizer.updates + 1
        if caught_up_on_resume or counts_micro_batches or schedule.takes_metric:
            return False
        if self.state.finished:
            # In the right order, the run would have ended with a step of the scheduler.
            return last.updates < optimizer.updates
        is_resumed, started_late = optimizer.loaded is not None, first.all_updates > 0
        return not is_resumed and not started_late

    def _has_wrong_optimizer(self, schedule: Schedule, streak: _IdleStreak) -> bool:
        """Return whether the scheduler was meant for the optimizer that trained instead."""
        attached, active = schedule.optimizer, streak.active_optimizer
        if streak.length < MIN_OCCASIONS or active.lr_changes != streak.lr_changes_at_start:
            return False
        has_no_scheduler = self.state.schedules.driving(active) is None
        is_in_no_model = not attached.parameters & self.state.parameters.in_modules
        shares_parameters = bool(attached.parameters & active.parameters)
        return has_no_scheduler and (is_in_no_model or shares_parameters)

    def _describe_early(self, schedule: Schedule, repeat: Call[Any]) -> RawFinding:
        call, update = schedule.first.call, self._first_updates[schedule.optimizer]
        step = messages.step(schedule.optimizer)
        evidence = [
            RawEvidence(call, f"{schedule.name}.step() skipped the initial learning rate"),
            RawEvidence(update.call, f"{step} ran for the first time"),
            RawEvidence(repeat, "the same line kept stepping the scheduler"),
        ]
        message = f"{schedule.name}.step() runs before {step}, so the schedule is one step ahead"
        fix = "step the scheduler after the optimizer, at the end of the batch or epoch"
        return RawFinding(Severity.WARNING, message, call, evidence, fix)

    @staticmethod
    def _describe_idle(schedule: Schedule, streak: _IdleStreak) -> RawFinding:
        attached, active = schedule.optimizer, streak.active_optimizer
        assert active.last_step is not None
        origin = "built here" if attached.built else "that was copied or unpickled"
        evidence = [
            RawEvidence(
                attached.built or Location(streak.call.stack, 0, 0),
                f"it is attached to the {attached.name} {origin}",
            ),
            RawEvidence(
                streak.call, f"{schedule.name}.step() changed that optimizer's learning rate"
            ),
            RawEvidence(
                active.last_step,
                f"another {active.name} trained, and its learning rate never changed",
            ),
        ]
        # After a change to another kind of optimizer, the old one's schedule may just be left over.
        is_left_over = attached.updates and not attached.is_like(active)
        return RawFinding(
            Severity.NOTE if is_left_over else Severity.WARNING,
            f"the {schedule.name} is attached to an optimizer that does not step, "
            "so the learning rate never changes",
            streak.call,
            evidence,
            "build the scheduler on the optimizer that trains, and restore it with load_state_dict",
            attached.parameters,
            count=streak.length,
        )
