"""Records `torch.save` and `torch.load`, and checkpoints that stay in memory after their use."""

import os
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from ....traces.records import events
from ...core import notices
from ...core.guard import Recorder
from ...core.python_core import Call
from ...tracking import safe_inspect
from ...tracking.live_storages import Allocation, AllocationTracker, address_of, allocation_of
from ...tracking.model_registry import ModelRegistry
from ...tracking.patching import Probe, after
from ...tracking.planner import given
from . import breakdown

_MIN_TRACKED_BYTES = 16 << 20
_MAX_TENSORS = 20_000
_MAX_DEPTH = 5
_MAX_TRACKED_CHECKPOINTS = 8


@dataclass
class _LoadedCheckpoint:
    stack: int
    step: int
    device: str
    allocations: list[Allocation]
    was_copied: bool = False


class CheckpointProbe:
    def __init__(
        self,
        probe: Probe,
        recorder: Recorder,
        models: ModelRegistry,
        allocations: AllocationTracker,
    ) -> None:
        self._recorder = recorder
        self._writer = recorder.writer
        self._models = models
        self._idle = allocations.idle
        self._loaded: list[_LoadedCheckpoint] = []
        probe.patch(torch.serialization, "save", after(self._after_save), torch)
        probe.patch(torch.serialization, "load", after(self._after_load), torch)
        probe.patch(torch.nn.Module, "load_state_dict", after(self._after_load_weights))
        probe.subscribe(notices.StepEnded, self._after_step)

    def _after_save(self, call: Call) -> None:
        if self._writer.is_open:
            stack, file = self._recorder.stacks.current_stack(), _name_digest(given(call, 1, "f"))
            self._writer.emit(events.Checkpoint(stack, file, saved=True))

    def _after_load(self, call: Call) -> None:
        # A job may load every sample this way. A checkpoint is a dictionary of names.
        if not safe_inspect.is_a(call.result, dict) or self._recorder.is_inside(events.Batch):
            return
        stack, step = self._recorder.stacks.current_stack(), self._recorder.core.step
        self._writer.emit(events.Checkpoint(stack, _name_digest(given(call, 0, "f")), saved=False))
        tensors = safe_inspect.tensors_in(call.result, _MAX_TENSORS, _MAX_DEPTH)
        found = {a.address: a for a in filter(None, map(allocation_of, tensors))}.values()
        if sum(a.size for a in found) >= _MIN_TRACKED_BYTES and not call.kwargs.get("mmap"):
            loaded = _LoadedCheckpoint(stack, step, tensors[0].device.type, list(found))
            self._loaded = [*self._loaded[1 - _MAX_TRACKED_CHECKPOINTS :], loaded]

    def _after_load_weights(self, call: Call) -> None:
        if not self._loaded:
            return
        tensors = safe_inspect.tensors_in(given(call, 1, "state_dict"), _MAX_TENSORS, 1)
        addresses = set(map(address_of, tensors))
        for loaded in self._loaded:
            if any(a.address in addresses for a in loaded.allocations):
                loaded.was_copied = True
                self._idle.update(a.address for a in loaded.allocations)

    def _after_step(self, notice: notices.StepEnded) -> None:
        """Report the checkpoints that were copied into a model, and are still alive but unused."""
        models, idle, steps = self._models, self._idle, events.STEPS_UNTIL_CHECKPOINT_IS_JUDGED
        while self._loaded and notice.step >= self._loaded[0].step + steps:
            loaded = self._loaded.pop(0)
            alive = [a for a in loaded.allocations if a.storage() is not None and a.address in idle]
            idle.difference_update(a.address for a in loaded.allocations)
            if alive and loaded.was_copied:
                held = [*breakdown.weights(models), *breakdown.optimizer_state(models)]
                in_use = set(map(address_of, held))
                if size := sum(a.size for a in alive if a.address not in in_use):
                    self._writer.emit(
                        events.UnusedCheckpoint(loaded.stack, size, loaded.device, steps)
                    )


def _name_digest(file: Any) -> int:
    """Return a digest of a file's base name, which survives a change of folder or host."""
    if not isinstance(file, str | os.PathLike):
        return 0
    return zlib.crc32(os.fsencode(os.path.basename(file)))


install = CheckpointProbe
