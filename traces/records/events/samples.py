"""Events with small samples of tensor values and of random generator states."""

from typing import Final, NamedTuple

from ..kinds import kind

# All parameters are sampled at the dense steps and at every 1,024th step. In between, a few
# parameters are sampled at a fixed interval, which a process without peers lengthens.
DENSE_STEPS: Final = frozenset({0, 1, 2, 3, 4, 8, 16, 128})
STEPS_BETWEEN_SMALL_SAMPLES: Final = 32


def is_scheduled(step: int) -> bool:
    """Return whether every rank of a distributed run samples its weights as this step begins."""
    return step in DENSE_STEPS or step % STEPS_BETWEEN_SMALL_SAMPLES == 0


LOSS: Final = "loss"
GRADIENT_NORM: Final = "gradient norm"
LOCAL_GRADIENT_NORM: Final = "local gradient norm"  # a shard's, which the clip goes on to reduce
LOSS_SCALE: Final = "loss scale"
METRIC: Final = "metric"
INPUT_SCALE: Final = "input scale"


@kind(40)
class Scalar(NamedTuple):
    """One number, named by `subject`.

    It is the loss of the current backward pass, the gradient norm of the current clip, a
    GradScaler's scale, the metric that the current scheduler step was given, or the root mean
    square of a few elements of the current forward's input. A nonzero `ticket` refers to the
    `Placeholder` where it was requested.
    """

    ticket: int
    subject: str
    value: float


WEIGHTS: Final = "weights"
LOADED_WEIGHTS: Final = "loaded weights"  # some of a module's, just after `load_state_dict`
WEIGHTS_AT_FIRST_USE: Final = "weights at first use"  # the same ones, at the next forward
FROZEN_WEIGHTS: Final = "frozen weights"  # sampled only in a distributed job
GRADIENTS: Final = "gradients"  # as an optimizer step uses them
USED_GRADIENTS: Final = "used gradients"  # sampled after an optimizer step
CARRIED_GRADIENTS: Final = "carried gradients"  # used by a step, and apparently not cleared
MOMENTUM: Final = "momentum"  # an optimizer's mean of gradients, after a non-finite loss
BATCH: Final = "batch"
BEFORE_WRITE: Final = "before write"
AFTER_WRITE: Final = "after write"


@kind(41)
class Values(NamedTuple):
    """One hash for each of some tensors, computed from a few evenly spaced elements.

    `subject` says what the tensors are. `keys` are parameter ids, positions in a batch, or the
    index of the op that wrote the tensor. `zero` lists the keys whose sampled elements were all
    zero, and `non_finite` the keys with a NaN or an infinity. `ticket` is as in `Scalar`.
    """

    ticket: int
    subject: str
    keys: tuple[int, ...]
    digests: tuple[int, ...]
    zero: tuple[int, ...]
    non_finite: tuple[int, ...]


@kind(149)
class WeightVersion(NamedTuple):
    """How often torch has counted a write to a parameter, as a forward begins."""

    parameter: int
    version: int


@kind(42)
class RandomState(NamedTuple):
    """Hashes of the states of torch's CPU random generator and of Python's `random`.

    `device` is that of the generators of the devices that hold parameters, or 0 if none was read.
    """

    torch: int
    python: int
    device: int = 0


TORCH_GENERATOR: Final = "torch's global generator"
PYTHON_GENERATOR: Final = "the random module"
NUMPY_GENERATOR: Final = "numpy.random"


@kind(151)
class GeneratorState(NamedTuple):
    """A hash of a global generator's state, as the current backward pass begins.

    Since the pass before, the line at `stack` has seeded the generator, or set its state. The next
    pass gets a record too, with a `stack` of 0. Only the first calls from each line are followed.
    """

    stack: int
    generator: str
    seed: int | None
    state: int
