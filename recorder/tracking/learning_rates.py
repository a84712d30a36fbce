"""Records learning rates when they change, by a scheduler or by hand."""

import numbers
from typing import Any

import torch

from ...traces.records.events import LearningRates
from ..core.plans import Reader, ReadRates, row_start
from ..torch_compat import no_dispatch
from . import safe_inspect
from .patching import Probe


def read_rates(probe: Probe, param_groups: Reader, optimizer_id: int) -> ReadRates:
    """Return the action that records each parameter group's rate, if any has changed."""
    return ReadRates(
        param_groups, row_start(LearningRates, optimizer_id), probe.callback(_host_value)
    )


def _host_value(value: Any) -> float | None:
    """Return a learning rate as a float, or None if it is on a device, where a read waits."""
    if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0:
        with no_dispatch():
            value = value.tolist()
    return float(value) if safe_inspect.is_a(value, numbers.Real) else None
