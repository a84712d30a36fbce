"""An op window as the lifetimes of its storages. Time is counted in ticks, one for each event."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...traces.records import ops
from ..state.definitions import Stack

Shape = tuple[int, ...]


class Category(enum.Enum):
    """What a storage is used for. The values appear in the text and JSON reports."""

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
    """A storage, for as long as it keeps one size.

    `allocated_at` and `freed_at` are ticks. `from_op` means that a recorded op returned the
    storage.
    """

    storage: int | None
    size: int
    device: str
    shape: Shape
    category: Category
    allocated_at: int = 0
    freed_at: int | None = None
    from_op: bool = False
    module: str = ""
    stack: Stack = ()
    parameter: int | None = None  # the parameter that it is, or whose gradient or state it is

    def is_alive(self, tick: int) -> bool:
        return self.allocated_at <= tick and (self.freed_at is None or tick < self.freed_at)


@dataclass(eq=False, slots=True)
class Operation:
    """One op in the window.

    `name` has no namespace or overload, as in `addmm`. `forward` numbers the window's forwards from
    1, and is 0 outside any.
    """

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
        """Return the items of the argument at this position, or nothing if it is not a list."""
        argument = self.argument(position)
        return argument[1:] if type(argument) is tuple and argument[:1] == ("list",) else ()


class Stage(NamedTuple):
    """From this tick on, the job was in this phase of this step."""

    tick: int
    step: int
    phase: str


@dataclass(eq=False)
class Lifetimes:
    """The storages and ops of one window, and the facts that say how complete they are."""

    full: bool
    ticks: int = 0
    blocks: list[Block] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    input_shapes: set[Shape] = field(default_factory=set)  # of all forwards' inputs so far
    loader_batch_size: int | None = None
    has_inventory: bool = False  # whether storages that no op touched are listed too
    has_wrappers: bool = False  # tensors whose storage cannot be seen
    has_backward: bool = False
    compiled: bool = False  # whether the job had run compiled code by its end
    updates: int = 0
    failed: bool = False  # whether an op raised
    closed_by: str = ""
