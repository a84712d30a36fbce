"""Finds learning-rate schedulers that are stepped too often or too seldom."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....replayer import formatting, frameworks
from ....replayer.state.calls import Call, Location
from ....replayer.state.curves import Curve
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.schedulers import Schedule
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import LONG_STREAK, Pattern, Recurrences
from ...engine.rule import RawEvidence, RawFinding, Rule


class _CollapseLevel(NamedTuple):
    """A learning rate below `lr_fraction` of its peak, for the last `run_fraction` of the run."""

    lr_fraction: float
    run_fraction: float


# A schedule ended early if its learning rate reached any of these. An intended decay spends less
# time there: an exponential one down to a millionth is below a thousandth for half the run.
_COLLAPSE_LEVELS = (
    _CollapseLevel(lr_fraction=1e-9, run_fraction=0.3),
    _CollapseLevel(lr_fraction=1e-3, run_fraction=2 / 3),
    _CollapseLevel(lr_fraction=0.0101, run_fraction=0.9),  # includes a floor of exactly 1%
)

# A schedule that drops several times in each epoch may be intended, unless it falls this far.
_STEEP_DECAY_LR_FRACTION = 0.01

# How far two counts must be apart to show a different cadence, and not just rounding.
_MIN_CADENCE_RATIO = 1.5
# The wider margin, for telling "once an epoch" from "once a batch".
_MIN_BATCHES_PER_EPOCH = 2.25

# For runs whose epochs cannot be counted: a schedule that was stepped this many times its length
# was sized in epochs. A stepwise one's length is its last drop, which comes before the end.
_MIN_OVERRUN = 4
_MIN_STEPWISE_OVERRUN = 6

_EPOCH_FIX = "step the scheduler once per epoch, or size it in optimizer steps"
_UPDATE_FIX = "step the scheduler exactly once for each optimizer step, and size it to match"


@dataclass(eq=False)
class _LearningRateHistory:
    """A summary of the largest learning rate among one optimizer's parameter groups."""

    peak: float = 0.0
    # For each collapse level, the update (and its number) since which the rate has been below it.
    below_since: list[tuple[int, Update] | None] = field(
        default_factory=lambda: [None] * len(_COLLAPSE_LEVELS)
    )


