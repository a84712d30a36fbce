"""Finds the container that keeps growing, when memory rises in stairs.

What is kept once in an epoch, or only in evaluation, is not allocated in the two steps that a leak
search watches. So after a few rises the lengths of all containers of tensors are noted. They are
compared once the run is half as long again, and after further growth.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from . import heap, referrers

# A rise is at least this large. Allocators move by less all the time.
_MIN_RISE_BYTES = 1 << 20
_MIN_RISES = 3

# Each listing stalls the job for a moment. It needs this much more growth than the one before.
_MAX_LISTINGS = 4
_GROWTH_FACTOR = 1.5

# A container explains the growth if it accounts for this much of it.
_MIN_EXPLAINED_FRACTION = 0.15
_MIN_CONTAINER_BYTES = 1 << 16


@dataclass
class _Listing:
    iteration: int
    lengths: dict[int, int]  # by a container's address


class ContainerSearch:
    """Follows one type of device. `report` gets a leak's bytes an iteration, and its holder."""

    def __init__(
        self,
        device: str,
        baseline: int,
        min_growth: int,
        report: Callable[[int, referrers.Referrer], None],
    ) -> None:
        self._device = device
        self._report = report
        self._baseline = self._level = baseline
        self._needed: float = min_growth
        self._rises = self._listings = 0
        self._due: float = math.inf  # an iteration
        self._is_hurried = False
        self._last: _Listing | None = None

    def finish(self) -> None:
        self._listings = _MAX_LISTINGS

    def hurry(self) -> None:
        """Compare two samples now, since a leak is known and only its holder is not."""
        self._listings, self._due, self._is_hurried = 0, 0, True

    def on_sample(self, iteration: int, used: int, may_search: bool) -> None:
        if used >= self._level + _MIN_RISE_BYTES:
            self._level, self._rises = used, self._rises + 1
        has_grown = self._rises >= _MIN_RISES and used - self._baseline >= self._needed
        if (
            not may_search
            or self._listings >= _MAX_LISTINGS
            or not (has_grown or iteration >= self._due)
        ):
            return
        self._listings += 1
        self._needed = max(self._needed, (used - self._baseline) * _GROWTH_FACTOR)
        wait = 2 if self._is_hurried else iteration // 2
        self._due = iteration + wait if self._listings == 1 else math.inf
        self._compare(_Listing(iteration, {}), (used - self._baseline) / iteration)

    def _compare(self, now: _Listing, rate: float) -> None:
        deadline, before, self._last = time.monotonic() + referrers.SEARCH_SECONDS, self._last, now
        total, most, view_size, chain = 0, 0, 0, []
        for container, contents in heap.collections(deadline):
            is_large = contents.device == self._device and contents.size >= _MIN_CONTAINER_BYTES
            if is_large and id(container) not in now.lengths:
                now.lengths[id(container)] = length = contents.length
                added = length - before.lengths.get(id(container), length) if before else 0
                total += (grown := added * contents.item_size)
                if grown > most:
                    most, view_size, chain = grown, contents.view_size, [container]
        container = None
        size = total // max(1, now.iteration - before.iteration) if before else 0
        if chain and size >= _MIN_EXPLAINED_FRACTION * rate:
            self.finish()
            self._report(size, referrers.follow(chain, deadline)._replace(view_size=view_size))
