from collections.abc import Iterator, Sequence

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

# Fewer distinct batches, or losses, could be equal on all ranks because the data is constant.
_MIN_DISTINCT_BATCHES = 3

# Shards that are cut from different permutations repeat about a third of their indices. Padding
# repeats only a few.
_MIN_REPEATED_FRACTION = 0.12
_MIN_REPEATED_INDICES = 4

# An epoch covers the dataset if it draws this fraction of the rows.
_MIN_COVERAGE_FRACTION = 0.75


class RanksOverlap(RunRule):
    """Data-parallel ranks train on the same samples.

    Without a distributed sampler, and with the same seed, every rank computes the same gradient,
    so more GPUs add nothing. With a `DistributedSampler` whose seed differs between ranks, each
    rank takes its shard from a different permutation. The shards then overlap, and each epoch
    misses part of the data.

    ## Example

    ```python
    sampler = DistributedSampler(dataset, seed=seed + rank)
    ```

    Use instead:

    ```python
    sampler = DistributedSampler(dataset, seed=seed)
    ```

    ## Limits

    - Only ranks that reduce their gradients together are compared, so tensor and pipeline
      parallelism are not reported.
    - Overlap between shards is estimated from a sample of the indices of one complete epoch.
    - Three cases could be deliberate, and are reported as notes: each rank shuffles the whole
      dataset independently; the batches are equal, but each rank may use only a part of them; or
      the losses are equal, and there is no `DataLoader` whose batches could be compared.
    """

    needs = (Fact.BACKWARDS, Fact.INDICES, Fact.BATCHES, Fact.COLLECTIVES)

    def why_not_applicable(self) -> str | None:
        if reason := super().why_not_applicable():
            return reason
        if not any(process.replicas.peers for process in self.run.processes):
            return "no ranks are data-parallel"
        has_data = any(p.data.training or p.replicas.losses for p in self.run.processes)
        return None if has_data else "there is no loader or loss to compare"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for group in self.data_parallel_groups():
            if (finding := _check_group(group)) is not None:
                finding.involves = group
                yield group[0], finding
            elif not all(map(_can_be_compared, group)):
                self.cannot_tell("no epoch ran to its end, so the ranks' shards are not known")


def _can_be_compared(process: Process) -> bool:
    sampled = (each for each in process.data.loaders.values() if each.trains and each.samplers)
    return all(map(_first_complete_epoch, sampled))


def _check_group(group: list[Process]) -> RawFinding | None:
    by_rank = [[loader for loader in p.data.loaders.values() if loader.trains and loader.passes] for p in group]
    if not any(by_rank):
        return _find_same_losses(group)
    # All ranks run the same script, so their nth training loaders correspond.
    for loaders in zip(*by_rank, strict=False):
        if finding := _find_same_batches(group, loaders) or _find_overlapping_shards(loaders):
            return finding
    return None


def _find_same_losses(group: list[Process]) -> RawFinding | None:
    replicas = group[0].replicas
    if (at := replicas.first_backward) is None or not _have_equal_losses(group):
        return None
    note = f"the first {len(replicas.losses)} losses were the same on every rank"
    message, fix = "every rank computes the same loss", "seed each rank's data with its rank"
    return RawFinding(Severity.NOTE, message, at, [RawEvidence(at, note)], fix)


def _have_equal_losses(group: list[Process]) -> bool:
    losses = group[0].replicas.losses
    are_varied = len(set(losses)) >= _MIN_DISTINCT_BATCHES
    return are_varied and all(process.replicas.losses == losses for process in group)


