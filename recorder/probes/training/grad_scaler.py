"""GradScaler, when it is enabled."""

import torch

from ....traces.records import events
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handler, Handling, Invocation, Probe
from ...tracking.safe_inspect import Registry

_METHODS = ("scale", "unscale_", "step", "update", "get_scale")


def install(job: Job, probe: Probe) -> None:
    scalers: Registry[int] = Registry()

    def handler(method: str) -> Handler:
        def on_call(invocation: Invocation) -> Handling:
            scaler = invocation.args[0]
            if not safe_inspect.attributes(scaler).get("_enabled"):
                return
            scaler_id = scalers.get(scaler) or scalers.add(scaler, job.ledger.new_id())
            optimizer = (
                invocation.argument(1, "optimizer") if method in ("unscale_", "step") else None
            )
            if not safe_inspect.is_a(optimizer, torch.optim.Optimizer):
                optimizer = None
            known = job.census.optimizer(optimizer) if optimizer is not None else None
            stack = job.here()
            place = (stack, id(optimizer))
            if optimizer is not None:
                job.gradients.look(job.census.held_by(optimizer), place, by_call=False)
            invocation.begin(events.ScalerCall(stack, scaler_id, method, known.id if known else 0))
            updates = job.steps.updates
            yield
            if invocation.error is not None:
                return
            if method == "scale" and safe_inspect.is_a(scaler._scale, torch.Tensor):
                job.readings.scalar(events.LOSS_SCALE, scaler._scale)
            if optimizer is not None:
                parameters = job.census.held_by(optimizer)
                job.gradients.look(parameters, place, by_call=True, accumulating=True)
            if known is not None and method == "step" and job.steps.updates == updates:
                job.steps.note_update(job.census.innermost(known))  # skipped, on overflow

        return on_call

    probe.patch_family(torch.amp.GradScaler, {method: handler(method) for method in _METHODS})
