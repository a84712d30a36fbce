"""Applies the events about data loading, memory and other ranks to the state."""

from collections.abc import Callable
from typing import Any

from ...traces.records import definitions, events
from ..state import reductions
from ..state.calls import TRAINING_CALLS, Call, Location
from ..state.checkpoints import Resumption, Save, Setup
from ..state.memory import LeakSite
from ..state.op_window import Window
from ..state.replicas import Wrapper
from ..state.training_state import State
from .observer import Observer


class DataMemoryEvents:
    """The event handlers for loaders, samplers, checkpoints, memory and collectives.

    `locate` turns a stack's id into a `Location` at the current event.
    """

    def __init__(self, state: State, observer: Observer, locate: Callable[[int], Location]) -> None:
        self._state = state
        self._observer = observer
        self._locate = locate
        data, memory = state.data, state.memory
        self.handlers: dict[type, Callable[[Any], None]] = {
            events.LoaderEnd: self._loader_end,
            events.SamplerProgress: self._sampler_progress,
            events.Indices: data.on_indices,
            events.BatchIndices: state.batches.on_indices,
            events.BatchShapes: data.on_batch_shapes,
            events.InputShapes: self._input_shapes,
            events.Checkpoint: self._checkpoint,
            events.SavedOptimizer: state.checkpoints.on_saved_optimizer,
            events.SavedSchedule: state.checkpoints.on_saved_schedule,
            events.WeightsLoaded: self._weights_loaded,
            events.Worker: self._worker,
            events.Fetched: self._fetched,
            events.WorkerRandom: data.generators.append,
            events.HostMemory: self._host_memory,
            events.DeviceMemory: self._device_memory,
            events.MemoryUse: memory.on_memory_use,
            events.LargeTensor: lambda event: memory.largest.append(event),
            events.LeakedAllocations: self._leaked_allocations,
            events.LeakReleased: memory.on_leak_released,
            events.GraphsAlive: lambda event: observer.on_graphs_alive(event, locate(event.stack)),
            events.UnusedCheckpoint: lambda event: observer.on_unused_checkpoint(
                event, locate(event.stack)
            ),
            events.Replicated: self._replicated,
            events.LeftLocal: self._left_local,
            events.TensorParallel: lambda event: state.replicas.on_plan(
                event, self._ranks(event.group), locate(event.stack)
            ),
            events.GradientSync: self._gradient_sync,
            events.GroupProgress: lambda e: state.collectives.progress.update({e.name: e}),
        }

    def on_call(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if type(event) in TRAINING_CALLS:
            state.data.record_training()
            state.batches.on_use()
        elif isinstance(event, events.LoaderPass):
            state.data.begin_pass(call)
        elif isinstance(event, events.Batch):
            state.data.on_batch(call)
            state.batches.on_batch(call, state.data.loader(event.loader).current)
            state.replicas.on_batch(is_drawn=True)
        elif isinstance(event, events.LoadWeights):
            parameters = state.definitions.mask(event.parameters)
            state.parameters.on_load(parameters)
            state.checkpoints.on_weights_loaded(call, parameters)
        elif isinstance(event, events.InitProcessGroup):
            state.collectives.generation += 1
        elif isinstance(event, events.Collective):
            if state.window is not None:
                state.window.record_collective(event)
            if place := state.collectives.on_collective(call, state.definitions, state.rank or 0):
                state.timing.on_collective(event, *place, state.time)
            state.replicas.on_collective(call, self._ranks(event.group), state.last_backward)

    def on_window(self, window: Window) -> None:
        state = self._state
        if groups := state.definitions.all(definitions.ProcessGroup):
            ranks = {group.id: group.ranks for group in groups}
            state.replicas.on_reductions(reductions.of_gradients(window), ranks)

    def _checkpoint(self, event: events.Checkpoint) -> None:
        state, at = self._state, self._locate(event.stack)
        if not event.saved:
            state.checkpoints.on_read(
                Resumption(at, event.file, state.time), state.gradients.ever_written
            )
            return
        save = Save(at, event.file, state.time)
        save.setups = [Setup.of(o) for o in state.optimizers.holding(-1) if o.updates]
        if state.data.training is not None and (during := state.data.training.current):
            save.during, save.taken = during, 0 if during.ended else during.taken
        state.checkpoints.on_save(save)

    def _weights_loaded(self, event: events.WeightsLoaded) -> None:
        self._state.checkpoints.on_keys_missing(self._state.definitions.mask(event.missing))

    def _ranks(self, group: int) -> tuple[int, ...]:
        """Return the members of a process group."""
        found = self._state.definitions.get(definitions.ProcessGroup, group)
        return found.ranks if found else ()

    def _loader_end(self, event: events.LoaderEnd) -> None:
        """Handle the `StopIteration` of the `next(loader)` call that is open."""
        self._state.replicas.on_batch(is_drawn=False)
        call = self._state.calls.innermost
        is_batch = call is not None and isinstance(call.event, events.Batch)
        if call is not None and is_batch and (exhaustion := self._state.data.end_pass(call)):
            self._observer.on_exhaustion(exhaustion)

    def _sampler_progress(self, event: events.SamplerProgress) -> None:
        if exhaustion := self._state.data.on_sampler_progress(event):
            self._observer.on_exhaustion(exhaustion)

    def _input_shapes(self, event: events.InputShapes) -> None:
        self._state.data.on_input_shapes(event)
        self._observer.on_input(event)

    def _worker(self, event: events.Worker) -> None:
        self._state.data.worker = event

    def _fetched(self, event: events.Fetched) -> None:
        self._state.data.fetches = event.batches

    def _host_memory(self, event: events.HostMemory) -> None:
        self._state.memory.on_host_memory(event, self._state.iteration)
        self._state.data.on_resident_size(event.resident)
        self._observer.on_memory()

    def _device_memory(self, event: events.DeviceMemory) -> None:
        self._state.memory.on_device_memory(event, self._state.iteration)
        self._observer.on_memory()

    def _leaked_allocations(self, event: events.LeakedAllocations) -> None:
        site = LeakSite(self._locate(event.stack), event, self._locate(event.keeper))
        self._state.memory.on_leak(site, self._state.iteration)

    def _replicated(self, event: events.Replicated) -> None:
        parameters = self._state.definitions.mask(event.parameters)
        ranks = self._ranks(event.group)
        wrapper = Wrapper(self._locate(event.stack), parameters, event.finds_unused, ranks)
        self._state.replicas.on_wrapper(event.module, wrapper)

    def _left_local(self, event: events.LeftLocal) -> None:
        parameters = self._state.definitions.mask(event.parameters)
        self._state.replicas.left_local[parameters] = self._locate(event.stack)

    def _gradient_sync(self, event: events.GradientSync) -> None:
        if (wrapper := self._state.replicas.wrappers.get(event.module)) is not None:
            wrapper.syncs = event.enabled
