"""Op-window events describe an op window: a short period in which every dispatcher op is recorded.

Tensor ids, storage ids and op indexes count from 0 in each window. The ordinary events continue
between a window's ops. A tensor's autograd state is 0 if it does not require a gradient, 1 if it
has a `grad_fn`, and 2 if it is a leaf that requires a gradient.
"""

from typing import Any, Final, NamedTuple

from .kinds import kind

# The autograd state of a tensor at the time when an op reads it.
NO_GRAD: Final = 0
HAS_HISTORY: Final = 1
LEAF: Final = 2


@kind(96)
class WindowOpen(NamedTuple):
    """An op window opens. Unless it is `full`, it omits backward passes and data loading.

    `shows_waits` means that it has `Wait` events.
    """

    reason: str
    full: bool
    shows_waits: bool = False


@kind(97)
class WindowClose(NamedTuple):
    """The op window closes."""

    reason: str


@kind(98)
class Tensor(NamedTuple):
    """A tensor's metadata, written before the first op that uses it.

    `storage` is None for wrapper subclasses and sparse layouts. `parameter` is its id if it is a
    parameter.
    """

    id: int
    storage: int | None
    storage_size: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: str
    device: str
    type_name: str = "Tensor"
    parameter: int | None = None


@kind(99)
class Op(NamedTuple):
    """An op is about to run. `module` is the path of the module that calls it.

    That is the innermost with parameters or children. `layer` is the path of one without, if the
    op runs in such a module inside it.

    An argument is a plain value or a tagged tuple: `("tensor", id)`, `("list", *arguments)`,
    `("complex", real, imaginary)`, `("torch", name)` for a dtype, layout or memory format,
    `("device", name)`, or `("opaque", type name)`. `inputs` pairs each tensor argument with its
    autograd state, and `writes` lists the tensors that the op modifies in place.

    An `inferred` op was not seen to run. It is an `alias`, `detach` or `clone` that must have made
    a tensor which the recorder found later, and `stack` is where that tensor was found.
    """

    stack: int
    operator: int
    module: str
    grad_enabled: bool
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    inputs: tuple[tuple[int, int], ...]
    writes: tuple[int, ...]
    inferred: bool = False
    layer: str = ""


@kind(100)
class OpResult(NamedTuple):
    """The preceding op returned the tensors in `outputs`.

    `value` is set if the op read a number out of a tensor that has a graph, as `item()` does.
    """

    outputs: tuple[int, ...]
    value: float | None = None


@kind(101)
class OpFailure(NamedTuple):
    """The preceding op raised the `Failure` with this id."""

    failure: int


@kind(102)
class Free(NamedTuple):
    """These storages were freed."""

    storages: tuple[int, ...]


@kind(103)
class Roots(NamedTuple):
    """The tensors that the current backward pass starts from, each with its autograd state."""

    tensors: tuple[tuple[int, int], ...]


@kind(104)
class GradientTensors(NamedTuple):
    """Pairs of a parameter id and the tensor id of its gradient.

    It is written when the window opens and when a backward pass ends.
    """

    gradients: tuple[tuple[int, int], ...]


@kind(105)
class Wait(NamedTuple):
    """The job waited for a device, or waited for or asked about some collective's handle."""
