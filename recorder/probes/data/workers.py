"""Records a DataLoader worker's identity and progress, and the state of its copy of the dataset."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ....traces.records import definitions, events
from ...core import notices
from ...core.exceptions import type_name
from ...core.guard import WRITER_PROBE, Recorder
from ...core.python_core import Call
from ...schedule import Backoff
from ...settings import PROBES
from ...torch_compat import FetcherBase, IterableFetcher, MapFetcher, require
from ...tracking import random_states, safe_inspect
from ...tracking.patching import Probe
from ...tracking.planner import Phase
from ...tracking.safe_inspect import IdentityMap
from . import dataset_attributes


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
        self._loader = 0  # of the latest pass
        self._is_watching = False
        self._workers_settings: IdentityMap[dict[str, Any]] = IdentityMap()  # by loader
        probe.set(FetcherBase, "__init__", self._watch_construction(FetcherBase.__init__))
        probe.listen(Phase.BEFORE, self._before_pass, events.LoaderPass)

    def _before_pass(self, call: Call) -> None:
        self._should_record = self._backoff.is_due(call.event.stack)
        loader, self._loader = call.args[0], call.event.loader
        fields = safe_inspect.attributes(loader)
        if not fields.get("persistent_workers"):
            return
        now, theirs = (
            dataset_attributes.settings(loader.dataset),
            self._workers_settings.get(loader),
        )
        if theirs is None or fields.get("_iterator") is None:
            self._workers_settings.add(loader, now)
        else:
            # NaN differs from itself.
            stale = (path for path in now if repr(theirs.get(path, now[path])) != repr(now[path]))
            self._recorder.writer.emit(events.WorkersReused(call.event.loader, next(stale, "")))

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
            events.Worker(
                info.id, info.num_workers, type_name(type(dataset)), iterable, self._loader
            )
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
    yield events.TORCH_GENERATOR, random_states.of_torch()
    yield events.PYTHON_GENERATOR, random_states.of_python()
    yield events.NUMPY_GENERATOR, random_states.of_numpy()
    for path, value in dataset_attributes.walk(dataset):
        if (state := random_states.of(value)) is not None:
            yield path, state


install = WorkerProbe
