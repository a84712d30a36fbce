"""Records learning-rate schedulers and their steps."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ....traces.records import definitions, events
from ... import libraries
from ...core.exceptions import type_name
from ...core.guard import Recorder
from ...core.plans import Flags, Plan, argument
from ...core.python_core import Call
from ...tracking import safe_inspect
from ...tracking.learning_rates import RateReader, host_value
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Description, given
from ...tracking.safe_inspect import IdentityMap
from ...tracking.tensor_reader import TensorReader

# What torch's schedulers call the number of steps that they are sized for.
_TOTAL_STEPS_FIELDS = ("T_max", "total_steps", "total_iters")


class SchedulerProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        rates: RateReader,
        tensor_reader: TensorReader,
    ) -> None:
        self._probe = probe
        self._recorder = recorder
        self._models = models
        self._rates = rates
        self._tensor_reader = tensor_reader
        self._ids: IdentityMap[int] = IdentityMap()
        self._started: IdentityMap[bool] = IdentityMap()
        self._init_site: object = None
        probe.on_removal(lambda: setattr(self, "_init_site", None))  # a cycle through the C core
        probe.patch_subclasses(LRScheduler, {"__init__": self._describe_init})
        probe.patch_subclasses(LRScheduler, {"step": self._describe_step}, cached=True)

    def _describe_init(self, description: Description) -> Plan:
        self._init_site = description.call.site
        return Plan(returned=(self._after_init,))

    def _after_init(self, call: Call) -> None:
        self._id(call.args[0], self._recorder.stacks.current_stack())

    def _describe_step(self, description: Description) -> Plan | None:
        """Describe a step, unless a constructor or another scheduler's step calls it."""
        scheduler = description.args[0]
        optimizer = safe_inspect.attributes(scheduler).get("optimizer")
        if not safe_inspect.is_a(optimizer, torch.optim.Optimizer):
            return None
        if any(call.site is self._init_site for call in self._recorder.core.thread.calls):
            return None
        description.read(argument(0).then("optimizer", id))
        known = self._models.innermost(self._models.optimizer(optimizer))
        takes_metric = safe_inspect.is_a(scheduler, ReduceLROnPlateau)
        epoch = argument(2 if takes_metric else 1, "epoch")
        if not self._started.get(scheduler):
            self._record_start(scheduler)
        explicit = description.read(epoch.then(type)) is not type(None)
        groups = self._models.param_groups_reader(optimizer)
        rates = (self._rates.action(self._probe, description.call, groups, known.id),)
        return Plan(
            events.SchedulerStep(description.stack, self._id(scheduler), known.id, explicit),
            before=rates,
            begun=(self._read_metric,) if takes_metric else (),
            returned=rates,
            raised=rates,
            flags=Flags.IGNORES_NESTED,
        )

    def _record_start(self, scheduler: Any) -> None:
        self._started.add(scheduler, True)
        fields = safe_inspect.attributes(scheduler)
        if (position := safe_inspect.integer(fields.get("last_epoch"))) is not None:
            has_parts = "lr_lambdas" in fields or "_schedulers" in fields
            is_own = safe_inspect.comes_from_torch(scheduler, "get_lr") and not has_parts
            bases = fields.get("base_lrs")
            rates = map(host_value, bases) if type(bases) is list else ()
            initial = max((rate for rate in rates if rate is not None), default=None)
            start = events.ScheduleStart(self._id(scheduler), position, is_own, initial)
            self._recorder.writer.emit(start)

    def _read_metric(self, call: Call) -> None:
        metric = given(call, 1, "metrics")
        if safe_inspect.is_a(metric, torch.Tensor):
            self._tensor_reader.scalar(events.METRIC, metric)
        elif (value := host_value(metric)) is not None:
            self._recorder.writer.emit(events.Scalar(0, events.METRIC, value))

    def _id(self, scheduler: Any, built_at: int = 0) -> int:
        if (known := self._ids.get(scheduler)) is not None:
            return known
        known = self._ids.add(scheduler, self._recorder.writer.new_id())
        fields = safe_inspect.attributes(scheduler)
        name = type_name(type(scheduler))
        self._recorder.writer.define(
            definitions.Scheduler(
                known, built_at, name, _total_steps(fields), safe_inspect.settings(fields)
            )
        )
        return known


def _total_steps(fields: dict[str, Any]) -> int:
    """Return the number of steps that a scheduler is sized for, or 0 if it does not say."""
    milestones = fields.get("milestones")
    lengths = [fields.get(name) for name in _TOTAL_STEPS_FIELDS]
    lengths += list(milestones) if isinstance(milestones, dict) else []
    lengths += map(libraries.total_steps_of, fields.get("lr_lambdas") or ())
    return max(safe_inspect.integer(length) or 0 for length in lengths)


install = SchedulerProbe
