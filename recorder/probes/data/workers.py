"""Records a DataLoader worker's identity, its progress, and the random generators it draws from."""

import functools
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ....traces.records import definitions, events
from ...core import notices
from ...core.exceptions import type_name
from ...core.guard import WRITER_PROBE, Recorder
from ...core.python_core import Call
from ...schedule import Backoff
from ...settings import PROBES
from ...torch_compat import FetcherBase, IterableFetcher, MapFetcher, require
from ...tracking import safe_inspect
from ...tracking.patching import Probe
from ...tracking.planner import Phase

# Limits on the search for generators among a dataset's attributes, such as its transforms.
_MAX_DEPTH = 4
_MAX_OBJECTS = 256
_MAX_MEMBERS = 16


class WorkerProbe:
    def __init__(self, probe: Probe, recorder: Recorder) -> None:
        require(FetcherBase, MapFetcher, IterableFetcher)
        self._recorder = recorder
        self._probe = probe
        self._backoff = Backoff()
        self._fetches = 0
        # Workers are started anew for every epoch, and only some epochs are recorded. A forked
        # worker inherits this decision.
        self._should_record = True
        self._is_watching = False
        FetcherBase.__init__ = self._watch_construction(FetcherBase.__init__)
        probe.listen(Phase.BEFORE, self._before_pass, events.LoaderPass)

    def _before_pass(self, call: Call) -> None:
        self._should_record = self._backoff.is_due(call.event.stack)

    def _watch_construction(self, original: Callable[..., None]) -> Callable[..., None]:
        """Patch `fetch` once a worker makes its fetcher, so that the main process pays nothing."""

        @functools.wraps(original)
        def __init__(*args: Any, **kwargs: Any) -> None:
            if get_worker_info() is not None and self._should_record and not self._is_watching:
                self._is_watching = True
                for fetcher in (MapFetcher, IterableFetcher):
                    fetcher.fetch = self._watch(fetcher.fetch)
            original(*args, **kwargs)

        return __init__

    def _watch(self, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(original)
        def watched_fetch(fetcher: Any, index: Any) -> Any:
            before = None if self._fetches else self._probe.guard(self._begin, fetcher.dataset)
            batch = original(fetcher, index)
            self._fetches += 1
            self._probe.guard(self._after_fetch, fetcher.dataset, before)
            return batch

        return watched_fetch

    def _begin(self, dataset: Any) -> dict[str, int]:
        """Start the worker's stream before its first batch, and return its generators' states."""
        recorder, info = self._recorder, get_worker_info()
        assert info is not None
        if not recorder.writer.is_open:
            recorder.writer.start_worker()
            recorder.stacks.reset()
            recorder.unsubscribe_all(notices.Exiting)  # the model is the parent's
            for name in {*PROBES, WRITER_PROBE}.difference(recorder.off):
                recorder.writer.define(definitions.ProbeOn(name))
        iterable = safe_inspect.is_a(dataset, IterableDataset)
        recorder.writer.emit(
            events.Worker(info.id, info.num_workers, type_name(type(dataset)), iterable)
        )
        recorder.publish(notices.BatchesFetched(0))
        return dict(_generator_states(dataset))

    def _after_fetch(self, dataset: Any, before: dict[str, int] | None) -> None:
        for name, after in _generator_states(dataset) if before else ():
            if before and before.get(name, after) != after:
                self._recorder.writer.emit(events.WorkerRandom(name, before[name], after))
        self._recorder.publish(notices.BatchesFetched(self._fetches))


def _generator_states(dataset: Any) -> Iterator[tuple[str, int]]:
    """Yield a name and a digest of the state for each generator that a dataset may use."""
    yield "torch's global generator", _state_of(torch.default_generator) or 0
    yield "the random module", zlib.crc32(repr(random.getstate()).encode())
    if (module := sys.modules.get("numpy.random")) is not None:
        yield "numpy.random", _state_of(module.mtrand._rand) or 0
    pending = [("dataset", dataset, 0)]
    for path, value, depth in pending:
        if (state := _state_of(value)) is not None:
            yield path, state
        elif depth < _MAX_DEPTH and len(pending) < _MAX_OBJECTS:
            pending += [(path + step, member, depth + 1) for step, member in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    """Return the items or attributes of a value, each with the suffix that its path gets."""
    if type(value) in (list, tuple):
        return (
            [(f"[{n}]", item) for n, item in enumerate(value)] if len(value) <= _MAX_MEMBERS else []
        )
    is_instance = not safe_inspect.is_a(value, (type, type(sys), torch.Tensor))
    fields = safe_inspect.attributes(value) if is_instance else {}
    return [(f".{name}", member) for name, member in list(fields.items())[: 4 * _MAX_MEMBERS]]


def _state_of(value: Any) -> int | None:
    """Return a digest of a generator's state, or None if the value is not a generator."""
    if type(value) is torch.Generator and value.device.type == "cpu":
        return zlib.crc32(bytes(value.get_state().tolist()))
    if type(value) is random.Random:
        return zlib.crc32(repr(value.getstate()).encode())
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and type(value) in (numpy.Generator, numpy.RandomState):
        state = (
            value.bit_generator.state if type(value) is numpy.Generator else value.get_state(False)
        )
        parts = (getattr(part, "tolist", lambda p=part: p)() for part in state["state"].values())
        return zlib.crc32(repr(list(parts)).encode())
    return None


install = WorkerProbe