def _find_same_batches(group: list[Process], loaders: Sequence[Loader]) -> RawFinding | None:
    """Find ranks whose first batches are equal.

    Batches are compared by content, since equal indices may refer to a different dataset on each
    rank.
    """
    by_content: dict[tuple[events.Values, ...], list[Process]] = {}
    length = min(len(loader.samples) for loader in loaders)
    for process, loader in zip(group, loaders, strict=True):
        by_content.setdefault(tuple(loader.samples[:length]), []).append(process)
    batches, processes = max(by_content.items(), key=lambda pair: len(pair[1]))
    if len(processes) < 2 or len(set(batches)) < _MIN_DISTINCT_BATCHES:
        return None
    loader = loaders[group.index(processes[0])]
    who, began = formatting.ranks(p.rank for p in processes), loader.first_passes[0].began
    evidence = [
        RawEvidence(loader.built, "the loader was built to read the same on each rank"),
        RawEvidence(began, f"its first {length} batches were the same on {who}"),
    ]
    # Otherwise each rank may be taking its own slice of a shared batch.
    trains_on_whole_batch = loader.is_used_whole or _have_equal_losses(processes)
    return RawFinding(
        Severity.WARNING if trains_on_whole_batch else Severity.NOTE,
        f"{who} train on the same batches, so all but one add nothing",
        loader.built if loader.built.stack else began,
        evidence,
        "give the loader a DistributedSampler, or shard an iterable dataset by rank",
    )


def _find_overlapping_shards(loaders: Sequence[Loader]) -> RawFinding | None:
    """Find indices that several ranks drew in their first training epoch."""
    epochs = [epoch for epoch in map(_first_complete_epoch, loaders) if epoch is not None]
    if len(epochs) < len(loaders) or loaders[0].setting("replacement") is True:
        return None
    repeated, compared = _count_repeats(epochs)
    fraction = repeated / compared
    if repeated < _MIN_REPEATED_INDICES or fraction < _MIN_REPEATED_FRACTION:
        return None
    evidence = _overlap_evidence(loaders, fraction)

    if all(epoch.items > _MIN_COVERAGE_FRACTION * (epoch.largest + 1) for epoch in epochs):
        # Every rank drew the whole dataset. If they did so in the same order, they must have
        # different datasets, since their batches were not equal.
        if len({epoch.order for epoch in epochs}) == 1:
            return None
        message = "each rank shuffles the whole dataset by itself, so an epoch covers it many times"
        fix = "use a DistributedSampler"
        return RawFinding(Severity.NOTE, message, loaders[0].built, evidence, fix)

    drawn, rows = sum(epoch.items for epoch in epochs), max(epoch.largest for epoch in epochs) + 1
    is_meant_as_partition = _MIN_COVERAGE_FRACTION * rows <= drawn <= rows / _MIN_COVERAGE_FRACTION
    # A distributed sampler repeats a few indices on purpose, to make the shards equally long.
    padding = max(len(loaders), drawn - rows)
    if not is_meant_as_partition or fraction * drawn <= 2 * padding:
        return None
    sampler, began = loaders[0].sampler_location, loaders[0].first_passes[0].began
    message = "the ranks' shards overlap, so each epoch repeats some samples and misses others"
    fix = "shuffle with the same seed on every rank, and only then take each rank's share"
    return RawFinding(Severity.WARNING, message, sampler if sampler.stack else began, evidence, fix)


def _first_complete_epoch(loader: Loader) -> events.Indices | None:
    """Return the indices of the loader's first training epoch, if that ran to its end."""
    epoch = next((p.indices for p in loader.first_passes if p.first_trained and p.indices), None)
    return epoch if epoch is not None and epoch.done and epoch.sketch else None


def _count_repeats(epochs: list[events.Indices]) -> tuple[int, int]:
    """Return how many indices of a sample repeat another rank's, and the size of that sample.

    The trace holds only a MinHash sketch of each epoch: the smallest hashes of its indices. Up to
    the lowest of the sketches' largest hashes, every sketch is complete. The hashes in that range
    are therefore the same random sample of the dataset on every rank.
    """
    cutoff = min(epoch.sketch[-1] for epoch in epochs)
    hashes = [value for epoch in epochs for value in epoch.sketch if value <= cutoff]
    return len(hashes) - len(set(hashes)), len(hashes)


def _overlap_evidence(loaders: Sequence[Loader], fraction: float) -> list[RawEvidence]:
    first, evidence = loaders[0], []
    seeds = [loader.setting("seed") for loader in loaders]
    if different := [seed for seed in seeds if seed != seeds[0]]:
        note = f"the sampler's seed is {seeds[0]} on one rank and {different[0]} on another"
        evidence.append(RawEvidence(first.sampler_location, note))
    note = f"about {fraction:.0%} of an epoch's draws repeated another rank's"
    return [*evidence, RawEvidence(first.first_passes[0].began, note)]
