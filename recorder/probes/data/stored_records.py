"""Checks whether fetching a record alters the dataset's own copy of it.

A few records of a dataset's first batch are digested before and after the fetch. A cache that is
being filled changes too, but only once. So the records that changed are watched until they are
fetched again, and that one fetch is traced line by line, to find the line that writes to them.
"""

import ctypes
import functools
import math
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from ....traces.records import events
from ...core.guard import Recorder
from ...schedule import Backoff
from ...torch_compat import MapFetcher, require
from ...tracking import safe_inspect
from ...tracking.patching import Probe
from ...tracking.safe_inspect import IdentityMap
from . import dataset_views

_MAX_RECORDS = 8
_MAX_FIELDS = 32
_MAX_BYTES = 4 << 20  # of one array of one record
_TRACING_SECONDS = 1.0

# An array with fewer numbers for each record is more likely a table of statistics than data.
_MIN_ELEMENTS = 4


class _Place(NamedTuple):
    """One array of a record. Another that takes its place has another address."""

    record: int
    attribute: str
    address: int


_Digests = dict[_Place, int]


class StoredRecordProbe:
    def __init__(self, probe: Probe, recorder: Recorder) -> None:
        require(MapFetcher)
        self._probe = probe
        self._recorder = recorder
        self._backoff = Backoff()
        self._altered_once: IdentityMap[set[int]] = IdentityMap()  # by dataset

        @functools.wraps(MapFetcher.__init__)
        def __init__(fetcher: Any, *args: Any, **kwargs: Any) -> None:
            super(MapFetcher, fetcher).__init__(*args, **kwargs)
            probe.guard(self._watch, fetcher)

        if "__init__" not in vars(MapFetcher):
            probe.set(MapFetcher, "__init__", __init__)

    def _watch(self, fetcher: Any) -> None:
        altered, kind = self._altered_once.get(fetcher.dataset), type(fetcher.dataset)
        if altered or (
            altered is None and kind.__weakrefoffset__ and self._backoff.is_due(id(kind))
        ):
            fetcher.fetch = functools.partial(self._fetch, weakref.ref(fetcher))

    def _fetch(self, reference: Callable[[], Any], index: Any) -> Any:
        fetcher, guard = reference(), self._probe.guard
        before, writer = guard(self._begin, fetcher, index) or (None, None)
        try:
            return type(fetcher).fetch(fetcher, index)
        finally:
            if writer is not None:
                writer.stop()
            if before is not None:
                guard(self._end, fetcher.dataset, before, writer)

    def _begin(self, fetcher: Any, index: Any) -> "tuple[_Digests, _WriterSearch | None] | None":
        dataset = fetcher.dataset
        indices = [i for i in (index if type(index) is list else [index]) if type(i) is int]
        if (altered := self._altered_once.get(dataset)) is None:
            return _digests(dataset, indices[:_MAX_RECORDS]), None
        if not altered:
            del fetcher.fetch
        if not (again := list(altered.intersection(indices))[:1]):
            return None
        before = _digests(dataset, again)
        return before, _WriterSearch(self._probe, self._recorder, dataset, before)

    def _end(self, dataset: Any, before: _Digests, writer: "_WriterSearch | None") -> None:
        changed = _changed(dataset, before)
        self._altered_once.add(dataset, set() if writer else {place.record for place in changed})
        if before and self._recorder.writer.is_open:
            name = changed[0].attribute if changed and writer else ""
            self._recorder.writer.emit(events.StoredRecord(writer.stack if writer else 0, name))


class _WriterSearch:
    """Traces the functions that a fetch calls, until a line has changed the record."""

    def __init__(self, probe: Probe, recorder: Recorder, dataset: Any, before: _Digests) -> None:
        self._probe, self._stacks = probe, recorder.stacks
        self._dataset, self._before = dataset, before
        self._deadline = time.monotonic() + _TRACING_SECONDS
        self._line: list[tuple[str, int]] = []  # the last of the user's that began
        self.stack = 0
        if sys.gettrace() is None:  # or else a debugger or a coverage tool has it
            sys.settrace(self._trace)

    def stop(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._trace if self._probe.guard(self._follows, frame, event) else None

    def _follows(self, frame: FrameType, event: str) -> bool:
        if self.stack or time.monotonic() > self._deadline or not self._stacks.is_users(frame):
            return False
        if self._line and _changed(self._dataset, self._before):
            self.stack = self._stacks.of_lines(self._line)
            return False
        running = frame.f_back if event == "return" else frame
        if running is not None and self._stacks.is_users(running):
            self._line = [(running.f_code.co_filename, running.f_lineno)]
        return True


def _changed(dataset: Any, before: _Digests) -> list[_Place]:
    now = _digests(dataset, list({place.record for place in before}))
    return [place for place, digest in before.items() if now.get(place, digest) != digest]


def _digests(dataset: Any, indices: list[int]) -> _Digests:
    found = {}
    for index in indices:
        try:
            ((source, (own,)),) = dataset_views.by_source(dataset, [index])
        except dataset_views.UNRESOLVED:
            continue
        for name, stored in list(safe_inspect.attributes(source).items())[:_MAX_FIELDS]:
            for address, size in _arrays(stored, own):
                contents = ctypes.string_at(address, min(size, _MAX_BYTES))
                found[_Place(index, name, address)] = zlib.crc32(contents)
    return found


def _arrays(stored: Any, index: int) -> Iterator[tuple[int, int]]:
    """Yield the memory of one record, from an array of all records, or a list or dict of them."""
    if type(stored) is dict or type(stored) is list:
        is_there = index in stored if type(stored) is dict else 0 <= index < len(stored)
        record = stored[index] if is_there else ()
        parts = list(record.values()) if type(record) is dict else record
        arrays = parts[:_MAX_FIELDS] if type(parts) in (list, tuple) else [record]
        yield from filter(None, map(_memory_of, arrays))
    elif (memory := _memory_of(stored)) and stored.ndim and 0 <= index < len(stored):
        size = memory[1] // len(stored)
        if math.prod(stored.shape[1:]) >= _MIN_ELEMENTS:
            yield memory[0] + index * size, size


def _memory_of(value: Any) -> tuple[int, int] | None:
    """Return the address and size of a contiguous array, unless its memory could be unmapped."""
    if type(value) is torch.Tensor and value.is_cpu and safe_inspect.has_own_storage(value):
        storage = value.untyped_storage()
        is_safe = (storage.resizable() or storage.is_shared()) and storage.nbytes() >= value.nbytes
        return (value.data_ptr(), value.nbytes) if is_safe and value.is_contiguous() else None
    if type(value).__name__ == "ndarray" and value.flags.c_contiguous:
        owner = value if value.base is None else value.base
        if type(owner) is type(value) and owner.flags.owndata:
            return value.ctypes.data, value.nbytes
    return None


install = StoredRecordProbe
