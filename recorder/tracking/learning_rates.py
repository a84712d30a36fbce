"""Records learning rates when they change, by a scheduler or by hand."""

import numbers
from typing import Any

import torch

from ...traces.records.events import LearningRates
from ..core.event_writer import Ledger
from . import safe_inspect

_MAX_OPTIMIZERS = 4096


class RateWatch:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rates: dict[int, tuple[float | None, ...]] = {}

    def forget(self) -> None:
        self._rates.clear()

    def look(self, optimizer: Any, optimizer_id: int) -> None:
        rates: tuple[float | None, ...] = ()
        for group in getattr(optimizer, "param_groups", None) or ():
            rate = group.get("lr")
            rates += (rate if type(rate) is float else _rate(rate),)
        if rates != self._rates.get(optimizer_id):
            if len(self._rates) >= _MAX_OPTIMIZERS:
                self.forget()
            self._rates[optimizer_id] = rates
            self._ledger.emit(LearningRates(optimizer_id, rates))


def _rate(value: Any) -> float | None:
    """None for a rate that lives on a device, since reading that would wait."""
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0:
        with torch._C._DisableTorchDispatch():
            value = value.tolist()
    return float(value) if safe_inspect.is_a(value, numbers.Real) else None
