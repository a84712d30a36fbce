"""Records learning rates when they change, by a scheduler or by hand."""

import functools
import numbers
from typing import Any

import torch

from ...traces.records.events import LEARNING_RATES, LearningRates
from ..core.guard import Recorder
from ..core.plans import Action, Reader, ReadRates, row_start
from ..core.python_core import Call
from ..torch_compat import no_dispatch
from . import safe_inspect
from .patching import Probe
from .tensor_reader import TensorReader


class RateReader:
    """Capturable and compiled optimizers keep their rates on a device, where they are read late."""

    def __init__(self, recorder: Recorder, tensor_reader: TensorReader) -> None:
        self._recorder = recorder
        self._tensor_reader = tensor_reader

    def action(self, probe: Probe, call: Call, param_groups: Reader, optimizer: int) -> Action:
        """Return the action that records each parameter group's rate, if any has changed."""
        # This needs no guard: the core records a rate that has since moved to a device as unknown.
        if any(map(_is_on_device, _rates(call, param_groups))):
            return functools.partial(self._read_late, param_groups, optimizer)
        start = row_start(LearningRates, optimizer)
        return ReadRates(param_groups, start, probe.callback(host_value))

    def _read_late(self, param_groups: Reader, optimizer: int, call: Call) -> None:
        rates = _rates(call, param_groups)
        on_device = {n: rate for n, rate in enumerate(rates) if _is_on_device(rate)}
        known = list(map(host_value, rates))
        positions = list(on_device)  # the job's tensors must not be kept

        def make_events(ticket: int, parts: list[list[float]]) -> list[LearningRates]:
            read = {n: float(value) for n, (value,) in zip(positions, parts, strict=False)}
            return [
                LearningRates(optimizer, tuple(map(read.get, range(len(known)), known)), ticket)
            ]

        self._recorder.core.last_values.pop(row_start(LearningRates, optimizer), None)
        if not self._tensor_reader.numbers(LEARNING_RATES, list(on_device.values()), make_events):
            self._recorder.writer.unseen(LEARNING_RATES, "a learning rate on a device was not read")
            self._recorder.writer.emit(make_events(0, [])[0])


def _rates(call: Call, param_groups: Reader) -> list[Any]:
    groups = call.read(param_groups) or ()
    return [dict.get(group, "lr") if safe_inspect.is_a(group, dict) else None for group in groups]


def _is_on_device(rate: Any) -> bool:
    return type(rate) is torch.Tensor and not rate.is_cpu


def host_value(value: Any) -> float | None:
    """Return a learning rate as a float, or None if it is on a device, where a read waits."""
    if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
        with no_dispatch():
            value = value.detach().reshape(()).tolist()
    return float(value) if safe_inspect.is_a(value, numbers.Real) else None
