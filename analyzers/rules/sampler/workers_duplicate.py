from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

# Rounds, of one batch from each worker, that must be alike within and differ from one another.
_MIN_ROUNDS = 2


class WorkersDuplicate(RunRule):
    """A loader's workers yield the same records, or draw the same random numbers.

    Each worker gets a copy of the dataset. An iterable one that does not look at
    `get_worker_info()` is read in full by every worker, so each record is trained on once for each.
    A generator that the dataset or a transform keeps is copied too, and gives every worker, in
    every epoch, the same augmentations.

    ## Example

    ```python
    def __iter__(self):
        for shard in self.shards:
            yield from read(shard)
    ```

    Use instead:

    ```python
    def __iter__(self):
        worker = get_worker_info()
        for shard in self.shards[worker.id :: worker.num_workers]:
            yield from read(shard)
    ```

    ## Limits

    Records are compared in the first 16 batches, so workers that each shuffle the same records in
    their own way are missed. Generators are found up to four attributes deep in a map-style
    dataset.
    """

    probes = ("loaders", "workers", "samples")

    def why_not_applicable(self) -> str | None:
        has_workers = any(_parallel_loaders(process) for process in self.run.processes)
        return None if has_workers else "no loader had several workers"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        children: dict[tuple[object, int], list[Process]] = {}
        for process in self.run.processes:
            if process.data.generators and process.definition is not None:
                children.setdefault((process.recording, process.definition.parent), []).append(
                    process
                )
        for process in self.run.processes:
            pid = process.definition.pid if process.definition else 0
            for loader in _parallel_loaders(process):
                workers = children.get((process.recording, pid), [])
                if found := _same_records(loader) or _same_numbers(loader, workers):
                    yield process, found


def _parallel_loaders(process: Process) -> list[Loader]:
    loaders = process.data.loaders.values()
    return [one for one in loaders if one.definition and one.definition.workers > 1 and one.passes]


def _same_records(loader: Loader) -> RawFinding | None:
    assert loader.definition is not None
    workers, name = loader.definition.workers, loader.definition.dataset_type.rpartition(".")[2]
    samples = loader.samples[: loader.first_passes[0].taken]
    rounds = [samples[start : start + workers] for start in range(0, len(samples) - 1, workers)]
    is_alike = all(len(set(batches)) == 1 for batches in rounds)
    enough = min(_MIN_ROUNDS, 1 + (workers <= 8))  # the samples hold two rounds of eight
    if loader.definition.sampler or not is_alike or len({r[0] for r in rounds}) < enough:
        return None
    clues = [
        RawEvidence(loader.built, f"each of {workers} workers was given a copy of the {name}"),
        RawEvidence(
            loader.first_passes[0].began, "every worker's batches were the same as the others'"
        ),
    ]
    message = f"all {workers} workers read the whole {name}, so each record comes {workers} times"
    fix = "in __iter__, give each worker its own part by torch.utils.data.get_worker_info()"
    return RawFinding(Severity.WARNING, message, loader.built, clues, fix, count=loader.passes)


def _same_numbers(loader: Loader, workers: list[Process]) -> RawFinding | None:
    """The workers of an iterable dataset may share a seed on purpose, to agree on its shards."""
    assert loader.definition is not None
    users: dict[object, set[int]] = {}
    for process in workers:
        worker = process.data.worker
        if worker and not worker.iterable and worker.dataset_type == loader.definition.dataset_type:
            for generator in process.data.generators:
                users.setdefault(generator, set()).add(worker.id)
                if len(users[generator]) > 1 and loader.trains:
                    clues = [
                        RawEvidence(
                            loader.built, f"each worker got {generator.name} in the same state"
                        ),
                        RawEvidence(
                            loader.first_passes[0].began,
                            "their first batches drew the same from it",
                        ),
                    ]
                    message = (
                        f"the loader's workers draw the same random numbers from {generator.name}"
                    )
                    fix = (
                        "in a worker_init_fn, seed it from torch.utils.data.get_worker_info().seed"
                    )
                    return RawFinding(Severity.WARNING, message, loader.built, clues, fix)
    return None
