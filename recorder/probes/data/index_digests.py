"""Records the indices that each loader draws from its sampler, as digests of a fixed size.

A checksum of the indices in order shows whether two epochs or ranks drew the same sequence. A
MinHash sketch, the smallest hashes of the records that they select, estimates overlaps.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import weakref
import zlib
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ....traces.records import events
from ...core import limits, notices
from ...core.guard import Recorder
from ...core.python_core import Call
from ...schedule import Backoff
from ...torch_compat import NEXT_INDEX, never_compile, no_dispatch
from ...tracking import safe_inspect
from ...tracking.patching import Probe
from ...tracking.planner import Phase
from ...tracking.sampler_registry import SamplerRegistry
from ...tracking.tensor_reader import TensorReader
from . import dataset_views
from .recent_batches import BatchHistory, RecentBatches

# The first epochs get a sketch that also shows a small validation set beside a large training set.
_SKETCH_SIZE = 48
_LARGE_SKETCH_SIZE = 256

# The checksum is recorded after 1, 2, 4, ... batches. In between, batches are queued and then
# digested together, unless one is long or might hold a tensor.
_MAX_WAITING = 256
_MAX_WAITING_LENGTH = 256

# Tensor ops are quicker than Python for this many indices. They take no more than the second number
# at a time, for which torch starts no threads.
_MIN_FOR_TENSOR_OPS = 256
_MAX_FOR_TENSOR_OPS = 16_384

# The multiplier of Fibonacci hashing, as a signed number. Only the product's low 64 bits are used.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)
_MAX_HASH = 0xFFFFFFFF

_Condition = Callable[[], bool]


def _hash(index: Any) -> Any:
    """Hash an integer, or each element of an int64 tensor."""
    return (index + 1) * _GOLDEN_RATIO >> 32 & _MAX_HASH


class _Sketch:
    """The smallest hashes of some records of a dataset. It is empty if they cannot be told."""

    def __init__(self, dataset: Any, size: int, may_run_ops: _Condition) -> None:
        self.draws: dict[int, int] = {}  # by hash, in ascending order
        self._size = size
        self._may_run_ops = may_run_ops
        self._view = weakref.ref(dataset) if dataset_views.is_view(dataset) else None
        self._sources: tuple[int, ...] = ()
        with contextlib.suppress(*dataset_views.UNRESOLVED):
            self._sources = dataset_views.source_addresses(dataset)

    def add(self, indices: "array[int]") -> None:
        if self._view is not None and self._size:
            try:
                indices = array("q", dataset_views.records(self._view(), indices, self._sources))
            except dataset_views.UNRESOLVED:
                self._size = 0
        bound = next(reversed(self.draws)) if 0 < self._size == len(self.draws) else _MAX_HASH
        if len(indices) >= _MIN_FOR_TENSOR_OPS and self._may_run_ops():
            with no_dispatch():
                hashes = _hash(torch.frombuffer(indices, dtype=torch.int64))
                candidates = hashes[hashes <= bound].tolist()
        else:
            candidates = map(_hash, indices)
        draws = Counter(self.draws)
        draws.update(candidates)
        self.draws = {value: draws[value] for value in sorted(draws)[: self._size]}


class _EpochDigest:
    """The digests of one pass over a loader."""

    def __init__(self, recent: RecentBatches, sketch: _Sketch, may_run_ops: _Condition) -> None:
        self.recent = recent
        self.waiting: list[Any] = []
        self.room = 0  # for so many more lists of plain integers in `waiting`
        self._digest_at = 1  # the length of `waiting` at which to digest it
        self.summary = events.Indices(recent.loader, recent.number, 0, 0, 0, True, -1, (), False)
        self.is_numeric = True
        self._may_run_ops = may_run_ops
        self._sketch = sketch

    def add(self, batch: Any) -> bool:
        """Queue a batch or digest it. Return whether the summary is now due to be written."""
        is_short_list = type(batch) is list and 0 < len(batch) <= _MAX_WAITING_LENGTH
        self.waiting.append(batch[:] if is_short_list else batch)
        may_wait = type(batch[0] if is_short_list else batch) is int
        is_due = (not may_wait or len(self.waiting) >= self._digest_at) and self.digest()
        self.room = self._digest_at - len(self.waiting) - 1 if may_wait and self.is_numeric else 0
        return is_due

    def digest(self) -> bool:
        """Digest the waiting batches. Return whether the batch count is now a power of two."""
        waiting, self.waiting, self.room = self.waiting, [], 0
        batches = self.summary.batches + len(waiting)
        self._digest_at = min(_MAX_WAITING, (1 << batches.bit_length()) - batches)
        self.summary = self.summary._replace(batches=batches)
        if (indices := _flatten(waiting)) is None:
            self.is_numeric = False
            return False
        if waiting:
            # All but the last were queued, and so are short lists or single indices.
            lengths = [len(batch) if type(batch) is list else 1 for batch in waiting[:-1]]
            self.recent.add(indices, lengths)
        for start in range(0, len(indices), _MAX_FOR_TENSOR_OPS):
            self._add(indices[start : start + _MAX_FOR_TENSOR_OPS])
        return batches & (batches - 1) == 0

    def final(self, done: bool) -> events.Indices:
        self.digest()
        draws = self._sketch.draws
        repeats = sum(draws.values()) - len(draws)
        return self.summary._replace(sketch=tuple(draws), done=done, repeats=repeats)

    def _add(self, indices: "array[int]") -> None:
        old = self.summary
        may_be_sorted = old.ascending and indices[0] >= old.largest
        if len(indices) >= _MIN_FOR_TENSOR_OPS and self._may_run_ops():
            with no_dispatch():
                tensor = torch.frombuffer(indices, dtype=torch.int64)
                largest = int(tensor.max())
                is_sorted = may_be_sorted and bool((tensor[1:] >= tensor[:-1]).all())
        else:
            largest = max(indices)
            is_sorted = may_be_sorted and indices.tolist() == sorted(indices)
        self._sketch.add(indices)
        self.summary = old._replace(
            items=old.items + len(indices),
            order=zlib.crc32(indices, old.order),
            ascending=is_sorted,
            largest=max(old.largest, largest),
        )


def _flatten(batches: list[Any]) -> "array[int] | None":
    """Return the batches' indices, or None if they are not integers.

    A sampler may yield keys of any type, and that of an iterable dataset yields None.
    """
    indices = array("q")
    if set(map(type, batches)) == {list}:
        batches = [list(itertools.chain.from_iterable(batches))]
    try:
        for batch in batches:
            if type(batch) is torch.Tensor:
                indices.frombytes(_bytes_of(batch))
                continue
            items = batch if type(batch) in (list, tuple) else [batch]
            # Converting a key of the job's own class would run its `__index__`.
            if any(
                inspect.isfunction(getattr(t, "__index__", None)) for t in set(map(type, items))
            ):
                return None
            indices.extend(items)
    except (TypeError, OverflowError):
        return None
    return indices


def _bytes_of(batch: torch.Tensor) -> bytes:
    """Return a tensor of indices as 64-bit integers. The loader is about to read it too."""
    is_integer = batch.dtype in (torch.int64, torch.int32, torch.int16)
    if not (is_integer and batch.is_cpu and safe_inspect.has_own_storage(batch)):
        raise TypeError("not a tensor of indices on the host")
    if batch.dtype is not torch.int64 or not batch.is_contiguous():
        with no_dispatch():
            batch = batch.to(torch.int64).contiguous()
    return ctypes.string_at(batch.data_ptr(), batch.nbytes)


class IndexProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        samplers: SamplerRegistry,
        tensor_reader: TensorReader,
    ) -> None:
        self._probe = probe
        self._writer = recorder.writer
        self._loader_ids = samplers.loader_ids
        self._may_run_ops = tensor_reader.may_read
        self._epochs: dict[int, _EpochDigest] = {}  # by loader
        # The same by the address of an iterator, from its first batch until a pass begins.
        self._by_iterator: dict[int, _EpochDigest] = {}
        self._epoch_counts: Counter[int] = Counter()
        self._backoff = Backoff()
        self._core = recorder.core
        self._history = BatchHistory()
        # A loader prefetches inside `__iter__`, before its iterator is known to belong to it.
        self._starting_loader = 0

        probe.set(*NEXT_INDEX, self._watch(getattr(*NEXT_INDEX)))
        probe.listen(Phase.BEFORE, self._before_pass, events.LoaderPass)
        probe.subscribe(notices.UnusualValue, self._write_recent)
        probe.subscribe(notices.Exiting, self._finish_all)
        probe.subscribe(notices.Forked, self._after_fork)

    def _after_fork(self, notice: notices.Forked) -> None:
        self._epochs.clear()
        self._history = BatchHistory()
        self._by_iterator.clear()

    def _before_pass(self, call: Call) -> None:
        loader = self._starting_loader = call.event.loader
        self._by_iterator.clear()
        self._finish(loader, done=False)
        if len(self._epochs) >= limits.MAX_LOADERS:
            self._finish(next(iter(self._epochs)), done=False)
        count = self._epoch_counts[loader] + 1
        limits.put_bounded(self._epoch_counts, loader, count, limits.MAX_BACKOFF_KEYS)
        size = _LARGE_SKETCH_SIZE if self._backoff.is_due(call.event.stack) else _SKETCH_SIZE
        sketch = _Sketch(call.args[0].dataset, size, self._may_run_ops)
        recent = self._history.begin(loader, count, call.args[0], self._core.step)
        self._epochs[loader] = _EpochDigest(recent, sketch, self._may_run_ops)

    def _write_recent(self, notice: notices.UnusualValue) -> None:
        for current in self._epochs.values():
            if current.waiting and current.is_numeric and current.digest():
                self._writer.emit(current.summary)
        for event in self._history.since(notice.step, self._core.step):
            self._writer.emit(event)

    def _watch(self, next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap the method by which a loader's iterator draws a batch of indices.

        Every batch comes through the wrapper, so it enters the recorder only when a digest is due.
        If torch's method has the one line that we know, the wrapper runs that line itself.
        """
        is_known, by_iterator = (
            next_index.__code__.co_names == ("next", "_sampler_iter"),
            self._by_iterator,
        )

        @functools.wraps(next_index)
        def watched(iterator: Any) -> Any:
            try:
                batch = next(iterator._sampler_iter) if is_known else next_index(iterator)
            except StopIteration:
                self._probe.guard(self._finish, self._loader_of(iterator), True)
                raise
            current = by_iterator.get(id(iterator))
            if (
                current is not None
                and current.room
                and type(batch) is list
                and len(batch) <= _MAX_WAITING_LENGTH
            ):
                current.room -= 1
                current.waiting.append(batch[:])  # a sampler may fill the same list again
            elif current is None or current.is_numeric:
                self._probe.guard(self._digest, iterator, batch)
            return batch

        never_compile(watched, skip_callees=False)
        return watched

    def _finish(self, loader: int, done: bool) -> None:
        if (ended := self._epochs.pop(loader, None)) is not None:
            summary = ended.final(done)
            ended.recent.last_step = self._core.step
            if ended.is_numeric and summary.items:
                self._writer.emit(summary)

    def _finish_all(self, notice: notices.Exiting) -> None:
        for loader in list(self._epochs):
            self._finish(loader, done=False)

    def _loader_of(self, iterator: Any) -> int:
        return self._loader_ids.get(iterator) or self._starting_loader

    def _digest(self, iterator: Any, batch: Any) -> None:
        """Take a batch that cannot simply be queued, along with those that were."""
        if (current := self._epochs.get(self._loader_of(iterator))) is None:
            return
        self._by_iterator[id(iterator)] = current
        if current.add(batch):
            self._writer.emit(current.summary)


install = IndexProbe
