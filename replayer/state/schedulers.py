"""The state of each learning-rate scheduler."""

from dataclasses import dataclass, field

from ...traces.records import definitions, events
from .calls import Call
from .curves import Curve
from .definitions import DefinitionTable, Stack
from .optimizers import Optimizer


@dataclass(eq=False)
class StepBurst:
    """Consecutive steps of a scheduler from one line, with no other call in between.

    accelerate makes one such step for each process. `updates` is the number of updates that the
    scheduler's optimizer had made by then, and `all_updates` the number for all optimizers.
    """

    call: Call[events.SchedulerStep]
    updates: int
    all_updates: int
    steps: int = 1


@dataclass(eq=False)
class Schedule:
    """A scheduler that has stepped at least once.

    `total_steps` is the number of steps that it was sized for, or 0 if that is unknown. `first`,
    `previous` and `last` are its first, second-to-last and latest bursts. `start` says where it
    stood before the first, if the trace does.
    """

    name: str
    built_at: Stack
    total_steps: int
    settings: dict[str, float]
    optimizer: Optimizer
    first: StepBurst
    last: StepBurst
    previous: StepBurst | None = None
    steps: int = 1
    bursts: int = 1
    changes_lr: bool = False
    start: events.ScheduleStart | None = None
    curve: Curve = field(default_factory=Curve)
    rate_before_step: float | None = None
    calls_at_last_step: int = field(default=0, repr=False)

    @property
    def takes_metric(self) -> bool:
        """Whether it follows a metric, as `ReduceLROnPlateau` and its subclasses do."""
        return "num_bad_epochs" in self.settings


class Schedules:
    """All of a process's schedulers that have stepped."""

    def __init__(self, table: DefinitionTable) -> None:
        self._definitions = table
        self._by_id: dict[int, Schedule] = {}
        self._by_optimizer: dict[int, Schedule] = {}
        self._start: events.ScheduleStart | None = None

    def all(self) -> list[Schedule]:
        return list(self._by_id.values())

    def of(self, call: Call[events.SchedulerStep]) -> Schedule:
        return self._by_id[call.event.scheduler]

    def driving(self, optimizer: Optimizer) -> Schedule | None:
        """Return the scheduler that last stepped for this optimizer, if any has."""
        return self._by_optimizer.get(optimizer.id)

    def on_start(self, start: events.ScheduleStart) -> None:
        self._start = start

    def on_step_end(self, call: Call[events.SchedulerStep]) -> Schedule:
        schedule = self.of(call)
        before, after = schedule.rate_before_step, schedule.optimizer.rate
        if before is not None and after is not None:
            schedule.curve.add(before, after)
        return schedule

    def on_step(
        self, call: Call[events.SchedulerStep], optimizer: Optimizer, all_updates: int, calls: int
    ) -> None:
        """Count a scheduler's step. `calls` is the number of calls of every kind so far."""
        schedule = self._by_id.get(call.event.scheduler)
        burst = StepBurst(call, optimizer.updates, all_updates)
        if schedule is None:
            schedule = self._by_id[call.event.scheduler] = self._new(burst, optimizer)
        else:
            schedule.steps += 1
            schedule.optimizer = optimizer
            same_line = schedule.last.call.event.stack == call.event.stack
            if same_line and calls == schedule.calls_at_last_step + 1:
                schedule.last.steps += 1
            else:
                schedule.previous, schedule.last = schedule.last, burst
                schedule.bursts += 1
        schedule.calls_at_last_step, schedule.rate_before_step = calls, optimizer.rate
        self._by_optimizer[optimizer.id] = schedule

    def _new(self, burst: StepBurst, optimizer: Optimizer) -> Schedule:
        scheduler = burst.call.event.scheduler
        found = self._definitions.get(definitions.Scheduler, scheduler)
        return Schedule(
            self._definitions.class_name(definitions.Scheduler, scheduler),
            self._definitions.stack(found.stack) if found else (),
            found.horizon if found else 0,
            {k: v for k, v in found.settings if isinstance(v, int | float)} if found else {},
            optimizer,
            first=burst,
            last=burst,
            start=self._start if self._start and self._start.scheduler == scheduler else None,
        )
