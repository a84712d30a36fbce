"""Finds loader workers that repeat one another, or themselves."""

from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

# A round is one batch from each worker. The batches must be equal within each round, and this many
# rounds must differ from one another, which rules out a dataset whose records are all the same.
_MIN_DISTINCT_ROUNDS = 2

# Only the first 16 batches are sampled, so with more workers one round has to do.
_MAX_WORKERS_FOR_TWO_ROUNDS = 8


class WorkersDuplicate(RunRule):
    """A DataLoader's workers yield the same records, or draw the same random numbers.

    Each worker gets its own copy of the dataset. An `IterableDataset` that ignores
    `get_worker_info()` is read in full by every worker, so each record is trained on once per
    worker. A random generator that the dataset or a transform holds is copied too, so every worker
    applies the same augmentations, in every epoch. A `worker_init_fn` that seeds by the worker's id
    alone makes the workers differ, but still repeats them in every epoch.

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

    - Only the first 16 batches are compared, so workers that each shuffle the same records in a
      different order are missed.
    - Random generators are checked only for map-style datasets, up to four attributes deep.
    """

    needs = (Fact.BATCHES, Fact.WORKERS)

    def why_not_applicable(self) -> str | None:
        has_workers = any(_parallel_loaders(process) for process in self.run.processes)
        return None if has_workers else "no loader had several workers, or one for several epochs"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        # The workers that used a random generator, by their recording and their parent's pid.
        children: dict[tuple[object, int], list[Process]] = {}
        for process in self.run.processes:
            if process.data.generators and process.definition is not None:
                parent = (process.recording, process.definition.parent)
                children.setdefault(parent, []).append(process)
        for process in self.run.processes:
            pid = process.definition.pid if process.definition else 0
            workers = children.get((process.recording, pid), [])
            for loader in _parallel_loaders(process):
                own = [
                    p for p in workers if p.data.worker and p.data.worker.loader in (0, loader.id)
                ]
                finding = _find_same_records(loader) or _find_same_seed(loader, own)
                if finding := finding or _find_same_epochs(loader, own):
                    yield process, finding


def _parallel_loaders(process: Process) -> list[Loader]:
    """Return the loaders that started more than one worker, at once or in turn."""
    return [
        loader
        for loader in process.data.loaders.values()
        if loader.definition and loader.definition.workers * loader.passes > 1
    ]


def _find_same_records(loader: Loader) -> RawFinding | None:
    """Find an iterable dataset of which every worker yields the same batches."""
    assert loader.definition is not None
    if loader.definition.sampler or loader.definition.workers == 1:
        return None  # a map-style dataset, whose workers are given different indices
    workers, name = loader.definition.workers, loader.definition.dataset_type.rpartition(".")[2]
    epoch = loader.first_passes[0]
    batches = loader.samples[: epoch.taken]
    rounds = [batches[start : start + workers] for start in range(0, len(batches) - 1, workers)]
    workers_agree = all(len(set(each)) == 1 for each in rounds)
    min_rounds = _MIN_DISTINCT_ROUNDS if workers <= _MAX_WORKERS_FOR_TWO_ROUNDS else 1
    if not workers_agree or len({each[0] for each in rounds}) < min_rounds:
        return None
    evidence = [
        RawEvidence(loader.built, f"each of {workers} workers was given a copy of the {name}"),
        RawEvidence(epoch.began, "every worker's batches were the same as the others'"),
    ]
    message = f"all {workers} workers read the whole {name}, so each record comes {workers} times"
    fix = "in __iter__, give each worker its own part by torch.utils.data.get_worker_info()"
    return RawFinding(Severity.WARNING, message, loader.built, evidence, fix, count=loader.passes)


def _find_same_seed(loader: Loader, workers: list[Process]) -> RawFinding | None:
    """Find a random generator that two workers of a training loader used in the same state."""
    if not loader.trains or (name := _duplicated_generator(loader, workers)) is None:
        return None
    evidence = [
        RawEvidence(loader.built, f"each worker got {name} in the same state"),
        RawEvidence(loader.first_passes[0].began, "their first batches drew the same from it"),
    ]
    message = f"the loader's workers draw the same random numbers from {name}"
    fix = "in a worker_init_fn, seed it from torch.utils.data.get_worker_info().seed"
    return RawFinding(Severity.WARNING, message, loader.built, evidence, fix)


def _find_same_epochs(loader: Loader, workers: list[Process]) -> RawFinding | None:
    """Find a generator that the first worker of every epoch used from the same state."""
    assert loader.definition is not None
    kind = loader.definition.dataset_type
    firsts = [
        set(process.data.generators)
        for process in workers
        if (w := process.data.worker) and (w.id, w.dataset_type, w.iterable) == (0, kind, False)
    ]
    epochs = [each for each in loader.first_passes if each.optimizer]
    is_one_run = len(epochs) > 1 and len({each.optimizer for each in epochs}) == 1
    if not is_one_run or len(firsts) < len(epochs) or not (repeated := set.intersection(*firsts)):
        return None
    name = min(generator.name for generator in repeated)
    evidence = [
        RawEvidence(epochs[0].began, f"the first worker drew from {name}"),
        RawEvidence(epochs[1].began, "the next epoch's began from the same state"),
    ]
    message = f"the loader's workers draw the same random numbers from {name} in every epoch"
    fix = "in a worker_init_fn, seed it from torch.utils.data.get_worker_info().seed"
    return RawFinding(Severity.WARNING, message, loader.built, evidence, fix, count=loader.passes)


def _duplicated_generator(loader: Loader, workers: list[Process]) -> str | None:
    assert loader.definition is not None
    first_user: dict[object, int] = {}  # for each generator and state, a worker's id
    for process in workers:
        worker = process.data.worker
        if worker is None or worker.dataset_type != loader.definition.dataset_type:
            continue
        if worker.iterable:
            continue  # such workers may share a seed on purpose, to agree on their shards
        for generator in process.data.generators:
            if first_user.setdefault(generator, worker.id) != worker.id:
                return generator.name
    return None
