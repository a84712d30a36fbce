"""A sequence of any length in constant space, enough to tell roughly where two part."""

import functools
import zlib
from collections.abc import Hashable, Sequence

_MAX_CHECKPOINTS = 64
_MULTIPLIER = 1_000_003
_MODULUS = 2**61 - 1


class RollingHash:
    def __init__(self) -> None:
        self.count = 0
        self.digest = 0
        self.stride = 1
        self._checkpoints = [0]  # the digests after 0, 1, 2, ... strides

    def add(self, item: Hashable) -> None:
        self.count += 1
        self.digest = (self.digest * _MULTIPLIER + _digest(item)) % _MODULUS
        if self.count % self.stride == 0:
            self._checkpoints.append(self.digest)
            if len(self._checkpoints) > _MAX_CHECKPOINTS:
                self._checkpoints, self.stride = self._checkpoints[::2], 2 * self.stride

    def after(self, count: int) -> int:
        """The digest of its first items. `count` is a multiple of the stride."""
        return self._checkpoints[count // self.stride]


def first_divergence(tallies: Sequence[RollingHash]) -> range | None:
    """The positions among which the sequences first differ, or one ends. None if they are equal."""
    if len({(tally.count, tally.digest) for tally in tallies}) <= 1:
        return None
    stride, shortest = max(t.stride for t in tallies), min(t.count for t in tallies)
    agreed = 0
    while agreed + stride <= shortest and len({t.after(agreed + stride) for t in tallies}) == 1:
        agreed += stride
    return range(agreed, agreed + stride)


@functools.lru_cache(4096)
def _digest(item: Hashable) -> int:
    return zlib.crc32(repr(item).encode()) + 1
