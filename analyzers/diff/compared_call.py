"""The data types in which two runs are compared."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from ...replayer.state.calls import Location
from ...traces.records import events


class DifferenceKind(enum.Enum):
    """The respect in which two runs diverge."""

    RANKS = "ranks"
    CALLS = "call order"
    SETTING = "setting"
    PARAMETERS = "parameters"
    DATA = "data"
    SHAPES = "shapes"
    LEARNING_RATE = "learning rate"
    LOSS = "loss"
    GRADIENTS = "gradients"
    WEIGHTS = "weights"
    ENDING = "ending"


class MeasurementKey(NamedTuple):
    """Identifies a measured value. `part` tells apart several of one name, such as weights."""

    kind: DifferenceKind
    name: str
    part: object = None


class Digest(NamedTuple):
    """A hash of some values, which can only be compared for equality."""

    value: int


@dataclass(eq=False, slots=True)
class ComparedCall:
    """A call, mode change, optimizer construction or process ending, with its measurements.

    Two calls match if their `key`s are equal. `measurements` holds the values recorded from this
    call up to the next, each with its location. A measurement is compared only if both runs have
    it.
    """

    key: tuple[object, ...]
    label: str
    at: Location
    kind: DifferenceKind = DifferenceKind.CALLS
    target: str = ""  # which of several models or optimizers it acts on
    measurements: dict[MeasurementKey, tuple[object, Location]] = field(default_factory=dict)
    rng_state: events.RandomState | None = None  # if it was sampled here
