"""Records samplers that something other than a DataLoader iterates, as in `list(sampler)`."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from ....traces.records import events
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...process.rss import resident_bytes
from ...tracking import safe_inspect
from ...tracking.patching import Probe, after, before
from ...tracking.planner import Description
from ...tracking.sampler_registry import SamplerRegistry
from ...tracking.window_policy import LOADING_CALLS

# Progress is recorded before and after the first item, at this count, and at each doubling of it.
_FIRST_PROGRESS_COUNT = 1 << 14

# Iterators over shorter lists are not wrapped.
_MIN_COUNTED_LIST_LENGTH = 1 << 20
_BUILTIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))

_Report = Callable[[int, bool], None]


class SamplerProbe:
    def __init__(self, probe: Probe, recorder: Recorder, samplers: SamplerRegistry) -> None:
        self._probe = probe
        self._recorder = recorder
        self._samplers = samplers
        probe.patch_subclasses(Sampler, {"__init__": before(self._before_init)})
        samplers.patch_class = probe.patch_subclasses(Sampler, {"__iter__": self._describe_iter})
        site = probe.site(after(self._after_num_samples), is_method=True)
        length: Any = vars(RandomSampler)["num_samples"]
        probe.set(RandomSampler, "num_samples", length.getter(probe.wrap(length.fget, site)))

    def _before_init(self, call: Call) -> None:
        self._samplers.built_at.add(call.args[0], self._recorder.stacks.current_stack())

    def _after_num_samples(self, call: Call) -> None:
        if (length := safe_inspect.integer(call.result)) is not None:
            self._samplers.record_length(call.args[0], length)

    def _after_iter(self, call: Call) -> None:
        is_sequential = type(call.args[0]).__iter__ is SequentialSampler.__iter__
        if is_sequential and type(call.result) in _BUILTIN_ITERATORS:
            self._samplers.record_length(call.args[0], call.result.__length_hint__())

    def _describe_iter(self, description: Description) -> Plan:
        if self._recorder.is_inside(*LOADING_CALLS):
            return Plan(returned=(self._after_iter,))
        writer, pass_id = self._recorder.writer, self._recorder.writer.new_id()
        writer.emit(
            events.SamplerPass(description.stack, self._samplers.id(description.args[0]), pass_id)
        )
        return Plan(returned=(self._after_iter, functools.partial(self._count_items, pass_id)))

    def _count_items(self, pass_id: int, call: Call) -> None:
        def record(items: int, done: bool) -> None:
            progress = events.SamplerProgress(pass_id, items, resident_bytes(), done)
            self._recorder.writer.emit(progress)

        report = functools.partial(self._probe.guard, record)
        # Other iterators may have methods and state that the job relies on.
        iterator = call.result
        if type(iterator) is GeneratorType:
            call.result = _count_generator(iterator, report)
        elif (
            type(iterator) in _BUILTIN_ITERATORS
            and iterator.__length_hint__() >= _MIN_COUNTED_LIST_LENGTH
        ):
            call.result = _CountingIterator(iterator, report)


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


install = SamplerProbe
