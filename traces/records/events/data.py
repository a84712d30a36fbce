"""What loaders and samplers drew."""

from typing import NamedTuple

from ..kinds import kind


@kind(36)
class LoaderEnd(NamedTuple):
    """The open `Batch` found its loader exhausted."""


@kind(37)
class SamplerPass(NamedTuple):
    """Something other than a loader began to iterate over a sampler. `id` names this pass."""

    stack: int
    sampler: int
    id: int


@kind(38)
class SamplerProgress(NamedTuple):
    """At least `items` were drawn in a pass. With 0 and not `done`, the first is being drawn."""

    id: int
    items: int
    resident: int
    done: bool


@kind(39)
class BatchShapes(NamedTuple):
    """The shapes of the first few tensors in the open `Batch`."""

    shapes: tuple[tuple[int, ...], ...]


@kind(130)
class Indices(NamedTuple):
    """All that a loader has drawn from its sampler in one pass, which may be ahead of its batches.

    `order` is a digest of the sequence. `sketch` holds the smallest hashes of the indices, and is
    given only when the pass is `done` or left. `number` counts the loader's passes from 1.
    """

    loader: int
    number: int
    batches: int
    items: int
    order: int
    ascending: bool
    largest: int
    sketch: tuple[int, ...]
    done: bool


@kind(131)
class Worker(NamedTuple):
    """This process is worker `id` of a loader's `workers`."""

    id: int
    workers: int
    dataset_type: str
    iterable: bool


@kind(132)
class Fetched(NamedTuple):
    """This worker has now fetched so many batches."""

    batches: int


@kind(133)
class WorkerRandom(NamedTuple):
    """Digests of a generator that this worker's first fetch drew from, before and after."""

    name: str
    before: int
    after: int
