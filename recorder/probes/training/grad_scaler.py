"""Records the calls of an enabled `GradScaler`, and the steps that it skips."""

import torch

from ....traces.records import events
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handler, Handling, Invocation, Probe
from ...tracking.safe_inspect import IdentityMap

_METHODS = ("scale", "unscale_", "step", "update", "get_scale")


def install(job: Job, probe: Probe) -> None:
    scalers: IdentityMap[int] = IdentityMap()

    def handler(method: str) -> Handler:
        def on_call(invocation: Invocation) -> Handling:
            scaler = invocation.args[0]
            if not safe_inspect.attributes(scaler).get("_enabled"):
                return
            scaler_id = scalers.get(scaler) or scalers.add(scaler, job.writer.new_id())
            optimizer = (
                invocation.argument(1, "optimizer") if method in ("unscale_", "step") else None
            )
            if not safe_inspect.is_a(optimizer, torch.optim.Optimizer):
                optimizer = None
            known = job.models.optimizer(optimizer) if optimizer is not None else None
            stack = job.current_stack()
            place = (stack, id(optimizer))
            if optimizer is not None:
                job.gradients.scan(job.models.parameters_of(optimizer), place, by_call=False)
            invocation.begin(events.ScalerCall(stack, scaler_id, method, known.id if known else 0))
            updates = job.steps.updates
            yield
            if invocation.error is not None:
                return
            if method == "scale" and safe_inspect.is_a(scaler._scale, torch.Tensor):
                job.tensor_reader.scalar(events.LOSS_SCALE, scaler._scale)
            if optimizer is not None:
                parameters = job.models.parameters_of(optimizer)
                job.gradients.scan(parameters, place, by_call=True, accumulating=True)
            if known is not None and method == "step" and job.steps.updates == updates:
                job.steps.record_update(job.models.innermost(known))  # skipped, on overflow

        return on_call

    probe.patch_subclasses(torch.amp.GradScaler, {method: handler(method) for method in _METHODS})
