"""Plans: what the core does for one call of a patched function.

A probe describes a call once, in Python, and the result is a `Plan`. The core caches it, and runs
it for every later call from the same stack whose guards hold. A plan is data, so running it needs
no Python code. It outlives the job's tensors, modules and optimizers, and so must hold none of
them.

`native/plans.c` reads these tuples by position.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ...traces.format.codec import Encoder
from ...traces.records.kinds import NUMBERS
from ...traces.spikes import Band

NO_ARGUMENT = -1


# An attribute's name, an index, or a function of one value.
Step = str | int | Callable[..., Any]


class Reader(NamedTuple):
    """Reads a value by passing an argument of the call through `steps`, in order.

    With `NO_ARGUMENT`, the first step is called with nothing. An argument that was not passed is
    None. Functions should be written in C, as those of `operator` are.
    """

    position: int
    name: str
    steps: tuple[Step, ...]

    def then(self, *steps: Step) -> "Reader":
        return Reader(self.position, self.name, self.steps + steps)


def argument(position: int, name: str = "") -> Reader:
    """Return a reader for an argument, whether it is passed by position or by name."""
    return Reader(position, name, ())


def result_of(function: Callable[[], Any]) -> Reader:
    return Reader(NO_ARGUMENT, "", (function,))


@functools.lru_cache(256)
def row_start(kind: type, *fields: Any) -> bytes:
    """Encode the row of an untimed event up to its last field, which the core adds."""
    return Encoder().pack((NUMBERS[kind], 0, *fields, None))[:-1]


class Guard(NamedTuple):
    """Holds if the reader gives a value of the same type as `expected`, and equal to it."""

    reader: Reader
    expected: Any


class ParameterList(NamedTuple):
    """Some parameters, which are reached through `reader` so that no reference to them is held.

    The reader gives a list of tensors, or an optimizer's `param_groups`. `addresses` is what
    `Core.addresses` returned for it, and `ids` has a 32-bit parameter id for each address, or -1. A
    tensor that is no longer at its address is skipped.
    """

    reader: Reader
    addresses: bytes
    ids: bytes


class ScanGradients(NamedTuple):
    """Reads every `.grad` in `lists`, and writes a `Gradients` event if any has changed.

    A gradient has changed if its address or its version has. `by_call` goes into the event.
    `accumulating` means that a write keeps what the gradient held, as a backward pass does.
    `if_none` is called if none of the parameters has a gradient.
    """

    lists: tuple[ParameterList, ...]
    by_call: bool
    accumulating: bool = False
    if_none: Callable[[Any], Any] | None = None


class MarkUsed(NamedTuple):
    """Notes that an optimizer step has used the gradients of these parameters."""

    ids: bytes


class ReadScalar(NamedTuple):
    """Writes a row that ends in a scalar's value, if that is a finite float32 on the host.

    Any other tensor is passed to `fallback`, and so is a value that `band` does not admit.
    """

    reader: Reader
    row_start: bytes
    fallback: Callable[[Any], Any]
    band: Band | None = None


class ReadRates(NamedTuple):
    """Writes a row that ends in an optimizer's learning rates, if they have changed.

    The reader gives its `param_groups`. A rate that is not a float goes through `convert`.
    """

    reader: Reader
    row_start: bytes
    convert: Callable[[Any], float | None]


class WriteIfChanged(NamedTuple):
    """Writes a row that ends in `value`, unless the last one with this start did too."""

    row_start: bytes
    value: Any


class MarkSequence(NamedTuple):
    """Stores autograd's next sequence number, `stack` and the current step.

    `marks` is a view of an array of 64-bit integers: the number of marks so far, and then a ring of
    such triples.
    """

    marks: memoryview
    stack: int


class CountUpdate(NamedTuple):
    """Counts an update by an optimizer. One by the primary optimizer ends the step.

    Another optimizer becomes primary with its `handover`th update since the primary's last. With
    `unless_nested`, nothing is counted if a call inside this one has counted an update.
    """

    optimizer: int
    handover: int
    unless_nested: bool = False


class IfStepIsLong(NamedTuple):
    """Calls `callback` if neither a step has ended nor this has fired in the last `ticks`."""

    ticks: int
    callback: Callable[[Any], Any]


class Evaluate(NamedTuple):
    """Runs a reader for the effect of its last step, such as an `append`. It may raise."""

    reader: Reader


NATIVE_ACTIONS = (
    ScanGradients,
    MarkUsed,
    ReadScalar,
    ReadRates,
    WriteIfChanged,
    MarkSequence,
    CountUpdate,
    IfStepIsLong,
    Evaluate,
)

# Any other action is a Python function, which is called with the `Call`.
Action = (
    ScanGradients
    | MarkUsed
    | ReadScalar
    | ReadRates
    | WriteIfChanged
    | MarkSequence
    | CountUpdate
    | IfStepIsLong
    | Evaluate
    | Callable[[Any], Any]
)


class Flags(enum.IntFlag):
    NONE = 0
    # Until this call ends, the thread's calls of the same function are not recorded.
    IGNORES_NESTED = 1
    # The call counts in `Core.backward_passes`.
    BACKWARD = 2
    # A training step ends when the outermost such call does, if it made an update.
    STEP = 4
    # The call becomes `Core.previous`.
    TRANSITION = 8
    # `Core.on_close` is called after it.
    INSPECTED = 16


class Plan(NamedTuple):
    """A call's event, and the actions around it. With no event, only the actions run.

    `before` runs before the event is written, and `begun` after it. Then comes the patched
    function, then `returned` or `raised`, and then the `Return` or `Raise` event. The planner fills
    in the last three fields: the encoded event, the guards, and the object whose method this is.
    """

    event: Any = None
    before: tuple[Action, ...] = ()
    begun: tuple[Action, ...] = ()
    returned: tuple[Action, ...] = ()
    raised: tuple[Action, ...] = ()
    flags: int = Flags.NONE
    row: bytes | None = None
    guards: tuple[Guard, ...] = ()
    receiver: "weakref.ref[Any] | None" = None

    @property
    def source(self) -> "Plan":
        """The plan that `Core.compile` was given. In the Python core, that is its result too."""
        return self
