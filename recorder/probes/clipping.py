"""Gradient clipping, by norm and by value."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad

from ...traces import events
from . import objects
from .hooks import Handler, Handling, Invocation, Probe
from .job import Job


def install(job: Job, probe: Probe) -> None:
    def handler(limit_name: str, by_value: bool) -> Handler:
        def on_clip(invocation: Invocation) -> Handling:
            limit = invocation.argument(1, limit_name)
            tensors = _tensors(invocation)
            known = [(job.census.parameter_id(tensor), tensor) for tensor in tensors]
            parameters = [(p, tensor) for p, tensor in known if p is not None]
            if not job.gradients.any_present(p for p, _ in parameters) or job.backward_passes:
                job.gradients.look(parameters, by_call=False)  # they may have been filled by hand
            invocation.begin(
                events.Clip(
                    job.here(),
                    job.ledger.parameter_set(p for p, _ in parameters),
                    len(tensors),
                    float(limit) if objects.is_a(limit, numbers.Real) else float("nan"),
                    by_value,
                )
            )
            if not by_value and objects.is_a(
                norm := invocation.argument(2, "total_norm"), torch.Tensor
            ):
                job.readings.scalar(events.GRADIENT_NORM, norm)
            yield
            job.gradients.look(parameters, by_call=True, accumulating=True)

        return on_clip

    # `clip_grad_norm_` looks this helper up on every call, so it is seen however it was imported.
    by_norm = clip_grad._clip_grads_with_norm_
    probe.patch(clip_grad, "_clip_grads_with_norm_", handler("max_norm", by_value=False))
    if getattr(torch.nn.utils, "clip_grads_with_norm_", None) is by_norm:
        torch.nn.utils.clip_grads_with_norm_ = clip_grad._clip_grads_with_norm_
    probe.patch(clip_grad, "clip_grad_value_", handler("clip_value", by_value=True), torch.nn.utils)


def _tensors(invocation: Invocation) -> list[torch.Tensor]:
    """The tensors to be clipped. An iterator is used up, so the call gets one just like it."""
    given = invocation.argument(0, "parameters")
    if objects.is_a(given, torch.Tensor):
        return [given]
    items: list[Any] = []
    try:
        items.extend(given)
        replacement: Iterator[Any] = iter(items)
    except Exception as error:
        replacement = itertools.chain(items, _raising(error))
    if isinstance(given, Iterator):
        if invocation.args:
            invocation.args = (replacement, *invocation.args[1:])
        else:
            invocation.kwargs = {**invocation.kwargs, "parameters": replacement}
    return [item for item in items if objects.is_a(item, torch.Tensor)]


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
