"""Finds learning-rate schedulers that are stepped too often or too seldom."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....replayer import formatting, frameworks
from ....replayer.state.calls import Call, Location
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.schedulers import Schedule
from ...engine.facts import Fact
from ...engine.findings import Severity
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

# A shorter run shows too little of its schedule.
_MIN_UPDATES = 8

# A StepLR that decays several times in each epoch may be intended, unless it falls this far.
_STEEP_DECAY_LR_FRACTION = 0.01

# How far two counts must be apart to show a different cadence, and not just rounding.
_MIN_CADENCE_RATIO = 1.5
# The wider margin, for telling "once an epoch" from "once a batch".
_MIN_BATCHES_PER_EPOCH = 2.25

# For runs whose epochs cannot be counted: a scheduler that was stepped this many times its length
# was sized in epochs. A MultiStepLR's length is its last milestone, which comes before the end.
_MIN_OVERRUN_BY_CLASS = {"CosineAnnealingLR": 4, "MultiStepLR": 6}

# A single extra step may be a deliberate adjustment.
_MIN_DOUBLE_STEPS = 2

_EPOCH_FIX = "step the scheduler once per epoch, or size it in optimizer steps"
_UPDATE_FIX = "step the scheduler exactly once for each optimizer step, and size it to match"


@dataclass(eq=False)
class _LearningRateHistory:
    """A summary of the largest learning rate among one optimizer's parameter groups."""

    peak: float = 0.0
    lowest_since_peak: float = 0.0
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
    - The length is read from `T_max`, `total_steps`, `total_iters`, `milestones` or transformers'
      `num_training_steps`. The same curve written as your own `LambdaLR` has no known length, and
      the schedulers inside a `SequentialLR` are not examined.
    - Some checks depend on the scheduler's class name: `StepLR`, `MultiStepLR`,
      `CosineAnnealingLR`, `ConstantLR`, and names that contain `MultiStep` or `Plateau`. A subclass
      with another name does not get those checks, so the same fault may go unreported.
    - The length and the learning rate are not checked in runs of fewer than eight optimizer steps,
      or when accelerate steps the scheduler once for each of several processes.
    """

    needs = (Fact.SCHEDULES, Fact.UPDATES, Fact.SKIPPED_UPDATES, Fact.EVERY_CALL)
    min_updates = _MIN_UPDATES
    needs_whole_run = True
    explains = ("optimizer/scheduler-order",)

    def prepare(self) -> None:
        self._histories: dict[Optimizer, _LearningRateHistory] = {}
        self._double_steps: Counter[tuple[int, int]] = Counter()  # by the two calls' stack ids

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        known = [lr for lr in optimizer.learning_rates if lr is not None]
        if not known:
            return
        history, lr = self._histories.setdefault(optimizer, _LearningRateHistory()), max(known)
        history.lowest_since_peak = lr if lr >= history.peak else min(history.lowest_since_peak, lr)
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
        no_update_between = 0 < burst.updates == previous.updates
        if is_another_line and no_update_between and schedule.changes_lr:
            key = (previous.call.event.stack, call.event.stack)
            self._double_steps[key] += 1
            if self._double_steps[key] >= _MIN_DOUBLE_STEPS and not self.seen_again(schedule):
                self.report(schedule, _describe_double_step(schedule, previous.call, call))

    def conclude(self) -> Iterator[RawFinding]:
        for schedule in self.state.schedules.all():
            history = self._histories.get(schedule.optimizer)
            if history is None or not schedule.changes_lr or self.seen_again(schedule, times=0):
                continue
            if schedule.optimizer.updates < _MIN_UPDATES or _is_stepped_per_process(schedule):
                continue
            finding = self._check_size(schedule, history) or self._check_collapse(schedule, history)
            if finding is not None:
                yield finding
        yield from super().conclude()

    def _check_size(self, schedule: Schedule, history: _LearningRateHistory) -> RawFinding | None:
        """Compare what the scheduler was sized for with how often it was stepped."""
        per_batch = "is sized in epochs but stepped per batch"
        if self._is_step_lr_sized_in_epochs(schedule, history):
            return self._describe(schedule, per_batch, _EPOCH_FIX)
        if schedule.total_steps < 2 or schedule.last.call.event.explicit:
            return None
        steps, updates = schedule.steps, schedule.optimizer.updates
        is_sized_in_updates = self.state.finished and abs(schedule.total_steps - updates) <= 1
        if is_sized_in_updates and steps >= _MIN_CADENCE_RATIO * updates:
            return self._describe(schedule, "is stepped more often than its optimizer", _UPDATE_FIX)
        if is_sized_in_updates and _MIN_BATCHES_PER_EPOCH * steps <= updates:
            return self._describe(
                schedule, "is sized in optimizer steps but is stepped far less often", _UPDATE_FIX
            )
        if _is_decay(schedule, history) and self._overran_length_in_epochs(schedule):
            return self._describe(schedule, per_batch, _EPOCH_FIX)
        return None

    def _is_step_lr_sized_in_epochs(
        self, schedule: Schedule, history: _LearningRateHistory
    ) -> bool:
        """Return whether a StepLR decayed several times an epoch, instead of a few times in all."""
        period, epochs = schedule.settings.get("step_size", 0), self.state.epochs
        if schedule.name != "StepLR" or not 1 < period < epochs:
            return False
        decays_twice_an_epoch = schedule.steps >= 2 * period * epochs
        is_steep = history.lowest_since_peak < _STEEP_DECAY_LR_FRACTION * history.peak
        return decays_twice_an_epoch and is_steep

    def _overran_length_in_epochs(self, schedule: Schedule) -> bool:
        """Return whether the schedule's length counts epochs, and it was stepped far more often."""
        length, epochs = schedule.total_steps, self.state.epochs
        steps, updates = schedule.steps, schedule.optimizer.updates
        # A cosine whose length is one epoch, or half of one, is used as a cycle.
        if length != epochs and updates in (epochs * length, 2 * epochs * length):
            return False
        is_stepped_per_batch = _MIN_CADENCE_RATIO * steps >= updates
        if epochs <= 1 and schedule.name in _MIN_OVERRUN_BY_CLASS and is_stepped_per_batch:
            return steps >= _MIN_OVERRUN_BY_CLASS[schedule.name] * length
        counts_epochs = length == epochs or (length < epochs and "MultiStep" in schedule.name)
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
        if "Plateau" in schedule.name and not steps_within_epochs:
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


def _is_decay(schedule: Schedule, history: _LearningRateHistory) -> bool:
    """Return whether the schedule lowered the learning rate, and is not a warm-up."""
    settings = schedule.settings
    ramps_up = settings.get("start_factor", 1) < settings.get("end_factor", 0)
    is_warm_up = ramps_up or schedule.name == "ConstantLR"
    return history.lowest_since_peak < history.peak and not is_warm_up


def _is_stepped_per_process(schedule: Schedule) -> bool:
    """Return whether accelerate steps it once for each process, as it expects it to be sized."""
    last = schedule.last
    return last.steps > 1 and frameworks.steps_scheduler_per_process(last.call.stack)


def _describe_double_step(schedule: Schedule, first: Call[Any], second: Call[Any]) -> RawFinding:
    evidence = [
        RawEvidence(first, f"{schedule.name}.step() ran"),
        RawEvidence(second, "it ran again, with no optimizer step in between"),
    ]
    message = f"the {schedule.name} is stepped from two places, so it runs ahead of training"
    fix = "remove one of the two calls"
    return RawFinding(Severity.WARNING, message, second, evidence, fix, count=_MIN_DOUBLE_STEPS)
