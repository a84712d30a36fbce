"""The unit in which two runs are compared."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from ...replayer.state.calls import Location


class DifferenceKind(enum.Enum):
    """In what two runs part ways."""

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


class Subject(NamedTuple):
    """What was read. Where several things are read at once, each is a `part`."""

    kind: DifferenceKind
    name: str
    part: object = None


class Digest(NamedTuple):
    value: int


@dataclass(eq=False, slots=True)
class ComparedCall:
    """A call, a change of mode, a new optimizer or an ending, and what was read up to the next.

    Acts are the same if their `key`s are. A reading counts only if both runs took it.
    """

    key: tuple[object, ...]
    what: str
    at: Location
    kind: DifferenceKind = DifferenceKind.CALLS
    target: str = ""  # which of several models or optimizers it acts on
    readings: dict[Subject, tuple[object, Location]] = field(default_factory=dict)
    generator: int | None = None  # a digest of torch's
