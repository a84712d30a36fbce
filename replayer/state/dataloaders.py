"""The progress of each DataLoader, of samplers that the job iterates itself, and checkpoints."""

import math
from dataclasses import dataclass, field

from ...traces.records import definitions, events
from .. import frameworks
from .calls import Call, Location
from .definitions import DefinitionTable

_MAX_FIRST_PASSES = 4
_MAX_SAMPLED_BATCHES = 16
_MAX_SAMPLER_DEPTH = 8


@dataclass(eq=False)
class LoaderEpoch:
    """One iteration over a loader, in which `taken` batches have been drawn so far.

    `orders` maps a number of batches to the hash of the indices drawn up to then. `optimizer` made
    the last update during the epoch. `first_trained` is the position of the first batch that a
    backward followed. `follows` is the loader that was last trained on when the epoch began, and
    it `evaluates` if one of its batches went into a forward that was not for training.
    """

    began: Call[events.LoaderPass]
    number: int
    taken: int = 0
    ended: bool = False
    orders: dict[int, int] = field(default_factory=dict)
    indices: events.Indices | None = None  # the latest
    first_trained: int | None = None
    optimizer: int = 0
    follows: "Loader | None" = None
    evaluates: bool = False

    def repeats(self, other: "LoaderEpoch", fewest_batches: int = 1) -> bool:
        """Whether both epochs drew the same indices in the same order, as far as both are known."""
        shared = max(self.orders.keys() & other.orders.keys(), default=0)
        return shared >= fewest_batches and self.orders[shared] == other.orders[shared]


@dataclass(eq=False)
class Loader:
    """A DataLoader and its progress.

    `trains` is true if a backward ever followed one of its batches, with no other loader's batch in
    between. `samplers` lists its sampler and then those that the sampler wraps. `samples` holds the
    digests of its first batches.
    """

    id: int
    definition: definitions.Loader | None
    built: Location
    samplers: list[tuple[definitions.Sampler, Location]]
    split_at: Location  # where its `Subset` was built
    first_read: Location | None = None
    passes: int = 0
    position: int = 0  # batches taken in the current pass
    batches: int = 0
    trains: bool = False
    current: LoaderEpoch | None = None
    first_passes: list[LoaderEpoch] = field(default_factory=list)
    samples: list[events.Values] = field(default_factory=list)
    shapes: tuple[tuple[int, ...], ...] = ()  # of its first batch
    # Whether a forward got an input with as many elements as one of `shapes`.
    is_used_whole: bool | None = None

    def setting(self, name: str) -> object:
        """Return a sampler's setting, from the outermost sampler that has it."""
        found = (dict(sampler.settings).get(name) for sampler, _ in self.samplers)
        return next((value for value in found if value is not None), None)

    @property
    def shards(self) -> int:
        """The number of ranks between which its samplers are set up to split the data."""
        return max((frameworks.shard_count(sampler) for sampler, _ in self.samplers), default=1)

    @property
    def sources(self) -> int:
        return self.definition.sources if self.definition else 0

    @property
    def sampler_location(self) -> Location:
        """Where the user built its innermost sampler, or else built or read the loader."""
        places = (*(at for _, at in reversed(self.samplers)), self.built, self.first_read)
        return next((at for at in places if at and at.stack), self.built)


@dataclass(eq=False)
class Exhaustion:
    """A run of items drawn from a sampler or a loader, with no training in between.

    The sizes are the process's resident bytes: at the start, after the first item, and at the
    latest sample.
    """

    began: Location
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


