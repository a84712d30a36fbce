"""Records where the job seeds a global generator, and the state in which training then finds it.

The call alone proves nothing, since the job may put the old state back. So the state is read at the
next backward pass, and at the one after that, which shows whether training draws from it.
"""

import functools
import random
import sys
import zlib
from collections import Counter
from typing import Any

import torch

from ....traces.records import events
from ... import libraries
from ...core import limits, notices
from ...core.guard import Recorder
from ...core.plans import Plan
from ...core.python_core import Call
from ...schedule import WARMUP_CALLS
from ...tracking import random_states, safe_inspect
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe
from ...tracking.planner import Description, Phase, given
from ...tracking.tensor_reader import TensorReader


class SeedProbe:
    def __init__(
        self, probe: Probe, recorder: Recorder, models: ModelRegistry, tensor_reader: TensorReader
    ) -> None:
        self._probe = probe
        self._recorder = recorder
        self._models = models
        self._may_read = tensor_reader.may_read
        self._calls: Counter[int] = Counter()  # by stack
        self._pending: dict[str, events.GeneratorState] = {}  # each lacks only its state

        self._patch(events.TORCH_GENERATOR, torch.random, "manual_seed", torch)
        self._patch(events.TORCH_GENERATOR, torch.random, "set_rng_state", torch)
        self._patch_outside_torch(events.PYTHON_GENERATOR, random.__name__)
        self._patch_outside_torch(events.NUMPY_GENERATOR, "numpy.random")
        probe.listen(Phase.BEGUN, self._read_states, events.Backward)
        probe.subscribe(notices.Forked, lambda notice: self._calls.clear())

    def _patch(self, generator: str, owner: Any, name: str, *aliases: Any) -> None:
        describe = functools.partial(self._describe, generator)
        self._probe.patch(owner, name, describe, *aliases, cached=True)

    def _patch_outside_torch(self, generator: str, module: str) -> None:
        def patch() -> None:
            if sys.modules.keys().isdisjoint(libraries.COMPILE_SEED_FUNCTIONS):
                self._patch(generator, sys.modules[module], "seed")

        self._probe.when_imported(module, patch)

    def _describe(self, generator: str, description: Description) -> Plan:
        # Checkpointing restores the generators for each recomputation, and a dataset may seed to
        # define a record.
        recorder = self._recorder
        if recorder.core.backward_passes or recorder.is_inside(events.Batch):
            return Plan()
        if self._calls[description.stack] >= WARMUP_CALLS:
            # Before the first event, this must not start a stream for a process that never trains.
            if recorder.writer.is_open:
                reason = f"only the first {WARMUP_CALLS} seeds from each line are followed"
                recorder.writer.unseen(events.SEEDS, reason)
            return Plan()
        description.is_cacheable = False
        stack, seed = description.stack, safe_inspect.integer(given(description.call, 0, "seed"))
        limits.put_bounded(self._calls, stack, self._calls[stack] + 1, limits.MAX_BACKOFF_KEYS)
        self._pending[generator] = events.GeneratorState(stack, generator, seed, 0)
        self._recorder.core.forget_plans()  # so that the next backward is inspected
        return Plan()

    def _read_states(self, call: Call) -> None:
        if not self._pending or not call.event.accumulates or not self._may_read():
            return
        pending, self._pending = self._pending, {}
        for generator, event in pending.items():
            self._recorder.writer.emit(event._replace(state=self._state(generator)))
            if event.stack:
                self._pending[generator] = events.GeneratorState(0, generator, None, 0)
                self._recorder.core.forget_plans()

    def _state(self, generator: str) -> int:
        if generator == events.PYTHON_GENERATOR:
            return random_states.of_python()
        if generator == events.NUMPY_GENERATOR:
            return random_states.of_numpy()
        devices = random_states.of_devices(self._models.all_parameters().tensors())
        return zlib.crc32(devices.to_bytes(4, "little"), random_states.of_torch())


install = SeedProbe
