"""Records `torch.save` and `torch.load`, and checkpoints that stay in memory after their use."""

import os
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from ....traces.records import events
from ...tracking import safe_inspect
from ...tracking.job import Job
from ...tracking.live_storages import Allocation, address_of, allocation_of
from ...tracking.patching import Handling, Invocation, Probe
from . import breakdown

_MIN_TRACKED_BYTES = 16 << 20
_MAX_TENSORS = 20_000
_MAX_DEPTH = 5
_MAX_TRACKED_CHECKPOINTS = 8

# A checkpoint is judged after this many steps, when windows have shown whether training reads it.
_STEPS_KEPT = 8


@dataclass
class _LoadedCheckpoint:
    stack: int
    step: int
    device: str
    allocations: list[Allocation]
    was_copied: bool = False


class _CheckpointProbe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loaded: list[_LoadedCheckpoint] = []

    def on_save(self, invocation: Invocation) -> Handling:
        yield
        if invocation.error is None and self._job.writer.is_open:
            file = _name_digest(invocation.argument(1, "f"))
            self._job.writer.emit(events.Checkpoint(self._job.current_stack(), file, saved=True))

    def on_load(self, invocation: Invocation) -> Handling:
        yield
        job = self._job
        # A job may load every sample this way. A checkpoint is a dictionary of names.
        if not safe_inspect.is_a(invocation.result, dict) or job.thread.inside(events.Batch):
            return
        stack = job.current_stack()
        job.writer.emit(
            events.Checkpoint(stack, _name_digest(invocation.argument(0, "f")), saved=False)
        )
        tensors = safe_inspect.tensors_in(invocation.result, _MAX_TENSORS, _MAX_DEPTH)
        found = {a.address: a for a in filter(None, map(allocation_of, tensors))}.values()
        if sum(a.size for a in found) >= _MIN_TRACKED_BYTES and not invocation.kwargs.get("mmap"):
            loaded = _LoadedCheckpoint(stack, job.steps.step, tensors[0].device.type, list(found))
            self._loaded = [*self._loaded[1 - _MAX_TRACKED_CHECKPOINTS :], loaded]

    def on_load_weights(self, invocation: Invocation) -> Handling:
        yield
        given = safe_inspect.tensors_in(invocation.argument(1, "state_dict"), _MAX_TENSORS, 1)
        addresses = set(map(address_of, given)) if self._loaded else set()
        for loaded in self._loaded:
            if any(a.address in addresses for a in loaded.allocations):
                loaded.was_copied = True
                self._job.allocations.idle.update(a.address for a in loaded.allocations)

    def after_step(self) -> None:
        """Report the checkpoints that were copied into a model, and are still alive but unused."""
        job = self._job
        while self._loaded and job.steps.step >= self._loaded[0].step + _STEPS_KEPT:
            loaded, idle = self._loaded.pop(0), job.allocations.idle
            alive = [a for a in loaded.allocations if a.storage() is not None and a.address in idle]
            idle.difference_update(a.address for a in loaded.allocations)
            if alive and loaded.was_copied:
                in_use = set(
                    map(address_of, [*breakdown.weights(job), *breakdown.optimizer_state(job)])
                )
                if size := sum(a.size for a in alive if a.address not in in_use):
                    job.writer.emit(
                        events.UnusedCheckpoint(loaded.stack, size, loaded.device, _STEPS_KEPT)
                    )


def _name_digest(file: Any) -> int:
    """Return a digest of a file's base name, which survives a change of folder or host."""
    if not isinstance(file, str | os.PathLike):
        return 0
    return zlib.crc32(os.fsencode(os.path.basename(file)))


def install(job: Job, probe: Probe) -> None:
    checkpoints = _CheckpointProbe(job)
    probe.patch(torch.serialization, "save", checkpoints.on_save, torch)
    probe.patch(torch.serialization, "load", checkpoints.on_load, torch)
    probe.patch(torch.nn.Module, "load_state_dict", checkpoints.on_load_weights)
    job.steps.listeners.append((probe.name, checkpoints.after_step))
