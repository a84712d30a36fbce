"""The part of a replay that follows data, memory and the other ranks."""

from collections.abc import Callable
from typing import Any

from ...traces.records import definitions, events
from ..state.calls import TRAINING_CALLS, Call, Location
from ..state.memory import LeakSite
from ..state.op_window import Window
from ..state.replicas import Wrapper
from ..state.training_state import State
from .observer import Observer


class Resources:
    """`moment` turns a stack's id into the present moment."""

    def __init__(self, state: State, observer: Observer, moment: Callable[[int], Location]) -> None:
        self._state = state
        self._observer = observer
        self._moment = moment
        data, memory = state.data, state.memory
        self.handlers: dict[type, Callable[[Any], None]] = {
            events.LoaderEnd: self._loader_end,
            events.SamplerProgress: self._sampler_progress,
            events.Indices: data.take_indices,
            events.BatchShapes: data.take_batch_shapes,
            events.InputShapes: self._input_shapes,
            events.Checkpoint: lambda e: data.take_checkpoint(e, moment(e.stack), state.time),
            events.Worker: self._worker,
            events.Fetched: self._fetched,
            events.WorkerRandom: data.generators.append,
            events.HostMemory: self._host_memory,
            events.DeviceMemory: self._device_memory,
            events.MemoryUse: memory.take_use,
            events.LargeTensor: lambda event: memory.largest.append(event),
            events.LeakedAllocations: self._survivors,
            events.LeakReleased: memory.take_release,
            events.GraphsAlive: lambda event: observer.on_graphs_alive(event, moment(event.stack)),
            events.UnusedCheckpoint: lambda event: observer.on_unused_checkpoint(
                event, moment(event.stack)
            ),
            events.Replicated: self._replicated,
            events.GradientSync: self._gradient_sync,
            events.GroupProgress: lambda e: state.collectives.progress.update({e.name: e}),
        }

    def begin(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if type(event) in TRAINING_CALLS:
            state.data.note_training()
        elif isinstance(event, events.LoaderPass):
            state.data.begin_pass(call)
        elif isinstance(event, events.Batch):
            state.data.take_batch(call)
        elif isinstance(event, events.LoadWeights):
            state.data.note_weights_loaded()
        elif isinstance(event, events.InitProcessGroup):
            state.collectives.generation += 1
        elif isinstance(event, events.Collective):
            if state.window is not None:
                state.window.note_collective(event)
            state.collectives.on_collective(call, state.definitions)
            state.replicas.take_collective(call, self._ranks(event.group), state.parameters)

    def take_window(self, window: Window) -> None:
        state = self._state
        if groups := state.definitions.all(definitions.ProcessGroup):
            ranks = {group.id: group.ranks for group in groups}
            state.replicas.take_window(window, ranks, state.parameters)

    def _ranks(self, group: int) -> tuple[int, ...]:
        found = self._state.definitions.get(definitions.ProcessGroup, group)
        return found.ranks if found else ()

    def _loader_end(self, event: events.LoaderEnd) -> None:
        call = self._state.calls.innermost
        is_batch = call is not None and isinstance(call.event, events.Batch)
        if call is not None and is_batch and (drain := self._state.data.end_pass(call)):
            self._observer.on_exhaustion(drain)

    def _sampler_progress(self, event: events.SamplerProgress) -> None:
        if drain := self._state.data.take_progress(event):
            self._observer.on_exhaustion(drain)

    def _input_shapes(self, event: events.InputShapes) -> None:
        self._state.data.take_input_shapes(event)
        self._observer.on_input(event)

    def _worker(self, event: events.Worker) -> None:
        self._state.data.worker = event

    def _fetched(self, event: events.Fetched) -> None:
        self._state.data.fetches = event.batches

    def _host_memory(self, event: events.HostMemory) -> None:
        self._state.memory.take_host(event, self._state.iteration)
        self._state.data.take_memory(event.resident)
        self._observer.on_memory()

    def _device_memory(self, event: events.DeviceMemory) -> None:
        self._state.memory.take_device(event, self._state.iteration)
        self._observer.on_memory()

    def _survivors(self, event: events.LeakedAllocations) -> None:
        sites = self._state.memory.leak_searches.setdefault(self._state.iteration, [])
        sites.append(LeakSite(self._moment(event.stack), event))

    def _replicated(self, event: events.Replicated) -> None:
        parameters = self._state.definitions.mask(event.parameters)
        wrapper = Wrapper(self._moment(event.stack), parameters, event.finds_unused)
        self._state.replicas.take_wrapper(event, wrapper, self._ranks(event.group))

    def _gradient_sync(self, event: events.GradientSync) -> None:
        if (wrapper := self._state.replicas.wrappers.get(event.module)) is not None:
            wrapper.syncs = event.enabled
