"""Events about DataLoaders, their samplers and their workers."""

from typing import NamedTuple

from ..kinds import kind


@kind(36)
class LoaderEnd(NamedTuple):
    """The current `Batch` call found its DataLoader exhausted."""


@kind(37)
class SamplerPass(NamedTuple):
    """Code other than a DataLoader began to iterate over a sampler. `id` names the iterator."""

    stack: int
    sampler: int
    id: int


@kind(38)
class SamplerProgress(NamedTuple):
    """At least `items` items have been drawn from the `SamplerPass` with this `id`.

    `resident` is the process's resident memory in bytes, and `done` means that the sampler is
    exhausted. If `items` is 0 and `done` is false, the first item is being drawn.
    """

    id: int
    items: int
    resident: int
    done: bool


@kind(39)
class BatchShapes(NamedTuple):
    """The shapes of the first few tensors that the current `Batch` call returns."""

    shapes: tuple[tuple[int, ...], ...]


@kind(130)
class Indices(NamedTuple):
    """A summary of the indices that a DataLoader has drawn from its sampler so far in one epoch.

    With prefetching, this is ahead of the batches delivered. `number` counts the loader's epochs
    from 1. `order` is a hash of the index sequence, `ascending` says whether the sequence is
    sorted, and `largest` is the highest index. `sketch` is a MinHash sketch (the smallest hashes of
    the records that the indices select, through any `Subset` and `ConcatDataset`), which estimates
    overlaps. It is present only once the epoch is `done` or abandoned. `repeats` counts the further
    draws of the records in it.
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
    repeats: int = 0


@kind(155)
class BatchIndices(NamedTuple):
    """The dataset indices of a recent batch, written after an unusual loss or gradient norm.

    `number` is as in `Indices`, and `position` counts that epoch's batches from 1. A long batch
    has only its first `indices`, out of `length`.
    """

    loader: int
    number: int
    position: int
    indices: tuple[int, ...]
    length: int


@kind(131)
class Worker(NamedTuple):
    """This process is DataLoader worker number `id`, out of `workers`.

    `loader` is the id in its parent's stream, or 0 if the worker was not forked from it.
    """

    id: int
    workers: int
    dataset_type: str
    iterable: bool
    loader: int = 0


@kind(132)
class Fetched(NamedTuple):
    """This DataLoader worker has fetched `batches` batches so far."""

    batches: int


@kind(133)
class WorkerRandom(NamedTuple):
    """Hashes of a random generator's state before and after this worker's first fetch used it."""

    name: str
    before: int
    after: int


@kind(152)
class StoredRecord(NamedTuple):
    """A dataset's own copy of a record was compared before and after a fetch.

    If two fetches in a row changed it, `altered` names the attribute that holds it, and `stack` is
    the line that wrote to it, if that was found.
    """

    stack: int
    altered: str


@kind(153)
class WorkersReused(NamedTuple):
    """The `LoaderPass` that follows reuses persistent workers.

    `stale` is the path of an attribute that a fetch reads, and that has changed since the workers
    got their copies of the dataset. It is empty if there is none.
    """

    loader: int
    stale: str
