"""Small readings of tensors and generators."""

from typing import Final, NamedTuple

from ..kinds import kind

# Weights are sampled in full at the dense steps and every 1,024th, and a few of them in between.
DENSE_STEPS: Final = frozenset({0, 1, 2, 3, 4, 8, 16, 128})
STEPS_BETWEEN_SMALL_SAMPLES: Final = 32


def is_scheduled(step: int) -> bool:
    """Whether every rank and every run samples weights as this step begins."""
    return step in DENSE_STEPS or step % STEPS_BETWEEN_SMALL_SAMPLES == 0


LOSS: Final = "loss"
GRADIENT_NORM: Final = "gradient norm"
LOSS_SCALE: Final = "loss scale"


@kind(40)
class Scalar(NamedTuple):
    """The loss of the open backward, the norm of the open clip, or a scaler's scale."""

    ticket: int
    subject: str
    value: float


WEIGHTS: Final = "weights"
GRADIENTS: Final = "gradients"
USED_GRADIENTS: Final = "used gradients"  # as a step left them
CARRIED_GRADIENTS: Final = "carried gradients"  # used by a step, and to all appearances still there
BATCH: Final = "batch"
BEFORE_WRITE: Final = "before write"
AFTER_WRITE: Final = "after write"


@kind(41)
class Values(NamedTuple):
    """Digests of a few evenly spaced elements of some tensors.

    `keys` are parameter ids, positions in a batch, or the index of the op that wrote. `zero` and
    `non_finite` list the keys whose elements were all zero, or held a NaN or an infinity.
    """

    ticket: int
    subject: str
    keys: tuple[int, ...]
    digests: tuple[int, ...]
    zero: tuple[int, ...]
    non_finite: tuple[int, ...]


@kind(42)
class RandomState(NamedTuple):
    """Digests of torch's CPU generator and of Python's."""

    torch: int
    python: int
