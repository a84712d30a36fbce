"""An op window as storages that come and go. Time is counted in ticks, one for each event."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import ops
from ..state.definitions import Stack

Shape = tuple[int, ...]


class Category(enum.Enum):
    PARAMETERS = "parameters"  # buffers too
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    BACKWARD = "backward temporaries"
    OPTIMIZER = "optimizer temporaries"
    SCRATCH = "convolution scratch (estimated)"
    INPUTS = "inputs"
    OTHER = "other"


# These never grow with the batch.
MODEL_STATE = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER_STATE)


@dataclass(eq=False, slots=True)
class Block:
    """A storage, for as long as it keeps one size. `made` means that a recorded op returned it."""

    storage: int | None
    size: int
    device: str
    shape: Shape
    category: Category
    born: int = 0
    died: int | None = None
    made: bool = False
    module: str = ""
    stack: Stack = ()
    parameter: int | None = None  # that it is, or belongs to

    def is_alive(self, tick: int) -> bool:
        return self.born <= tick and (self.died is None or tick < self.died)


@dataclass(eq=False, slots=True)
class Operation:
    """`name` is bare, as in `addmm`. `forward` counts the window's forwards from 1, or is 0."""

    name: str
    event: ops.Op
    stack: Stack
    step: int
    phase: str
    forward: int
    tick: int  # at which its outputs exist
    inputs: list[ops.Tensor]
    outputs: list[ops.Tensor] = field(default_factory=list)

    def argument(self, position: int, default: Any = None) -> Any:
        arguments = self.event.arguments
        return arguments[position] if -len(arguments) <= position < len(arguments) else default

    def items(self, position: int) -> tuple[Any, ...]:
        """Of the argument there, if it is a list."""
        argument = self.argument(position)
        return argument[1:] if type(argument) is tuple and argument[:1] == ("list",) else ()


class Stage(NamedTuple):
    """From this tick on, the job was in this phase of this step."""

    tick: int
    step: int
    phase: str


@dataclass(eq=False)
class Lifetimes:
    full: bool
    ticks: int = 0
    blocks: list[Block] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    input_shapes: set[Shape] = field(default_factory=set)  # that any forward so far was given
    loader_batch_size: int | None = None
    has_inventory: bool = False
    has_wrappers: bool = False  # tensors whose storage cannot be seen
    has_backward: bool = False
    compiled: bool = False  # whether the job had run compiled code by its end
    updates: int = 0
    failed: bool = False  # whether an op raised
    closed_by: str = ""
