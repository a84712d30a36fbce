"""Records gradient clipping, by norm and by value."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad

from ....traces.records import events
from ...torch_compat import CLIP_WITH_NORM
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.parameters import Parameters
from ...tracking.patching import Handler, Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine


class _RoutineClip(Routine):
    """Clipping by norm, with the arguments from `clip_grad_norm_`: a list, limit and norm."""

    def __init__(self, call: events.Clip, job: Job, parameters: list[int]) -> None:
        super().__init__(call)
        self._job, self._parameters = job, parameters

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        job = self._job
        if len(args) < 3 or type(args[0]) is not list or type(args[1]) not in (float, int):
            return False
        return (
            args[1] == self.call.limit
            and issubclass(type(args[2]), torch.Tensor)
            and len(args[0]) == self.call.tensors
            and job.models.known_among(args[0]).ids == self._parameters
            and job.gradients.any_present(self._parameters)
        )

    def begin(self, args: Arguments, kwargs: Keywords) -> None:
        self._job.tensor_reader.scalar(events.GRADIENT_NORM, args[2])

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        parameters = Parameters(self._parameters, [args[0]])
        self._job.gradients.scan(parameters, self.call.stack, True, True)


def install(job: Job, probe: Probe) -> None:
    def handler(limit_name: str, by_value: bool) -> Handler:
        def on_clip(invocation: Invocation) -> Handling:
            limit = invocation.argument(1, limit_name)
            tensors, stack = _tensors(invocation), job.current_stack()
            parameters = job.models.known_among(tensors)
            if not job.gradients.any_present(parameters.ids) or job.backward_passes:
                job.gradients.scan(parameters, stack, by_call=False)  # perhaps filled by hand
            invocation.begin(
                call := events.Clip(
                    stack,
                    job.writer.parameter_set(parameters.ids),
                    len(tensors),
                    float(limit) if safe_inspect.is_a(limit, numbers.Real) else float("nan"),
                    by_value,
                )
            )
            if not by_value and len(parameters.ids) == len(tensors):
                invocation.routine = _RoutineClip(call, job, parameters.ids)
            if not by_value and safe_inspect.is_a(
                norm := invocation.argument(2, "total_norm"), torch.Tensor
            ):
                job.tensor_reader.scalar(events.GRADIENT_NORM, norm)
            yield
            job.gradients.scan(parameters, stack, by_call=True, accumulating=True)

        return on_clip

    # `clip_grad_norm_` looks this helper up on every call, so it is seen however it was imported.
    by_norm = getattr(*CLIP_WITH_NORM)
    probe.patch(*CLIP_WITH_NORM, handler("max_norm", by_value=False))
    if getattr(torch.nn.utils, "clip_grads_with_norm_", None) is by_norm:
        torch.nn.utils.clip_grads_with_norm_ = getattr(*CLIP_WITH_NORM)
    probe.patch(clip_grad, "clip_grad_value_", handler("clip_value", by_value=True), torch.nn.utils)


def _tensors(invocation: Invocation) -> list[torch.Tensor]:
    """Return the tensors to be clipped.

    Reading a generator exhausts it, so the call gets a replacement that yields the same items, and
    raises the same exception if there was one.
    """
    given = invocation.argument(0, "parameters")
    if safe_inspect.is_a(given, torch.Tensor):
        return [given]
    items: list[Any] = []
    try:
        items.extend(given)
        replacement: Iterator[Any] = iter(items)
    except Exception as error:
        replacement = itertools.chain(items, _raising(error))
    if type(given) not in (list, tuple):
        if invocation.args:
            invocation.args = (replacement, *invocation.args[1:])
        else:
            invocation.kwargs = {**invocation.kwargs, "parameters": replacement}
    if all(issubclass(cls, torch.Tensor) for cls in set(map(type, items))):
        return items
    return [item for item in items if safe_inspect.is_a(item, torch.Tensor)]


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
