"""Memory: how much is used, by what, and what keeps it."""

from typing import Final, NamedTuple

from ..kinds import kind

# What a `Held` storage is for, if that is known.
WEIGHT: Final = "weight"  # a parameter or a buffer
STATE: Final = "state"  # an optimizer's


@kind(43)
class HostMemory(NamedTuple):
    """The process's resident bytes, now and at most."""

    resident: int
    peak: int = 0


@kind(44)
class DeviceMemory(NamedTuple):
    """The CUDA allocator's counters for one device, in bytes. `peak` is the job's own."""

    device: int
    allocated: int
    reserved: int
    peak: int
    retries: int
    out_of_memory: int
    capacity: int = 0


@kind(135)
class MemoryUse(NamedTuple):
    """The bytes that parameters, their gradients and optimizer state take on a kind of device."""

    device: str
    parameters: int
    gradients: int
    optimizer_state: int


@kind(136)
class LargeTensor(NamedTuple):
    """One of the largest tensors alive when memory ran out."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    size: int
    parameter: int | None
    has_graph: bool


@kind(137, released_as="Survivors")
class LeakedAllocations(NamedTuple):
    """While memory climbed, one line allocated `size` bytes a trip that were still there later.

    A trip is a step, or a batch in a loader's worker. `holder` says what keeps them, if that was
    found; `bounded` means a container with a maximum length.
    """

    stack: int
    device: str
    size: int
    holder: str = ""
    in_graph: bool = False
    bounded: bool = False


@kind(138)
class InputShapes(NamedTuple):
    """The shapes of the first few tensors given to the forward that has just begun."""

    shapes: tuple[tuple[int, ...], ...]


@kind(139, released_as="Unused")
class UnusedCheckpoint(NamedTuple):
    """Of a checkpoint that was loaded here and copied into a model, `size` bytes are still alive.

    They are not parameters or optimizer state, and no op in a window has read them.
    """

    stack: int
    size: int
    device: str
    steps: int


@kind(142, released_as="Released")
class LeakReleased(NamedTuple):
    """The `Survivors` of this line have since been freed, while training went on."""

    stack: int


@kind(143, released_as="Held")
class LiveStorage(NamedTuple):
    """A storage that is alive as a full op window opens, whether or not any op will touch it.

    `storage` is its id in the window, or None for a sum of those that are not followed. `role` is
    `weight`, `state` or empty, and `parameter` is the one that it is or holds state for.
    """

    storage: int | None
    size: int
    device: str
    shape: tuple[int, ...]
    role: str
    parameter: int | None
