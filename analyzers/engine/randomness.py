"""Tells which ops draw random numbers."""

from ...replayer.state.ops import Op

_RANDOM_OPS = frozenset(
    "bernoulli cauchy exponential geometric log_normal multinomial native_dropout normal poisson "  # noqa: SIM905
    "rand randint randn random randperm rrelu_with_noise uniform".split()
)


def draws(op: Op) -> bool:
    """Return whether the op draws from torch's global generator."""
    has_own = any(name == "generator" and value for name, value in op.event.keywords)
    return op.name.strip("_").removesuffix("_like") in _RANDOM_OPS and not has_own
