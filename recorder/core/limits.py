"""The size of every table that would otherwise grow for as long as the job runs."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

# Caches. What is evicted is worked out again, so these limits cost time and lose nothing.
MAX_PLAN_KEYS = 4096
MAX_PLANS_PER_KEY = 32  # DDP reduces buckets of many sizes from one stack
MAX_SIGHTINGS = 16_384
MAX_PARAMETER_SETS = 1024  # a mixture of experts makes new ones at every step
MAX_GRADIENT_CHANGES = 1024
MAX_LAST_VALUES = 4096
MAX_RECENT_FAILURES = 32

# Beyond these, something is not recorded, and the rules that need it are not checked.
MAX_STACKS = 50_000  # only a job that generates code at every step has so many
MAX_LOADERS = 256
MAX_GRAPH_ROUNDS = 256
MAX_TRANSITIONS = 4096
MAX_PENDING_COPIES = 4096
PINNED_BYTES = 4 << 20  # four of the largest samples of weights

# Beyond these, the recorder takes fewer samples or gives less evidence.
MAX_BACKOFF_KEYS = 4096
MAX_SEQUENCE_MARKS = 256
MAX_OP_STACKS = 50_000
MAX_SERIES = 256  # of losses and gradient norms
MAX_RECENT_BATCHES = 256  # more than a device is ever behind


def put_bounded(cache: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    """Store an entry, first dropping the oldest if a new one would exceed `limit`."""
    if len(cache) >= limit and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
