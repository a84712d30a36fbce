"""Where each loader stands, and the passes over samplers that no loader made."""

from dataclasses import dataclass

from ..traces import events
from .calls import Call, Moment


@dataclass(eq=False)
class Loader:
    """It `trains` if a backward ever followed one of its batches, before any other loader's."""

    id: int
    passes: int = 0
    position: int = 0  # batches taken in the current pass
    batches: int = 0
    trains: bool = False


@dataclass(eq=False)
class Drain:
    """Items being drawn from a sampler or a loader, with no training in between.

    The sizes are the process's resident bytes: at the start, after the first item, and lately.
    """

    began: Moment
    sampler: int = 0
    loader: int = 0
    items: int = 0
    size_at_start: int | None = None
    size_at_first: int | None = None
    size: int = 0
    done: bool = False

    def measure(self, items: int, resident: int) -> None:
        self.items, self.size = items, resident
        if self.size_at_start is None:
            self.size_at_start = resident
        if self.size_at_first is None and items:
            self.size_at_first = resident


class Data:
    def __init__(self) -> None:
        self.loaders: dict[int, Loader] = {}
        self.last_loader: Loader | None = None  # the one whose batch is being worked on
        self.sampler_passes = 0
        self.drains: dict[tuple[str, int], Drain] = {}

    def loader(self, id: int) -> Loader:
        return self.loaders.get(id) or self.loaders.setdefault(id, Loader(id))

    def begin_pass(self, call: Call[events.LoaderPass]) -> None:
        loader = self.loader(call.event.loader)
        loader.passes += 1
        loader.position = 0
        self.drains["loader", loader.id] = Drain(call, loader=loader.id)

    def take_batch(self, call: Call[events.Batch]) -> None:
        self.last_loader = loader = self.loader(call.event.loader)
        loader.position += 1
        loader.batches += 1

    def end_pass(self, call: Call[events.Batch]) -> Drain | None:
        loader = self.loader(call.event.loader)
        loader.position -= 1
        loader.batches -= 1
        self.last_loader = None
        if (drain := self.drains.pop(("loader", loader.id), None)) is not None:
            drain.items, drain.done = loader.position, True
        return drain

    def begin_sampling(self, event: events.SamplerPass, moment: Moment) -> None:
        self.sampler_passes += 1
        self.drains["sampler", event.id] = Drain(moment, sampler=event.sampler)

    def take_progress(self, progress: events.SamplerProgress) -> Drain | None:
        """Returns the drain if this ends it."""
        drain = self.drains.get(("sampler", progress.id))
        if drain is None:
            return None
        drain.measure(progress.items, progress.resident)
        drain.done = progress.done
        return self.drains.pop(("sampler", progress.id)) if progress.done else None

    def take_memory(self, resident: int) -> None:
        for drain in self.drains.values():
            if drain.loader:
                drain.measure(self.loader(drain.loader).position, resident)

    def note_training(self) -> None:
        """What is being drawn is being used."""
        self.drains.clear()
