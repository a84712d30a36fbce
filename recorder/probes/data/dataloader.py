"""Records each pass over a DataLoader, and each batch."""

from collections import Counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ....traces.records import definitions, events
from ...core.exceptions import type_name
from ...schedule import is_due
from ...torch_compat import LoaderIterator
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe
from ...tracking.routines import Arguments, Keywords, Routine
from ...tracking.safe_inspect import IdentityMap
from ...tracking.sampler_registry import inner_sampler

_MAX_TENSORS = 8
_MAX_SAMPLER_DEPTH = 8

# This many of a loader's first batches are sampled, which is two from each of eight workers.
_FIRST_BATCHES = 16
_MAX_LOADERS = 256


class _LoaderProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._built_at: IdentityMap[int] = IdentityMap()
        self._loaders: IdentityMap[int] = IdentityMap()
        self._iterators = job.iterators
        self._batches: Counter[int] = Counter()
        self._sampled_step = -1

    def on_init(self, invocation: Invocation) -> Handling:
        yield
        if invocation.error is None:
            loader = invocation.args[0]
            self._built_at.add(loader, self._job.current_stack())
            for name in ("sampler", "batch_sampler"):
                self._job.samplers.adopt(safe_inspect.attributes(loader).get(name))

    def on_iter(self, invocation: Invocation) -> Handling:
        loader = invocation.args[0]
        loader_id = self._id(loader)
        invocation.begin(
            events.LoaderPass(self._job.current_stack(), loader_id, _epoch(_sampler(loader)))
        )
        yield
        if invocation.error is None and self._iterators.get(invocation.result) is None:
            self._iterators.add(invocation.result, loader_id)

    def on_next(self, invocation: Invocation) -> Handling:
        job = self._job
        loader = self._iterators.get(invocation.args[0]) or 0
        invocation.begin(call := events.Batch(job.current_stack(), loader))
        invocation.routine = _RoutineBatch(call, job)
        yield
        if isinstance(invocation.error, StopIteration):
            job.writer.emit(events.LoaderEnd())
        elif invocation.error is None and self._is_due(loader):
            self._sampled_step = job.steps.step
            tensors = safe_inspect.tensors_in(invocation.result, _MAX_TENSORS)
            job.writer.emit(events.BatchShapes(tuple(map(safe_inspect.shape_of, tensors))))
            job.tensor_reader.values(events.BATCH, enumerate(tensors))

    def _is_due(self, loader: int) -> bool:
        """Count a batch, and return whether to sample its shapes and values."""
        if loader in self._batches or len(self._batches) < _MAX_LOADERS:
            self._batches[loader] += 1
        step = self._job.steps.step
        is_early = 0 < self._batches[loader] <= _FIRST_BATCHES
        return is_early or (self._sampled_step != step and is_due(step))

    def _id(self, loader: Any) -> int:
        if (known := self._loaders.get(loader)) is not None:
            return known
        known = self._loaders.add(loader, self._job.writer.new_id())
        sampler = _sampler(loader)
        self._job.writer.define(
            definitions.Loader(
                known,
                self._built_at.get(loader) or 0,
                type_name(type(loader)),
                type_name(type(loader.dataset)),
                self._job.samplers.id(sampler) if sampler is not None else 0,
                safe_inspect.integer(loader.batch_size),
                safe_inspect.integer(loader.num_workers) or 0,
                bool(loader.drop_last),
            )
        )
        return known


class _RoutineBatch(Routine):
    def __init__(self, call: events.Batch, job: Job) -> None:
        super().__init__(call)
        self._job, self._step = job, -1

    def fits(self, args: Arguments, kwargs: Keywords) -> bool:
        return bool(self._job.iterators.get(args[0]) == self.call.loader)

    def end(self, args: Arguments, kwargs: Keywords, error: BaseException | None) -> None:
        job = self._job
        if error is not None and isinstance(error, StopIteration):
            job.writer.emit(events.LoaderEnd())
        # When no steps are taken, as in evaluation, batches must trigger the memory samples.
        if self._step == job.steps.step:
            job.recorder.notify(job.hooks.after_call[events.Batch], self.call)
        self._step = job.steps.step


def _sampler(loader: Any) -> Any:
    if safe_inspect.is_a(loader.dataset, IterableDataset):
        return None
    return loader.batch_sampler if loader.batch_sampler is not None else loader.sampler


def _epoch(sampler: Any) -> int | None:
    """Return the value last given to `set_epoch`, of this sampler or one inside it."""
    for _ in range(_MAX_SAMPLER_DEPTH):
        epoch = safe_inspect.integer(safe_inspect.attributes(sampler).get("epoch"))
        if epoch is not None:
            return epoch
        sampler = inner_sampler(sampler)
    return None


def install(job: Job, probe: Probe) -> None:
    loaders = _LoaderProbe(job)
    probe.patch(DataLoader, "__init__", loaders.on_init)
    probe.patch(DataLoader, "__iter__", loaders.on_iter)
    probe.patch(LoaderIterator, "__next__", loaders.on_next)
