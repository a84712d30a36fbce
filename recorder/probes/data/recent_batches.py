"""Keeps the indices of the last batches, so that they can be written when something goes wrong."""

import math
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from ....traces.records.events import BatchIndices
from ...core import limits
from ...tracking import safe_inspect

_MAX_INDICES = 1024  # of one batch
_MAX_EPOCHS = 32
_MAX_BATCHES = 2 * limits.MAX_RECENT_BATCHES  # of all epochs, so some of one that has just ended

# A NaN that begins in backward shows only in the next step's loss.
_EARLIER_STEPS = 1

# A wrapper around a loader may hold this many batches back, besides the loader's own prefetching.
_HELD_BACK = 2


class RecentBatches:
    """The last batches that a loader drew in one epoch, `ahead` of those that it has delivered."""

    def __init__(self, loader: int, number: int, ahead: int, step: int) -> None:
        self.loader, self.number = loader, number
        self.last_step: int | None = None  # once it has ended
        self._ahead, self._first_step = ahead, step
        self._count = self._written = 0
        # As they were digested: some indices, and where each batch among them begins and ends.
        self._chunks: deque[tuple[array[int], list[int]]] = deque()
        self.kept = 0

    def add(self, indices: "array[int]", lengths: list[int]) -> None:
        """Take the indices of some batches, given the lengths of all but the last."""
        bounds = [*accumulate(lengths, initial=0), len(indices)]
        self._chunks.append((indices[: bounds[-2] + _MAX_INDICES], bounds))
        self._count += len(bounds) - 1
        self.kept += len(bounds) - 1
        while self.kept - (oldest := len(self._chunks[0][1]) - 1) >= limits.MAX_RECENT_BATCHES:
            self._chunks.popleft()
            self.kept -= oldest

    def since(self, step: int, now: int) -> Iterator[BatchIndices]:
        """Yield those that may have been used from `step` on, and have not been written yet."""
        last_step = now if self.last_step is None else self.last_step
        # A step may use batches that were drawn before the one before it ended.
        steps = last_step - (step - _EARLIER_STEPS) + 1
        if steps < 0:
            return
        per_step = math.ceil(self._count / max(1, last_step - self._first_step))
        wanted = min(steps * per_step + self._ahead + _HELD_BACK, limits.MAX_RECENT_BATCHES)
        skipped, self._written = max(self._written, self._count - wanted), self._count
        position = self._count - self.kept
        for indices, bounds in self._chunks:
            for start, end in pairwise(bounds):
                if (position := position + 1) > skipped:
                    batch = tuple(indices[start:end])
                    yield BatchIndices(self.loader, self.number, position, batch, end - start)


class BatchHistory:
    """The recent batches of the latest epochs, of all loaders."""

    def __init__(self) -> None:
        self._epochs: deque[RecentBatches] = deque()

    def begin(self, id: int, number: int, loader: Any, step: int) -> RecentBatches:
        fields = safe_inspect.attributes(loader)
        workers, factor = map(
            safe_inspect.integer, (fields.get("num_workers"), fields.get("prefetch_factor"))
        )
        recent = RecentBatches(id, number, (workers or 0) * (factor or 0), step)
        # Workers that deliver out of order leave it unknown which batch a step got.
        if fields.get("in_order") is not False or not workers:
            self._epochs.append(recent)
        for ended in [epoch for epoch in self._epochs if epoch.last_step is not None][:-2]:
            if len(self._epochs) > _MAX_EPOCHS or sum(e.kept for e in self._epochs) > _MAX_BATCHES:
                self._epochs.remove(ended)
        return recent

    def since(self, step: int, now: int) -> list[BatchIndices]:
        return [batch for epoch in self._epochs for batch in epoch.since(step, now)]
