"""Records the calls of an enabled `GradScaler`, and the steps that it skips."""

import functools

import torch

from ....traces.records import events
from ...core.guard import Recorder
from ...core.plans import Action, Flags, Plan, ScanGradients, argument
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Description, given
from ...tracking.safe_inspect import IdentityMap
from ...tracking.step_counter import StepCounter
from ...tracking.tensor_reader import TensorReader

_METHODS = ("scale", "unscale_", "step", "update", "get_scale")


def install(
    probe: Probe,
    recorder: Recorder,
    models: ModelRegistry,
    steps: StepCounter,
    tensor_reader: TensorReader,
) -> None:
    scalers: IdentityMap[int] = IdentityMap()

    def describe(method: str, description: Description) -> Plan:
        if not description.read(argument(0).then("_enabled")):
            return Plan()
        scaler = description.args[0]
        scaler_id = scalers.get(scaler) or scalers.add(scaler, recorder.writer.new_id())
        call = events.ScalerCall(description.stack, scaler_id, method, 0)
        if method == "scale":
            scale = tensor_reader.read_scalar(argument(0).then("_scale"), events.LOSS_SCALE)
            return Plan(call, returned=scale)
        if method not in ("unscale_", "step"):
            return Plan(call)

        flags = Flags.STEP if method == "step" else Flags.NONE
        optimizer = given(description.call, 1, "optimizer")
        if not safe_inspect.is_a(optimizer, torch.optim.Optimizer):
            description.is_cacheable = False
            return Plan(call, flags=flags)
        description.read(argument(1, "optimizer").then(id))
        known, parameters = models.optimizer(optimizer), models.claim(optimizer, description.read)
        returned: list[Action] = [ScanGradients((parameters,), by_call=True, accumulating=True)]
        if method == "step":  # it skips the optimizer's step after an overflow
            returned.append(steps.count_update(models.innermost(known), unless_nested=True))
        return Plan(
            call._replace(optimizer=known.id),
            before=(ScanGradients((parameters,), by_call=False),),
            returned=tuple(returned),
            flags=flags,
        )

    probe.patch_subclasses(
        torch.amp.GradScaler, {m: functools.partial(describe, m) for m in _METHODS}, cached=True
    )
