"""Records gradient clipping, by norm and by value."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad

from ....traces.records import events
from ...core.guard import Recorder
from ...core.interrupts import is_the_jobs
from ...core.plans import Plan, Reader, ScanGradients, argument, result_of
from ...core.python_core import Call
from ...torch_compat import CLIP_WITH_NORM
from ...tracking import safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Description, given
from ...tracking.tensor_reader import TensorReader

_PARAMETERS = argument(0, "parameters")


def install(
    probe: Probe, recorder: Recorder, models: ModelRegistry, tensor_reader: TensorReader
) -> None:
    def describe(description: Description, limit_name: str, by_value: bool) -> Plan:
        reader = _tensors_reader(description)
        parameters = models.list_at(reader, description.read(reader.then(recorder.core.addresses)))
        ids = [parameter for parameter in memoryview(parameters.ids).cast("i") if parameter >= 0]
        models.claims.claim(ids)
        limit = description.read(argument(1, limit_name))
        call = events.Clip(
            description.stack,
            recorder.writer.parameter_set(ids),
            sum(safe_inspect.is_a(t, torch.Tensor) for t in description.call.read(reader)),
            float(limit) if safe_inspect.is_a(limit, numbers.Real) else math.nan,
            by_value,
        )
        norm = tensor_reader.read_scalar(
            argument(2, "total_norm"), events.GRADIENT_NORM, call.stack
        )
        scan = (ScanGradients((parameters,), by_call=True, accumulating=True),)
        return Plan(
            call,
            before=(ScanGradients((parameters,), by_call=False),),
            begun=() if by_value else norm,
            returned=scan,
            raised=scan,
        )

    patch = functools.partial(probe.patch, cached=True, replaces_arguments=True)
    # `clip_grad_norm_` looks this helper up on every call, so it is seen however it was imported.
    by_norm = getattr(*CLIP_WITH_NORM)
    patch(*CLIP_WITH_NORM, lambda d: describe(d, "max_norm", False))
    if getattr(torch.nn.utils, "clip_grads_with_norm_", None) is by_norm:
        probe.set(torch.nn.utils, "clip_grads_with_norm_", getattr(*CLIP_WITH_NORM))
    patch(clip_grad, "clip_grad_value_", lambda d: describe(d, "clip_value", True), torch.nn.utils)


def _tensors_reader(description: Description) -> Reader:
    """Return a reader that gives the tensors to be clipped, as a list or a tuple."""
    value = given(description.call, 0, "parameters")
    if type(value) in (list, tuple):
        return _PARAMETERS
    description.is_cacheable = False
    tensors = (
        [value] if safe_inspect.is_a(value, torch.Tensor) else _listed(description.call, value)
    )
    return result_of(tensors.copy)


def _listed(call: Call, iterable: Any) -> list[Any]:
    """Return the items of the call's first argument.

    Reading a generator exhausts it, so the call gets a replacement that yields the same items, and
    raises the same exception if there was one.
    """
    items: list[Any] = []
    try:
        items.extend(iterable)
        replacement: Iterator[Any] = iter(items)
    except Exception as error:
        if is_the_jobs(error):
            raise
        replacement = itertools.chain(items, _raising(error))
    if call.args:
        call.args = (replacement, *call.args[1:])
    else:
        call.kwargs["parameters"] = replacement  # the wrapper's own dictionary
    return items


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