class DataLoaders:
    """All of a process's loaders. `exhaustions` holds only those that are still going on."""

    def __init__(self, table: DefinitionTable) -> None:
        self._definitions: DefinitionTable | None = table
        self.loaders: dict[int, Loader] = {}
        self.last_loader: Loader | None = None  # the one whose batch is being worked on
        self.training: Loader | None = None  # the last that a backward followed
        self.sampler_passes = 0
        self.exhaustions: dict[tuple[str, int], Exhaustion] = {}
        # These are set only in a loader's worker process.
        self.worker: events.Worker | None = None
        self.fetches = 0
        self.generators: list[events.WorkerRandom] = []

    def close(self) -> None:
        """Release the definitions, so that a process's summary is small to keep and to pickle."""
        self._definitions = None

    def loader(self, id: int) -> Loader:
        return self.loaders.get(id) or self.loaders.setdefault(id, self._new_loader(id))

    def begin_pass(self, call: Call[events.LoaderPass]) -> None:
        loader = self.loader(call.event.loader)
        loader.passes += 1
        loader.position, loader.current = 0, LoaderEpoch(call, loader.passes, follows=self.training)
        if len(loader.first_passes) < _MAX_FIRST_PASSES:
            loader.first_passes.append(loader.current)
        self.exhaustions["loader", loader.id] = Exhaustion(call, loader=loader.id)

    def on_batch(self, call: Call[events.Batch]) -> None:
        self.last_loader = loader = self.loader(call.event.loader)
        loader.first_read = loader.first_read or Location(call.stack, call.step, call.order)
        loader.position += 1
        loader.batches += 1
        if loader.current is not None:
            loader.current.taken = loader.position

    def end_pass(self, call: Call[events.Batch]) -> Exhaustion | None:
        """End an epoch, and return its exhaustion if nothing was trained during it.

        `call` is the `next` that raised `StopIteration`. It was counted as a batch, which is undone
        here.
        """
        loader = self.loader(call.event.loader)
        loader.position -= 1
        loader.batches -= 1
        if loader.current is not None:
            loader.current.taken, loader.current.ended = loader.position, True
        self.last_loader = None
        if (exhaustion := self.exhaustions.pop(("loader", loader.id), None)) is not None:
            exhaustion.items, exhaustion.done = loader.position, True
        return exhaustion

    def on_indices(self, event: events.Indices) -> None:
        current = self.loader(event.loader).current
        if current is not None:
            current.orders[event.batches], current.indices = event.order, event

    def on_batch_shapes(self, event: events.BatchShapes) -> None:
        if (loader := self.last_loader) is not None:
            loader.shapes = loader.shapes or event.shapes

    def on_batch_sample(self, values: events.Values) -> None:
        """Store a batch's digests. A batch of several dtypes arrives in parts, which are joined."""
        loader = self.last_loader
        if loader is None or loader.batches > _MAX_SAMPLED_BATCHES:
            return
        if len(loader.samples) == loader.batches:
            other = loader.samples.pop()
            parts = (a + b for a, b in zip(other[2:], values[2:], strict=True))
            values = events.Values(0, values.subject, *parts)
        if len(loader.samples) == loader.batches - 1:
            loader.samples.append(values._replace(ticket=0))

    def on_input_shapes(self, event: events.InputShapes) -> None:
        loader = self.last_loader
        if loader is not None and loader.is_used_whole is None and loader.shapes:
            sizes = set(map(math.prod, loader.shapes))
            loader.is_used_whole = any(math.prod(shape) in sizes for shape in event.shapes[:1])

    def record_backward(self) -> tuple[Loader, LoaderEpoch] | None:
        """Mark the current batch's loader as one that trains. Return it if its epoch is new."""
        if (loader := self.last_loader) is None:
            return None
        self.training, loader.trains = loader, True
        if (current := loader.current) is None or current.first_trained is not None:
            return None
        current.first_trained = loader.position
        return loader, current

    def on_forward(self, event: events.Forward) -> None:
        if not event.grad_enabled and self.last_loader and self.last_loader.current:
            self.last_loader.current.evaluates = True

    def record_update(self, optimizer: int) -> None:
        if self.training is not None and (current := self.training.current) is not None:
            current.optimizer = optimizer

    def _new_loader(self, id: int) -> Loader:
        table = self._definitions
        assert table is not None
        found = table.get(definitions.Loader, id)
        samplers: list[tuple[definitions.Sampler, Location]] = []
        sampler = table.get(definitions.Sampler, found.sampler) if found else None
        while sampler is not None and len(samplers) < _MAX_SAMPLER_DEPTH:
            samplers.append((sampler, Location(table.stack(sampler.stack), 0, 0)))
            sampler = table.get(definitions.Sampler, sampler.inner)
        stacks = (found.stack, found.split) if found else (0, 0)
        built, split_at = (Location(table.stack(stack), 0, 0) for stack in stacks)
        return Loader(id, found, built, samplers, split_at)

    def begin_sampling(self, event: events.SamplerPass, location: Location) -> None:
        self.sampler_passes += 1
        self.exhaustions["sampler", event.id] = Exhaustion(location, sampler=event.sampler)

    def on_sampler_progress(self, progress: events.SamplerProgress) -> Exhaustion | None:
        """Update a sampler's exhaustion, and return it if it is now complete."""
        exhaustion = self.exhaustions.get(("sampler", progress.id))
        if exhaustion is None:
            return None
        exhaustion.measure(progress.items, progress.resident)
        exhaustion.done = progress.done
        return self.exhaustions.pop(("sampler", progress.id)) if progress.done else None

    def on_resident_size(self, resident: int) -> None:
        for exhaustion in self.exhaustions.values():
            if exhaustion.loader:
                exhaustion.measure(self.loader(exhaustion.loader).position, resident)

    def record_training(self) -> None:
        """Discard the open exhaustions, since the job is training on what it draws."""
        self.exhaustions.clear()
