"""Records learning rates when they change, by a scheduler or by hand."""

import numbers
from typing import Any

import torch

from ...traces.records.events import LearningRates
from ..core.event_writer import EventWriter
from ..torch_compat import no_dispatch
from . import safe_inspect

_MAX_OPTIMIZERS = 4096


class LearningRateTracker:
    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._rates: dict[int, tuple[float | None, ...]] = {}

    def reset(self) -> None:
        self._rates.clear()

    def scan(self, optimizer: Any, optimizer_id: int) -> None:
        """Record the learning rate of each parameter group, if any has changed."""
        rates: tuple[float | None, ...] = ()
        for group in getattr(optimizer, "param_groups", None) or ():
            rate = group.get("lr")
            rates += (rate if type(rate) is float else _host_value(rate),)
        if rates != self._rates.get(optimizer_id):
            if len(self._rates) >= _MAX_OPTIMIZERS:
                self.reset()
            self._rates[optimizer_id] = rates
            self._writer.emit(LearningRates(optimizer_id, rates))


def _host_value(value: Any) -> float | None:
    """Return a learning rate as a float, or None if it is on a device, where a read waits."""
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0:
        with no_dispatch():
            value = value.tolist()
    return float(value) if safe_inspect.is_a(value, numbers.Real) else None
