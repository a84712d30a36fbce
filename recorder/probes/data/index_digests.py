"""Records the indices that each loader draws from its sampler, as digests of a fixed size.

A checksum of the indices in order shows whether two epochs or ranks drew the same sequence. A
MinHash sketch, the smallest hashes of the indices, estimates how far two ranks overlap.
"""

import functools
import heapq
import zlib
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ....traces.records import events
from ...torch_compat import NEXT_INDEX, never_compile, no_dispatch
from ...tracking.job import Job
from ...tracking.patching import Probe

_SKETCH_SIZE = 48

# The checksum is recorded after 1, 2, 4, ... batches. In between, up to this many batches are
# queued and then digested together.
_MAX_WAITING = 256

_MAX_LOADERS = 256
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # the multiplier of Fibonacci hashing


class _EpochDigest:
    """The digests of one pass over a loader."""

    def __init__(self, loader: int, number: int) -> None:
        self.waiting: list[Any] = []
        self.digest_at = 1  # the length of `waiting` at which to digest it
        self.summary = events.Indices(loader, number, 0, 0, 0, True, -1, (), False)
        self.is_numeric = True
        self._sketch: list[int] = []

    def digest(self) -> bool:
        """Digest the waiting batches. Return whether the batch count is now a power of two."""
        old, waiting, self.waiting = self.summary, self.waiting, []
        batches = old.batches + len(waiting)
        self.digest_at = min(_MAX_WAITING, (1 << batches.bit_length()) - batches)
        indices = _flatten(waiting)
        if indices is None:
            self.is_numeric = False
        elif indices:
            hashes = ((index + 1) * _GOLDEN_RATIO >> 32 & 0xFFFFFFFF for index in indices)
            self._sketch = heapq.nsmallest(_SKETCH_SIZE, {*self._sketch, *hashes})
            is_sorted = indices[0] >= old.largest and indices.tolist() == sorted(indices)
            self.summary = old._replace(
                batches=batches,
                items=old.items + len(indices),
                order=zlib.crc32(indices, old.order),
                ascending=old.ascending and is_sorted,
                largest=max(old.largest, max(indices)),
            )
        return batches & (batches - 1) == 0

    def final(self, done: bool) -> events.Indices:
        self.digest()
        return self.summary._replace(sketch=tuple(self._sketch), done=done)


def _flatten(batches: list[Any]) -> "array[int] | None":
    """Return the batches' indices, or None if they are not integers.

    A sampler may yield keys of any type, and that of an iterable dataset yields None.
    """
    indices = array("q")
    try:
        for batch in batches:
            if type(batch) is torch.Tensor and batch.is_cpu:
                with no_dispatch():
                    batch = batch.tolist()
            indices.extend(batch if type(batch) in (list, tuple) else [batch])
    except (TypeError, OverflowError):
        return None
    return indices


class _IndexProbe:
    def __init__(self, job: Job, probe: Probe) -> None:
        self._job = job
        self._probe = probe
        self._epochs: dict[int, _EpochDigest] = {}  # by loader
        self._epoch_counts: Counter[int] = Counter()
        # A loader prefetches inside `__iter__`, before its iterator is known to belong to it.
        self._starting_loader = 0

    def before_pass(self, call: Any) -> None:
        self.finish(call.loader, done=False)
        if len(self._epochs) >= _MAX_LOADERS:
            self.finish(next(iter(self._epochs)), done=False)
        self._epoch_counts[call.loader] += 1
        self._epochs[call.loader] = _EpochDigest(call.loader, self._epoch_counts[call.loader])
        self._starting_loader = call.loader

    def watch(self, next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap the method by which a loader's iterator draws a batch of indices.

        Every batch comes through the wrapper, so it enters the recorder only when a digest is due.
        """

        @functools.wraps(next_index)
        def watched(iterator: Any) -> Any:
            loader = self._job.iterators.get(iterator) or self._starting_loader
            try:
                batch = next_index(iterator)
            except StopIteration:
                self._probe.guard(self.finish, loader, True)
                raise
            current = self._epochs.get(loader)
            if current is not None and current.is_numeric:
                # A sampler may fill the same list again.
                current.waiting.append(batch[:] if type(batch) is list else batch)
                if len(current.waiting) >= current.digest_at:
                    self._probe.guard(self._digest, current)
                    current.is_numeric &= self._probe.is_on
            return batch

        never_compile(watched, skip_callees=False)
        return watched

    def finish(self, loader: int, done: bool) -> None:
        if (ended := self._epochs.pop(loader, None)) is not None:
            summary = ended.final(done)
            if ended.is_numeric and summary.items:
                self._job.writer.emit(summary)

    def finish_all(self) -> None:
        for loader in list(self._epochs):
            self.finish(loader, done=False)

    def reset(self) -> None:
        self._epochs.clear()

    def _digest(self, current: _EpochDigest) -> None:
        if current.digest() and current.is_numeric:
            self._job.writer.emit(current.summary)


def install(job: Job, probe: Probe) -> None:
    indices = _IndexProbe(job, probe)
    setattr(*NEXT_INDEX, indices.watch(getattr(*NEXT_INDEX)))
    probe.before_calls(indices.before_pass, events.LoaderPass)
    probe.at_exit(indices.finish_all)
    probe.at_fork(indices.reset)
