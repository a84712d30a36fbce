"""Records learning-rate schedulers and their steps."""

import weakref
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ....traces.records import definitions, events
from ... import libraries
from ...core.exceptions import type_name
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from ...tracking.safe_inspect import IdentityMap

# What torch's schedulers call the number of steps that they are sized for.
_TOTAL_STEPS_FIELDS = ("T_max", "total_steps", "total_iters")


class _SchedulerProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ids: IdentityMap[int] = IdentityMap()
        self._under_construction = 0

    def on_init(self, invocation: Invocation) -> Handling:
        """Define the scheduler. The `step` that its constructor calls is not recorded."""
        self._under_construction += 1
        yield
        self._under_construction -= 1
        if invocation.error is None:
            self._id(invocation.args[0], self._job.current_stack())

    def on_step(self, invocation: Invocation) -> Handling:
        job, scheduler = self._job, invocation.args[0]
        optimizer = safe_inspect.attributes(scheduler).get("optimizer")
        if not safe_inspect.is_a(optimizer, torch.optim.Optimizer):
            return
        if self._under_construction or job.thread.inside(events.SchedulerStep):
            return
        known = job.models.innermost(job.models.optimizer(optimizer))
        plateau = safe_inspect.is_a(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        explicit = invocation.argument(2 if plateau else 1, "epoch") is not None
        job.learning_rates.scan(optimizer, known.id)
        call = events.SchedulerStep(job.current_stack(), self._id(scheduler), known.id, explicit)
        invocation.begin(call)
        if len(invocation.args) == 1 and not invocation.kwargs:
            invocation.routine = _RoutineSchedulerStep(call, job, scheduler, optimizer)
        yield
        job.learning_rates.scan(optimizer, known.id)

    def _id(self, scheduler: Any, built_at: int = 0) -> int:
        if (known := self._ids.get(scheduler)) is not None:
            return known
        known = self._ids.add(scheduler, self._job.writer.new_id())
        fields = safe_inspect.attributes(scheduler)
        name = type_name(type(scheduler))
        self._job.writer.define(
            definitions.Scheduler(
                known, built_at, name, _total_steps(fields), safe_inspect.settings(fields)
            )
        )
        return known


class _RoutineSchedulerStep(Routine):
    def __init__(
        self, call: events.SchedulerStep, job: Job, scheduler: Any, optimizer: Any
    ) -> None:
        super().__init__(call)
        self._scan = job.learning_rates.scan
        self._scheduler, self._optimizer = weakref.ref(scheduler), weakref.ref(optimizer)

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        scheduler, optimizer = self._scheduler(), self._optimizer()
        if len(args) > 1 or kwargs or scheduler is not args[0]:
            return False
        if vars(scheduler).get("optimizer") is not optimizer:
            return False
        self._scan(optimizer, self.call.optimizer)
        return True

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        self._scan(self._optimizer(), self.call.optimizer)


def _total_steps(fields: dict[str, Any]) -> int:
    """Return the number of steps that a scheduler is sized for, or 0 if it does not say."""
    milestones = fields.get("milestones")
    lengths = [fields.get(name) for name in _TOTAL_STEPS_FIELDS]
    lengths += list(milestones) if isinstance(milestones, dict) else []
    lengths += map(libraries.total_steps_of, fields.get("lr_lambdas") or ())
    return max(safe_inspect.integer(length) or 0 for length in lengths)


def install(job: Job, probe: Probe) -> None:
    schedulers = _SchedulerProbe(job)
    probe.patch_subclasses(
        LRScheduler, {"__init__": schedulers.on_init, "step": schedulers.on_step}
    )
