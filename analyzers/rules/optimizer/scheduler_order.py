from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer.state.calls import Call, Location
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.schedulers import Schedule
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_MIN_IDLE_TURNS = 2


@dataclass(eq=False)
class _Idling:
    """Turns of a scheduler in a row, during which only another optimizer stepped."""

    call: Call[Any]
    live: Optimizer
    rate_changes: int
    turns: int = 0


class SchedulerOrder(Rule):
    """A scheduler steps ahead of its optimizer, or drives one that does not train.

    A scheduler sets the first rate when it is built. Stepping it before the optimizer skips that
    rate and shifts the whole schedule by one, so the last epoch may train at 0. A scheduler that
    was unpickled, or whose optimizer was rebuilt, goes on changing a rate that nothing uses.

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

    A step that is given its epoch is in the right place wherever it is. So is one that catches up
    on resuming, or that keeps time for an optimizer which starts late.
    """

    probes = ("optimizers", "schedulers", "scalers")
    reads_gradients = False
    needs_every_call = True
    needs_whole_run = True

    def prepare(self) -> None:
        self._first_updates: dict[Optimizer, Update] = {}
        self._latest: Optimizer | None = None
        self._early_turns: dict[Schedule, int] = {}
        self._goes_on: dict[Schedule, Call[Any]] = {}
        self._idling: dict[Schedule, _Idling] = {}

    def why_not_applicable(self) -> str | None:
        return (
            super().why_not_applicable() if self.state.schedules.all() else "no scheduler stepped"
        )

    def on_update(self, update: Update) -> None:
        self._latest = update.optimizer
        if update.optimizer.updates == 1:
            self._first_updates[update.optimizer] = update

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        turn, previous = schedule.last, schedule.previous
        if turn.call is not call:
            return
        if not turn.updates:
            self._early_turns[schedule] = schedule.bursts
        elif call.event.stack == schedule.first.call.event.stack:
            self._goes_on.setdefault(schedule, call)
        if turn.updates != (previous.updates if previous else 0):
            self._idling.pop(schedule, None)
        elif self._latest and turn.all_updates != (previous.all_updates if previous else 0):
            idling = self._idling.get(schedule)
            if idling is None or idling.live is not self._latest:
                idling = _Idling(call, self._latest, self._latest.lr_changes)
                self._idling[schedule] = idling
            idling.turns += 1

    def conclude(self) -> Iterator[RawFinding]:
        for schedule, later in self._goes_on.items():
            if self._leads(schedule):
                yield self._describe_early(schedule, later)
        for schedule, idling in self._idling.items():
            if schedule.changes_lr and self._was_meant_for(schedule.optimizer, idling):
                yield self._describe_idle(schedule, idling)

    def _leads(self, schedule: Schedule) -> bool:
        first, last, optimizer = schedule.first, schedule.last, schedule.optimizer
        if self._early_turns.get(schedule) != 1 or first.call.event.explicit:
            return False
        if not schedule.changes_lr or first.steps != last.steps:
            return False
        if schedule.bursts > optimizer.updates + 1 or "Plateau" in schedule.name:
            return False  # it keeps time in micro-batches, or was shown a first score
        if self.state.finished:
            return last.updates < optimizer.updates
        return optimizer.loaded is None and not first.all_updates

    def _was_meant_for(self, driven: Optimizer, idling: _Idling) -> bool:
        live = idling.live
        if idling.turns < _MIN_IDLE_TURNS or live.lr_changes != idling.rate_changes:
            return False
        in_use = driven.parameters & self.state.parameters.in_modules
        is_unscheduled = self.state.schedules.driving(live) is None
        return is_unscheduled and (not in_use or bool(driven.parameters & live.parameters))

    def _describe_early(self, schedule: Schedule, later: Call[Any]) -> RawFinding:
        call, update = schedule.first.call, self._first_updates[schedule.optimizer]
        step = messages.step(schedule.optimizer)
        clues = [
            RawEvidence(call, f"{schedule.name}.step() moved on from the first rate"),
            RawEvidence(update.call, f"{step} ran for the first time"),
            RawEvidence(later, "the same line went on stepping the schedule"),
        ]
        message = f"{schedule.name}.step() runs before {step}, so the schedule is one step ahead"
        fix = "step the scheduler after the optimizer, at the end of the batch or epoch"
        return RawFinding(Severity.WARNING, message, call, clues, fix)

    @staticmethod
    def _describe_idle(schedule: Schedule, idling: _Idling) -> RawFinding:
        driven, live = schedule.optimizer, idling.live
        assert live.last_step is not None
        origin = "built here" if driven.built else "that was copied or unpickled"
        clues = [
            RawEvidence(
                driven.built or Location(idling.call.stack, 0, 0),
                f"it drives a {driven.name} {origin}",
            ),
            RawEvidence(idling.call, f"{schedule.name}.step() changed the rate of that one"),
            RawEvidence(live.last_step, f"another {live.name} trained, and its rate never changed"),
        ]
        # After a change to another kind of optimizer, the old one's schedule may just be left over.
        is_left_over = driven.updates and driven.name != live.name
        return RawFinding(
            Severity.NOTE if is_left_over else Severity.WARNING,
            f"the {schedule.name} drives an optimizer that does not step, so the rate is fixed",
            idling.call,
            clues,
            "build the scheduler on the optimizer that trains, and restore it with load_state_dict",
            driven.parameters,
            count=idling.turns,
        )
