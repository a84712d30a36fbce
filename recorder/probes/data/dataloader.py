"""Records each pass over a DataLoader, and each batch."""

from collections import Counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from ....traces.records import definitions, events
from ...core import limits, notices
from ...core.exceptions import type_name
from ...core.guard import Recorder
from ...core.interface import ticks
from ...core.plans import IfStepIsLong, Plan
from ...core.python_core import Call
from ...schedule import SECONDS_BETWEEN_MEMORY_SAMPLES_IN_LONG_STEP, WARMUP_CALLS, is_due
from ...torch_compat import LoaderIterator
from ...tracking import safe_inspect
from ...tracking.patching import Probe, after
from ...tracking.planner import Description, Phase
from ...tracking.safe_inspect import IdentityMap
from ...tracking.sampler_registry import SamplerRegistry, inner_sampler
from ...tracking.tensor_reader import TensorReader
from .dataset_views import ViewDescriber

_MAX_TENSORS = 8
_MAX_SAMPLER_DEPTH = 8


class LoaderProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        samplers: SamplerRegistry,
        tensor_reader: TensorReader,
    ) -> None:
        self._recorder = recorder
        self._writer = recorder.writer
        self._samplers = samplers
        self._tensor_reader = tensor_reader
        self._built_at: IdentityMap[int] = IdentityMap()
        self._loaders: IdentityMap[int] = IdentityMap()
        self._batches: Counter[int] = Counter()
        self._sampled_step = -1
        self._views = ViewDescriber()
        self._if_step_is_long = IfStepIsLong(
            ticks(SECONDS_BETWEEN_MEMORY_SAMPLES_IN_LONG_STEP),
            probe.callback(lambda call: recorder.publish(notices.LongStep())),
        )

        probe.patch(DataLoader, "__init__", after(self._after_init))
        probe.patch(Subset, "__init__", after(self._after_subset))
        probe.patch(DataLoader, "__iter__", self._describe_pass)
        probe.patch(LoaderIterator, "__next__", self._describe_batch, cached=True)
        probe.listen(Phase.ENDING, self._inspect_batch, events.Batch)

    def _after_init(self, call: Call) -> None:
        loader = call.args[0]
        self._built_at.add(loader, self._recorder.stacks.current_stack())
        for name in ("sampler", "batch_sampler"):
            self._samplers.adopt(safe_inspect.attributes(loader).get(name))

    def _after_subset(self, call: Call) -> None:
        self._built_at.add(call.args[0], self._recorder.stacks.current_stack())

    def _describe_pass(self, description: Description) -> Plan:
        loader = description.args[0]
        call = events.LoaderPass(description.stack, self._id(loader), _epoch(_sampler(loader)))
        return Plan(call, returned=(self._register_iterator,))

    def _register_iterator(self, call: Call) -> None:
        if self._samplers.loader_ids.get(call.result) is None:
            self._samplers.loader_ids.add(call.result, call.event.loader)

    def _describe_batch(self, description: Description) -> Plan:
        loader = self._samplers.loader_ids.get(description.args[0]) or 0
        return Plan(
            events.Batch(description.stack, loader),
            returned=(self._if_step_is_long,),
            raised=(self._record_exhaustion,),
        )

    def _record_exhaustion(self, call: Call) -> None:
        if isinstance(call.error, StopIteration):
            self._writer.emit(events.LoaderEnd())

    def _inspect_batch(self, call: Call) -> None:
        if call.error is None and self._is_due(call.event.loader):
            self._sampled_step = self._recorder.core.step
            tensors = safe_inspect.tensors_in(call.result, _MAX_TENSORS)
            self._writer.emit(events.BatchShapes(tuple(map(safe_inspect.shape_of, tensors))))
            self._tensor_reader.values(events.BATCH, enumerate(tensors), range(len(tensors)))

    def _is_due(self, loader: int) -> bool:
        """Count a batch, and return whether to sample its shapes and values.

        A loader's first batches are all sampled, which is two from each of eight workers.
        """
        if loader in self._batches or len(self._batches) < limits.MAX_LOADERS:
            self._batches[loader] += 1
        step = self._recorder.core.step
        is_early = 0 < self._batches[loader] <= WARMUP_CALLS
        return is_early or (self._sampled_step != step and is_due(step))

    def _id(self, loader: Any) -> int:
        if (known := self._loaders.get(loader)) is not None:
            return known
        known = self._loaders.add(loader, self._writer.new_id())
        sampler = _sampler(loader)
        self._writer.define(
            definitions.Loader(
                known,
                self._built_at.get(loader) or 0,
                type_name(type(loader)),
                type_name(type(loader.dataset)),
                self._samplers.id(sampler) if sampler is not None else 0,
                safe_inspect.integer(loader.batch_size),
                safe_inspect.integer(loader.num_workers) or 0,
                bool(loader.drop_last),
                split=self._built_at.get(loader.dataset) or 0,
                **self._views.describe(loader),
            )
        )
        return known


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


install = LoaderProbe
