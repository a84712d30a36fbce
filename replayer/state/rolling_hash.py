"""Summarizes a long sequence in constant space, well enough to find where two diverge.

Ranks must issue the same collectives in the same order, but a long run issues millions, and ranks
are replayed one at a time. So each rank keeps only a polynomial hash of its sequence so far. That
alone would say whether two ranks differ. To say where, it also keeps the hash of every prefix whose
length is a multiple of `stride`. Whenever there are too many of those checkpoints, every other one
is dropped and the stride doubles.

Strides are powers of two, so any set of sequences has checkpoints in common at the largest stride
among them. The first checkpoint at which they differ narrows the divergence to one stride, at most
1/32 of the longest sequence. A second replay can then collect just that range in full.
"""

import functools
import zlib
from collections.abc import Hashable, Sequence

from ..foldable import Accumulator

_MAX_CHECKPOINTS = 64
_MULTIPLIER = 1_000_003
_MODULUS = 2**61 - 1


class _Prefixes(Accumulator):
    def __init__(self) -> None:
        self.digest = 0
        self.stride = 1
        self.checkpoints = [0]  # the digests after 0, 1, 2, ... strides

    def add(self, count: int, item: Hashable) -> None:
        self.digest = (self.digest * _MULTIPLIER + _digest(item)) % _MODULUS
        if count % self.stride == 0:
            self.checkpoints.append(self.digest)
            if len(self.checkpoints) > _MAX_CHECKPOINTS:
                self.checkpoints, self.stride = self.checkpoints[::2], 2 * self.stride


class RollingHash:
    """The length and hash of a sequence, with the hashes of evenly spaced prefixes."""

    def __init__(self) -> None:
        self.count = 0
        self._prefixes = _Prefixes()

    @property
    def digest(self) -> int:
        return self._prefixes.digest

    @property
    def stride(self) -> int:
        return self._prefixes.stride

    def add(self, item: Hashable) -> None:
        self.count += 1
        self._prefixes.add(self.count, item)

    def after(self, count: int) -> int:
        """Return the hash of the first `count` items. `count` must be a multiple of the stride."""
        return self._prefixes.checkpoints[count // self.stride]


def first_divergence(hashes: Sequence[RollingHash]) -> range | None:
    """Return the range of positions in which the sequences first differ, or one of them ends.

    Returns None if they are equal.
    """
    if len({(h.count, h.digest) for h in hashes}) <= 1:
        return None
    stride, shortest = max(h.stride for h in hashes), min(h.count for h in hashes)
    agreed = 0
    while agreed + stride <= shortest and len({h.after(agreed + stride) for h in hashes}) == 1:
        agreed += stride
    return range(agreed, agreed + stride)


@functools.lru_cache(4096)
def _digest(item: Hashable) -> int:
    """Hash an item in the same way in every process, which `hash` does not do for strings."""
    return zlib.crc32(repr(item).encode()) + 1
