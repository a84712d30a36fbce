"""Records samplers that something other than a DataLoader iterates, as in `list(sampler)`."""

import itertools
from collections.abc import Callable, Generator, Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import Sampler

from ....traces.records import events
from ...process.rss import resident_bytes
from ...tracking.job import Job
from ...tracking.patching import Handling, Invocation, Probe

# Progress is recorded before and after the first item, at this count, and at each doubling of it.
_FIRST_PROGRESS_COUNT = 1 << 14

# Iterators over shorter lists are not wrapped.
_MIN_COUNTED_LIST_LENGTH = 1 << 20
_BUILTIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))

_Report = Callable[[int, bool], None]


class _SamplerProbe:
    def __init__(self, job: Job, probe: Probe) -> None:
        self._job = job
        self._probe = probe

    def on_init(self, invocation: Invocation) -> Handling:
        self._job.samplers.built_at.add(invocation.args[0], self._job.current_stack())
        yield

    def on_iter(self, invocation: Invocation) -> Handling:
        job = self._job
        if job.thread.inside(events.LoaderPass, events.Batch):
            return
        pass_id = job.writer.new_id()
        job.writer.emit(
            events.SamplerPass(job.current_stack(), job.samplers.id(invocation.args[0]), pass_id)
        )
        yield

        def record(items: int, done: bool) -> None:
            job.writer.emit(events.SamplerProgress(pass_id, items, resident_bytes(), done))

        def report(items: int, done: bool) -> None:
            self._probe.guard(record, items, done)

        # Other iterators may have methods and state that the job relies on.
        iterator = invocation.result
        if type(iterator) is GeneratorType:
            invocation.result = _count_generator(iterator, report)
        elif (
            type(iterator) in _BUILTIN_ITERATORS
            and iterator.__length_hint__() >= _MIN_COUNTED_LIST_LENGTH
        ):
            invocation.result = _CountingIterator(iterator, report)


def _count_generator(items: Generator[Any, Any, Any], report: _Report) -> Iterator[Any]:
    """Yield the items and report progress.

    Between reports the items pass through `islice`, so that no Python code runs to count them.
    """
    drawn, next_report = 0, 1
    try:
        report(0, False)
        for first in items:
            if drawn == 0:
                report(1, False)
            yield first
            yield from itertools.islice(items, next_report - drawn - 1)
            if items.gi_frame is None:  # type: ignore[attr-defined]
                drawn += 1
                break
            drawn, next_report = next_report, max(_FIRST_PROGRESS_COUNT, 2 * next_report)
            if drawn > 1:
                report(drawn, False)
        report(drawn, True)
    finally:
        items.close()


class _CountingIterator:
    """Reports the progress of a built-in iterator, and copies and pickles as that iterator."""

    def __init__(self, items: Any, report: _Report) -> None:
        self._items = items
        self._report = report
        self._drawn = 0
        report(0, False)

    def __iter__(self) -> "_CountingIterator":
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._report(self._drawn, True)
            raise
        drawn = self._drawn = self._drawn + 1
        if drawn == 1 or (drawn >= _FIRST_PROGRESS_COUNT and drawn & (drawn - 1) == 0):
            self._report(drawn, False)
        return item

    def __length_hint__(self) -> Any:
        return self._items.__length_hint__()

    def __reduce__(self) -> Any:
        return self._items.__reduce__()


def install(job: Job, probe: Probe) -> None:
    samplers = _SamplerProbe(job, probe)
    probe.patch_subclasses(Sampler, {"__init__": samplers.on_init})
    job.samplers.patch_class = probe.patch_subclasses(Sampler, {"__iter__": samplers.on_iter})
