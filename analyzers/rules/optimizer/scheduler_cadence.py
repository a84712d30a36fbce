from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer import formatting, frameworks
from ....replayer.state.calls import Call, Location
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.schedulers import Schedule
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A schedule has run out if the rate stayed below this share of its peak for this share of the
# updates, to the end. Decay that is meant spends less time there: an exponential one down to a
# millionth is below a thousandth for half the run.
_RUN_OUT = ((1e-9, 0.3), (1e-3, 2 / 3), (0.0101, 0.9))
_MIN_UPDATES = 8
_STEEP = 0.01

# How far steps and updates must be apart to show another cadence, and not a rounding.
_APART = 1.5

# Where epochs cannot be counted: stepped this many times its length, it was sized for those.
_TOO_OFTEN = {"CosineAnnealingLR": 4, "MultiStepLR": 6}

_MIN_DOUBLE_STEPS = 2


@dataclass(eq=False)
class _Rates:
    """`below` holds, for each level, the update since which the rate has stayed under it."""

    peak: float = 0.0
    lowest: float = 0.0  # since the peak
    below: list[tuple[int, Update] | None] = field(default_factory=lambda: [None] * len(_RUN_OUT))


class SchedulerCadence(Rule):
    """A scheduler is stepped at another pace than it was sized for.

    A schedule sized in epochs and stepped after every batch is over within the first epoch, and the
    rest of the run trains at a rate near 0. The same happens, less steeply, when it is stepped for
    each micro-batch or from two places. One sized in updates and stepped once an epoch never gets
    past its start.

    ## Example

    ```python
    scheduler = StepLR(optimizer, step_size=epochs // 2)
    for epoch in range(epochs):
        for batch in loader:
            train_on(batch)
            scheduler.step()
    ```

    Use instead:

    ```python
    scheduler = StepLR(optimizer, step_size=epochs // 2)
    for epoch in range(epochs):
        for batch in loader:
            train_on(batch)
        scheduler.step()
    ```

    ## Limits

    The rule needs the rate to collapse, or the schedule's own length to equal the run's number of
    epochs or updates. A gentle decay at the wrong pace shows neither.
    """

    probes = ("optimizers", "schedulers", "scalers")
    reads_gradients = False
    needs_every_call = True
    needs_whole_run = True
    explains = ("optimizer/scheduler-order",)

    def prepare(self) -> None:
        self._rates: dict[Optimizer, _Rates] = {}
        self._doubled: Counter[tuple[int, int]] = Counter()

    def why_not_applicable(self) -> str | None:
        return (
            super().why_not_applicable() if self.state.schedules.all() else "no scheduler stepped"
        )

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        known = [rate for rate in optimizer.learning_rates if rate is not None]
        if not known:
            return
        rates, rate = self._rates.setdefault(optimizer, _Rates()), max(known)
        rates.lowest = rate if rate >= rates.peak else min(rates.lowest, rate)
        rates.peak = max(rates.peak, rate)
        for level, (share, _) in enumerate(_RUN_OUT):
            is_below = rate < share * rates.peak
            since = rates.below[level] or (optimizer.updates, update)
            rates.below[level] = since if is_below else None

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        turn, previous = schedule.last, schedule.previous
        if call.failure is not None and 0 < schedule.total_steps < schedule.steps:
            diagnosis = self._describe(schedule, "was stepped past its end", _UPDATE_FIX)
            diagnosis.evidence.append(
                RawEvidence(call, f"it raised {formatting.quote(call.failure)}")
            )
            diagnosis.severity, diagnosis.failure = Severity.ERROR, call.failure
            self.report(schedule, diagnosis)
        if previous is None or turn.call is not call or call.event.explicit:
            return
        key = (previous.call.event.stack, call.event.stack)
        if key[0] != key[1] and 0 < turn.updates == previous.updates and schedule.changes_lr:
            self._doubled[key] += 1
            if self._doubled[key] >= _MIN_DOUBLE_STEPS and not self.seen_again(schedule):
                self.report(schedule, _describe_double(schedule, previous.call, call))

    def conclude(self) -> Iterator[RawFinding]:
        for schedule in self.state.schedules.all():
            rates = self._rates.get(schedule.optimizer)
            if rates is None or not schedule.changes_lr or self.seen_again(schedule, 0):
                continue
            if schedule.optimizer.updates >= _MIN_UPDATES and not _is_per_process(schedule):
                found = self._judge_length(schedule, rates) or self._judge_rate(schedule, rates)
                yield from filter(None, [found])
        yield from super().conclude()

    def _judge_length(self, schedule: Schedule, rates: _Rates) -> RawFinding | None:
        horizon, steps, updates = schedule.total_steps, schedule.steps, schedule.optimizer.updates
        period, epochs = schedule.settings.get("step_size", 0), self.state.epochs
        # A staircase with several stairs in every epoch, which would have had a few in all.
        is_staircase = schedule.name == "StepLR" and 1 < period < epochs
        if is_staircase and steps >= 2 * period * epochs and rates.lowest < _STEEP * rates.peak:
            return self._describe(schedule, "is sized in epochs but stepped per batch", _EPOCH_FIX)
        if horizon < 2 or schedule.last.call.event.explicit:
            return None
        if self.state.finished and abs(horizon - updates) <= 1:
            if steps >= _APART * updates:
                return self._describe(
                    schedule, "is stepped more often than it updates", _UPDATE_FIX
                )
            if _APART * _APART * steps <= updates:
                return self._describe(
                    schedule, "is sized in updates but lags far behind", _UPDATE_FIX
                )
        # A cosine whose length is an epoch, or half of one, is used as a cycle.
        is_cycle = horizon != epochs and updates in (epochs * horizon, 2 * epochs * horizon)
        fits = horizon == epochs or (horizon < epochs and "MultiStep" in schedule.name)
        warms_up = schedule.settings.get("start_factor", 1) < schedule.settings.get("end_factor", 0)
        decays = rates.lowest < rates.peak and not warms_up and schedule.name != "ConstantLR"
        if epochs <= 1 and schedule.name in _TOO_OFTEN and _APART * steps >= updates:
            fits, epochs = steps >= _TOO_OFTEN[schedule.name] * horizon, horizon
        if fits and decays and not is_cycle and steps >= _APART * _APART * epochs:
            return self._describe(schedule, "is sized in epochs but stepped per batch", _EPOCH_FIX)
        return None

    def _judge_rate(self, schedule: Schedule, rates: _Rates) -> RawFinding | None:
        updates = schedule.optimizer.updates
        epochs = self.state.epochs
        is_per_batch = epochs > 1 and schedule.steps >= _APART * epochs
        # A rate that waits for a plateau collapses by design, once the model has converged.
        if _APART * schedule.steps < updates or ("Plateau" in schedule.name and not is_per_batch):
            return None
        for (share, part), since in zip(_RUN_OUT, rates.below, strict=True):
            if since is not None and (spent := updates - since[0] + 1) >= part * updates:
                is_micro = schedule.steps >= _APART * updates
                what = f"ran out after {since[0] - 1:,} of {updates:,} updates"
                diagnosis = self._describe(schedule, what, _UPDATE_FIX if is_micro else _EPOCH_FIX)
                fell = (
                    f"from here on, for {spent:,} updates, the rate was below "
                    f"{share * rates.peak:.2g}; its peak was {rates.peak:.3g}"
                )
                diagnosis.evidence.append(RawEvidence(since[1].call, fell))
                return diagnosis
        return None

    def _describe(self, schedule: Schedule, what: str, fix: str) -> RawFinding:
        sized = (
            f" for {formatting.plural(schedule.total_steps, 'step')}"
            if schedule.total_steps
            else ""
        )
        epochs = (
            f" and {formatting.plural(self.state.epochs, 'epoch')}" if self.state.epochs > 1 else ""
        )
        pace = (
            f"it was stepped {formatting.plural(schedule.steps, 'time')} in "
            f"{formatting.plural(schedule.optimizer.updates, 'update')}{epochs}"
        )
        at = Location(schedule.last.call.stack, schedule.first.call.step, 0)
        clues = [
            RawEvidence(Location(schedule.built_at, 0, 0), f"the {schedule.name} was built{sized}"),
            RawEvidence(at, pace),
        ]
        message = f"the {schedule.name} {what}"
        return RawFinding(Severity.WARNING, message, at, clues, fix, count=schedule.steps)


_EPOCH_FIX = "step the scheduler once an epoch, or size it in updates"
_UPDATE_FIX = "step the scheduler exactly once for each optimizer step, and size it to match"


def _is_per_process(schedule: Schedule) -> bool:
    """accelerate steps it once for each process, and expects it to be sized for that."""
    last = schedule.last
    return last.steps > 1 and frameworks.steps_scheduler_per_process(last.call.stack)


def _describe_double(schedule: Schedule, first: Call[Any], second: Call[Any]) -> RawFinding:
    clues = [
        RawEvidence(first, f"{schedule.name}.step() ran"),
        RawEvidence(second, "it ran again, with no optimizer step in between"),
    ]
    message = f"the {schedule.name} is stepped from two places, so it runs ahead of training"
    fix = "remove one of the two calls"
    return RawFinding(Severity.WARNING, message, second, clues, fix, count=_MIN_DOUBLE_STEPS)
