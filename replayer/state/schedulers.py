"""Where each learning-rate scheduler stands."""

from dataclasses import dataclass, field

from ...traces.records import definitions, events
from .calls import Call
from .definitions import DefinitionTable, Stack
from .optimizers import Optimizer


@dataclass(eq=False)
class StepBurst:
    """Steps of a scheduler from one line with no other call between them, as accelerate makes.

    `updates` is how many its optimizer had made by then, and `all_updates` how many any had.
    """

    call: Call[events.SchedulerStep]
    updates: int
    all_updates: int
    steps: int = 1


@dataclass(eq=False)
class Schedule:
    """`horizon` is the number of steps it was sized for, or 0 if that is not known."""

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
    calls_before: int = field(default=0, repr=False)


class Schedules:
    def __init__(self, catalog: DefinitionTable) -> None:
        self._catalog = catalog
        self._by_id: dict[int, Schedule] = {}
        self._by_optimizer: dict[int, Schedule] = {}

    def all(self) -> list[Schedule]:
        return list(self._by_id.values())

    def of(self, call: Call[events.SchedulerStep]) -> Schedule:
        return self._by_id[call.event.scheduler]

    def driving(self, optimizer: Optimizer) -> Schedule | None:
        """Return the scheduler that last stepped for this optimizer, if any has."""
        return self._by_optimizer.get(optimizer.id)

    def take_step(
        self, call: Call[events.SchedulerStep], optimizer: Optimizer, all_updates: int, calls: int
    ) -> None:
        """`calls` counts those of every kind so far."""
        schedule = self._by_id.get(call.event.scheduler)
        turn = StepBurst(call, optimizer.updates, all_updates)
        if schedule is None:
            schedule = self._by_id[call.event.scheduler] = self._new(turn, optimizer)
        else:
            schedule.steps += 1
            schedule.optimizer = optimizer
            same_line = schedule.last.call.event.stack == call.event.stack
            if same_line and calls == schedule.calls_before + 1:
                schedule.last.steps += 1
            else:
                schedule.previous, schedule.last = schedule.last, turn
                schedule.bursts += 1
        schedule.calls_before = calls
        self._by_optimizer[optimizer.id] = schedule

    def _new(self, turn: StepBurst, optimizer: Optimizer) -> Schedule:
        scheduler = turn.call.event.scheduler
        found = self._catalog.get(definitions.Scheduler, scheduler)
        return Schedule(
            self._catalog.class_name(definitions.Scheduler, scheduler),
            self._catalog.stack(found.stack) if found else (),
            found.horizon if found else 0,
            {k: v for k, v in found.settings if isinstance(v, int | float)} if found else {},
            optimizer,
            first=turn,
            last=turn,
        )
