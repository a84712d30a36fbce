"""Events about memory use and leaks."""

from typing import Final, NamedTuple

from ..kinds import kind

# The values of `LiveStorage.role`.
WEIGHT: Final = "weight"  # a parameter or a buffer
STATE: Final = "state"  # optimizer state


@kind(43)
class HostMemory(NamedTuple):
    """The process's current and peak resident memory, in bytes."""

    resident: int
    peak: int = 0


@kind(44)
class DeviceMemory(NamedTuple):
    """The caching allocator's statistics for one device. Under ROCm, its type is `cuda` too.

    Sizes are in bytes. `peak` is torch's own counter, which the job may reset. `retries` and
    `out_of_memory` count allocations that were retried and that failed.
    """

    device: int
    allocated: int
    reserved: int
    peak: int
    retries: int
    out_of_memory: int
    capacity: int = 0
    device_type: str = "cuda"


@kind(135)
class MemoryUse(NamedTuple):
    """The bytes that parameters, gradients and optimizer state occupy on one type of device."""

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
    """A result of a leak search: the line at `stack` leaks `size` bytes in each iteration.

    The recorder searches while memory grows, by checking which allocations are still alive later.
    An iteration is a step, or a batch in a DataLoader worker. `holder` describes the object that
    refers to them, if one was found. `in_graph` means that an autograd graph keeps them alive, and
    `bounded` that the holder is a container with a maximum length. `keeper` is the one line of the
    job's that stores into the holder. If what is held is a small view, `view_size` is its bytes.

    `stack` is 0 if the leak was found from the growth of its container.
    """

    stack: int
    device: str
    size: int
    holder: str = ""
    in_graph: bool = False
    bounded: bool = False
    keeper: int = 0
    view_size: int = 0


@kind(138)
class InputShapes(NamedTuple):
    """The shapes of the first few tensors passed to the forward that has just begun."""

    shapes: tuple[tuple[int, ...], ...]


# By then, op windows have shown whether training reads a loaded checkpoint.
STEPS_UNTIL_CHECKPOINT_IS_JUDGED: Final = 8


@kind(139, released_as="Unused")
class UnusedCheckpoint(NamedTuple):
    """`size` bytes of the checkpoint loaded at `stack` are still alive `steps` steps later.

    The checkpoint was copied into a model. These bytes are not parameters or optimizer state, and
    no op in an op window has read them.
    """

    stack: int
    size: int
    device: str
    steps: int


@kind(142, released_as="Released")
class LeakReleased(NamedTuple):
    """The `LeakedAllocations` of this line have since been freed, while training continued."""

    stack: int


@kind(143, released_as="Held")
class LiveStorage(NamedTuple):
    """A storage that is alive when a full op window opens, whether or not an op will use it.

    `storage` is its id in the window, or None for the total of the storages that are not tracked
    individually. `role` is `weight`, `state` or empty. `parameter` is the parameter that it stores,
    or holds optimizer state for.
    """

    storage: int | None
    size: int
    device: str
    shape: tuple[int, ...]
    role: str
    parameter: int | None