class SchedulerCadence(Rule):
    """A scheduler is stepped more often or less often than it was sized for.

    A schedule that is sized in epochs and stepped after every batch is over within the first epoch,
    and the rest of the run trains at a learning rate near 0. The same happens, less steeply, when
    it is stepped for each micro-batch or from two places. A schedule that is sized in optimizer
    steps and stepped once an epoch never gets past its start.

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

    - The learning rate must collapse, or the schedule's length must match the run's number of
      epochs or optimizer steps. A gentle decay at the wrong cadence shows neither.
    - The length is the one that the scheduler declares, or else the step at which its rate stopped
      falling or turned round. A rate that leaps up again, or zigzags, is taken for a cycle.
    - The length and the learning rate are not checked in runs of fewer than eight optimizer steps,
      or when accelerate steps the scheduler once for each of several processes.
    """

    needs = (Fact.SCHEDULES, Fact.UPDATES, Fact.SKIPPED_UPDATES, Fact.EVERY_CALL)
    min_updates = LONG_STREAK
    needs_whole_run = True
    explains = ("optimizer/scheduler-order",)

    def prepare(self) -> None:
        self._histories: dict[Optimizer, _LearningRateHistory] = {}
        self._double_steps: Recurrences[tuple[Schedule, Call[Any], Call[Any]]] = Recurrences()

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if (lr := optimizer.rate) is None:
            return
        if (history := self._histories.get(optimizer)) is None:
            history = self._histories[optimizer] = _LearningRateHistory()
        history.peak = max(history.peak, lr)
        for index, level in enumerate(_COLLAPSE_LEVELS):
            is_below = lr < level.lr_fraction * history.peak
            since = history.below_since[index] or (optimizer.updates, update)
            history.below_since[index] = since if is_below else None

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        if call.failure is not None and 0 < schedule.total_steps < schedule.steps:
            finding = self._describe(schedule, "was stepped past its end", _UPDATE_FIX)
            raised = RawEvidence(call, f"it raised {formatting.quote(call.failure)}")
            finding.evidence.append(raised)
            finding.severity, finding.failure = Severity.ERROR, call.failure
            self.report(schedule, finding)
        burst, previous = schedule.last, schedule.previous
        if previous is None or burst.call is not call or call.event.explicit:
            return
        is_another_line = previous.call.event.stack != call.event.stack
        is_double = is_another_line and 0 < burst.updates == previous.updates
        if self.has_room(self._double_steps, key := (schedule, call.event.stack)):
            self._double_steps[key].record((schedule, previous.call, call) if is_double else None)

    def conclude(self) -> Iterator[RawFinding]:
        for (schedule, first, second), count in self._double_steps.at_least(Pattern.INTERMITTENT):
            if schedule.changes_lr:
                self.report(schedule, _describe_double_step(schedule, first, second, count))
        for schedule in self.state.schedules.all():
            history = self._histories.get(schedule.optimizer)
            if history is None or not schedule.changes_lr or self.seen_again(schedule, times=0):
                continue
            if schedule.optimizer.updates < LONG_STREAK or _is_stepped_per_process(schedule):
                continue
            finding = self._check_size(schedule) or self._check_collapse(schedule, history)
            if finding is not None:
                yield finding
        yield from super().conclude()

    def _check_size(self, schedule: Schedule) -> RawFinding | None:
        """Compare what the scheduler was sized for with how often it was stepped."""
        per_batch = "is sized in epochs but stepped per batch"
        if self._has_period_in_epochs(schedule.curve) and not schedule.takes_metric:
            return self._describe(schedule, per_batch, _EPOCH_FIX)
        if schedule.last.call.event.explicit:
            return None
        steps, updates = schedule.steps, schedule.optimizer.updates
        is_sized_in_updates = self.state.finished and abs(schedule.total_steps - updates) <= 1
        if is_sized_in_updates and steps >= _MIN_CADENCE_RATIO * updates:
            return self._describe(schedule, "is stepped more often than its optimizer", _UPDATE_FIX)
        if is_sized_in_updates and _MIN_BATCHES_PER_EPOCH * steps <= updates:
            return self._describe(
                schedule, "is sized in optimizer steps but is stepped far less often", _UPDATE_FIX
            )
        if self._overran_length_in_epochs(schedule):
            return self._describe(schedule, per_batch, _EPOCH_FIX)
        return None

    def _has_period_in_epochs(self, curve: Curve) -> bool:
        """Return whether the rate dropped several times an epoch, instead of a few times in all."""
        epochs = self.state.epochs
        drops_twice_an_epoch = 1 < curve.period < epochs and curve.changes >= 2 * epochs
        return drops_twice_an_epoch and curve.rate < _STEEP_DECAY_LR_FRACTION * curve.peak

    def _overran_length_in_epochs(self, schedule: Schedule) -> bool:
        """Return whether the schedule's length counts epochs, and it was stepped far more often."""
        curve, epochs = schedule.curve, self.state.epochs
        length, steps, updates = _length(schedule), schedule.steps, schedule.optimizer.updates
        # A cosine whose length is one epoch, or half of one, is used as a cycle.
        if length < 2 or (length != epochs and updates in (epochs * length, 2 * epochs * length)):
            return False
        if epochs <= 1 and _MIN_CADENCE_RATIO * steps >= updates:
            if curve.trough:
                return steps >= _MIN_OVERRUN * length
            is_declared = curve.is_stepwise and schedule.total_steps > 0
            return is_declared and steps >= _MIN_STEPWISE_OVERRUN * length
        # A curve shows its length only to within a step.
        is_as_long = abs(length - epochs) <= (not schedule.total_steps and length > 2)
        counts_epochs = is_as_long or (length < epochs and curve.is_stepwise)
        return counts_epochs and steps >= _MIN_BATCHES_PER_EPOCH * epochs

    def _check_collapse(
        self, schedule: Schedule, history: _LearningRateHistory
    ) -> RawFinding | None:
        """Return a finding if a scheduler stepped per batch left the learning rate near 0."""
        steps, updates, epochs = schedule.steps, schedule.optimizer.updates, self.state.epochs
        if _MIN_CADENCE_RATIO * steps < updates:
            return None
        # ReduceLROnPlateau collapses the learning rate by design, once the model has converged.
        steps_within_epochs = epochs > 1 and steps >= _MIN_CADENCE_RATIO * epochs
        if schedule.takes_metric and not steps_within_epochs:
            return None
        for level, since in zip(_COLLAPSE_LEVELS, history.below_since, strict=True):
            if since is None:
                continue
            number, update = since
            updates_below = updates - number + 1
            if updates_below >= level.run_fraction * updates:
                is_per_micro_batch = steps >= _MIN_CADENCE_RATIO * updates
                fix = _UPDATE_FIX if is_per_micro_batch else _EPOCH_FIX
                what = f"decayed to almost 0 after {number - 1:,} of {updates:,} updates"
                finding = self._describe(schedule, what, fix)
                fell = (
                    f"from here on, for {updates_below:,} updates, the learning rate was below "
                    f"{level.lr_fraction * history.peak:.2g}; its peak was {history.peak:.3g}"
                )
                finding.evidence.append(RawEvidence(update.call, fell))
                return finding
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
        cadence = (
            f"it was stepped {formatting.plural(schedule.steps, 'time')} in "
            f"{formatting.plural(schedule.optimizer.updates, 'update')}{epochs}"
        )
        at = Location(schedule.last.call.stack, schedule.first.call.step, 0)
        evidence = [
            RawEvidence(Location(schedule.built_at, 0, 0), f"the {schedule.name} was built{sized}"),
            RawEvidence(at, cadence),
        ]
        message = f"the {schedule.name} {what}"
        return RawFinding(Severity.WARNING, message, at, evidence, fix, count=schedule.steps)


def _length(schedule: Schedule) -> int:
    """Return the number of steps after which a decay is over, or 0 if it is none, or a cycle."""
    curve = schedule.curve
    # A cyclic schedule climbs for about as long as it falls, unlike a warm-up.
    is_cycle = curve.trough and (not curve.is_smooth or curve.trough <= 2 * curve.peak_step)
    if not curve.decays or schedule.takes_metric:
        return 0
    return schedule.total_steps or (
        0 if is_cycle or "total_size" in schedule.settings else curve.length
    )


def _is_stepped_per_process(schedule: Schedule) -> bool:
    """Return whether accelerate steps it once for each process, as it expects it to be sized."""
    last = schedule.last
    return last.steps > 1 and frameworks.steps_scheduler_per_process(last.call.stack)


def _describe_double_step(
    schedule: Schedule, first: Call[Any], second: Call[Any], count: int
) -> RawFinding:
    evidence = [
        RawEvidence(first, f"{schedule.name}.step() ran"),
        RawEvidence(second, "it ran again, with no optimizer step in between"),
    ]
    message = f"the {schedule.name} is stepped from two places, so it runs ahead of training"
    fix = "remove one of the two calls"
    return RawFinding(Severity.WARNING, message, second, evidence, fix, count=count)
