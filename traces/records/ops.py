"""The events of an op window: a short stretch in which every dispatcher op is recorded.

Tensor and storage ids, and op indexes, count from 0 in each window. Ledger events go on as usual
between a window's ops.
"""

from typing import Any, Final, NamedTuple

from .kinds import kind

# How an input stood to autograd when an op read it.
NO_GRAD: Final = 0
HAS_HISTORY: Final = 1
LEAF: Final = 2


@kind(96)
class WindowOpen(NamedTuple):
    """A window opens. Unless it is `full`, it leaves out backward passes and data loading."""

    reason: str
    full: bool


@kind(97)
class WindowClose(NamedTuple):
    """The window closes."""

    reason: str


@kind(98)
class Tensor(NamedTuple):
    """A tensor, before its first use. `storage` is None for wrappers and sparse layouts."""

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
    """An op is about to run, in the module with this path.

    An argument is a plain value or a tagged tuple: `("tensor", id)`, `("list", *arguments)`,
    `("complex", real, imaginary)`, `("torch", name)` for a dtype, layout or memory format,
    `("device", name)`, or `("opaque", type name)`. `inputs` lists every tensor among them with how
    it stood to autograd, and `writes` those that the op changes in place.
    """

    stack: int
    operator: int
    module: str
    grad_enabled: bool
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    inputs: tuple[tuple[int, int], ...]
    writes: tuple[int, ...]


@kind(100)
class OpResult(NamedTuple):
    """The op returned these tensors, or this number if it read out a value with a graph."""

    outputs: tuple[int, ...]
    value: float | None = None


@kind(101)
class OpFailure(NamedTuple):
    """The op raised the `Failure` with this id."""

    failure: int


@kind(102)
class Free(NamedTuple):
    """These storages were freed."""

    storages: tuple[int, ...]


@kind(103)
class Roots(NamedTuple):
    """The tensors that the open backward starts from, with how they stand to autograd."""

    tensors: tuple[tuple[int, int], ...]


@kind(104)
class GradientTensors(NamedTuple):
    """Parameters and their gradients' tensors, as the window opens and as a backward ends."""

    gradients: tuple[tuple[int, int], ...]
