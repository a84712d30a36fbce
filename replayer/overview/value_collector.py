"""Gathers the losses, rates, memory and weight digests of one process, as an observer."""

import enum
import math
import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ...traces.records import definitions, events
from ...traces.records.definitions import Site
from ...traces.records.kinds import Record
from ..engine.observer import Observer
from ..state.training_state import State
from .curves import Curve
from .step_collector import StepCollector

# One chart cannot tell more losses, or more parameter groups, apart.
MAX_SERIES = 4
_MAX_DIGESTS = 256


class Quantity(enum.Enum):
    """A value that is charted against the step."""

    LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()
    LEARNING_RATE = enum.auto()
    DEVICE_MEMORY = enum.auto()
    HOST_MEMORY = enum.auto()


class Group(NamedTuple):
    """An optimizer's parameter group."""

    optimizer: int
    type_name: str
    number: int


# The user's frames of the call that a loss or a norm is of, innermost first.
Source = tuple[Site, ...]


class ValueCollector(Observer):
    """`curve` gives the curve of a quantity and a `Group`, a `Source` or None, if there is room.

    `digests` has a hash of the weights that all ranks sample at a step, for some of those steps.
    """

    event_types = (events.Scalar, events.LearningRates, events.HostMemory, events.DeviceMemory)

    def __init__(
        self,
        state: State,
        steps: StepCollector,
        curve: Callable[[Quantity, Hashable], Curve | None],
    ) -> None:
        self.digests: dict[int, int] = {}
        self._state, self._steps, self._new_curve = state, steps, curve
        self._curves: dict[tuple[Quantity, Hashable], Curve | None] = {}
        self._rates: dict[Curve, float] = {}
        self._loss_scale = 1.0  # applies to the next loss only
        self._digest_stride = 1

    def on_event(self, event: Record) -> None:
        if type(event) is events.Scalar:
            self._on_scalar(event)
        elif type(event) is events.LearningRates:
            for number, rate in enumerate(event.rates[:MAX_SERIES]):
                curve = self._curve(Quantity.LEARNING_RATE, (event.optimizer, number))
                if curve is not None and rate is not None:
                    self._rates[curve] = rate
        elif type(event) is events.HostMemory:
            self._add(Quantity.HOST_MEMORY, None, event.resident)
        elif (device := self._state.memory.fullest_device) is not None:
            self._add(Quantity.DEVICE_MEMORY, None, device.allocated)

    def on_step_end(self, step: int) -> None:
        for curve, rate in self._rates.items():
            curve.add(step, rate)

    def on_values(self, values: events.Values) -> None:
        step = self._state.step
        if values.subject != events.WEIGHTS or not events.is_scheduled(step):
            return
        if not step % self._digest_stride:
            self.digests.setdefault(step, zlib.crc32(repr(values.digests).encode()))
        while len(self.digests) > _MAX_DIGESTS:
            self._digest_stride *= 2
            self.digests = {s: d for s, d in self.digests.items() if not s % self._digest_stride}

    def _on_scalar(self, scalar: events.Scalar) -> None:
        call = self._state.calls.innermost
        stack = call.event.stack if call else 0
        if scalar.subject == events.LOSS:
            self._add(Quantity.LOSS, stack, scalar.value / self._loss_scale)
            self._loss_scale = 1.0
        elif scalar.subject == events.GRADIENT_NORM:
            self._add(Quantity.GRADIENT_NORM, stack, scalar.value)
        elif scalar.subject == events.LOSS_SCALE and 0 < scalar.value < math.inf:
            self._loss_scale = scalar.value

    def _add(self, quantity: Quantity, stack: int | None, value: float) -> None:
        if (curve := self._curve(quantity, stack)) is not None:
            curve.add(self._steps.step, value)

    def _curve(self, quantity: Quantity, key: int | tuple[int, int] | None) -> Curve | None:
        if (quantity, key) not in self._curves:
            self._curves[quantity, key] = self._new_curve(quantity, self._series(key))
        return self._curves[quantity, key]

    def _series(self, key: int | tuple[int, int] | None) -> Group | Source | None:
        """Name a series alike on all ranks."""
        table = self._state.definitions
        if isinstance(key, tuple):
            return Group(key[0], table.class_name(definitions.Optimizer, key[0]), key[1])
        if key is None:
            return None
        return tuple(site._replace(id=0) for site in table.stack(key) if not site.installed)
