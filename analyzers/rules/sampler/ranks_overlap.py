"""Finds data-parallel ranks whose shares of the data do not add up to the whole."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _sketches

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
    misses part of the data. So it does if the sampler shards a `Subset` that differs between ranks.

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
    - Overlap between shards is estimated from a sample of the records of each of the first four
      epochs, through any `Subset` and `ConcatDataset`.
    - Four cases could be deliberate, and are reported as notes: every record goes to several ranks,
      as in repeated augmentation; each rank shuffles the whole dataset independently;
      the batches are equal, but each rank may use only a part of them; or
      the losses are equal, and there is no `DataLoader` whose batches could be compared.
    """

    explains = ("sampler/incomplete-epochs",)
    needs = (Fact.BACKWARDS, Fact.INDICES, Fact.BATCHES, Fact.COLLECTIVES)

    def why_not_applicable(self) -> str | None:
        if reason := super().why_not_applicable():
            return reason
        if not any(process.replicas.data_parallel for process in self.run.processes):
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
    return all(map(_sketches.training_epochs, sampled))


def _check_group(group: list[Process]) -> RawFinding | None:
    by_rank = list(map(_sketches.training_loaders, group))
    if not any(by_rank):
        return _find_same_losses(group)
    for loaders in zip(*by_rank, strict=False):
        by_epoch = zip(*map(_sketches.training_epochs, loaders), strict=False)
        overlaps = (_find_overlapping_shards(loaders, epochs) for epochs in by_epoch)
        finding = _find_same_batches(group, loaders) or _find_different_views(group, loaders)
        if finding := finding or next(filter(None, overlaps), None):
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


def _find_different_views(group: list[Process], loaders: Sequence[Loader]) -> RawFinding | None:
    """Find a sampler that takes this rank's share of a subset which too few ranks have."""
    loader, views = loaders[0], Counter(each.definition.view for each in loaders if each.definition)
    sharers = max(views.values(), default=0)
    is_whole_group = all(len(ranks) <= len(group) for ranks in group[0].replicas.data_parallel)
    if len(views) < 2 or sharers >= loader.shards or not is_whole_group:
        return None
    evidence = [
        RawEvidence(loader.split_at, "each rank selected other records here"),
        RawEvidence(loader.sampler_location, f"the sampler takes 1 in {loader.shards} of those"),
    ]
    message = "the ranks shard datasets that already differ, so each epoch misses part of the data"
    fix = "give every rank the same dataset, or drop the distributed sampler"
    at = loader.sampler_location if loader.sampler_location.stack else loader.first_passes[0].began
    return RawFinding(Severity.WARNING, message, at, evidence, fix)


def _find_overlapping_shards(
    loaders: Sequence[Loader], epochs: Sequence[events.Indices]
) -> RawFinding | None:
    """Find records that several ranks drew in one epoch."""
    if loaders[0].setting("replacement") is True or sum(e.repeats for e in epochs) > len(epochs):
        return None  # it draws with replacement
    records = [record for sample in _sketches.samples(epochs) for record in sample]
    repeated = len(records) - len(set(records))
    fraction = repeated / max(1, len(records))
    if repeated < _MIN_REPEATED_INDICES or fraction < _MIN_REPEATED_FRACTION:
        return None
    evidence = _overlap_evidence(loaders, fraction, epochs[0].number)

    if all(epoch.items > _MIN_COVERAGE_FRACTION * (epoch.largest + 1) for epoch in epochs):
        # Every rank drew the whole dataset. If they did so in the same order, they must have
        # different datasets, since their batches were not equal. So they do if the lengths differ.
        lengths = {loader.definition.length for loader in loaders if loader.definition}
        if len({epoch.order for epoch in epochs}) == 1 or len(lengths) > 1:
            return None
        message = "each rank shuffles all of its dataset, so a shared one is covered many times"
        fix = "unless each rank has data of its own, use a DistributedSampler"
        evidence = [
            RawEvidence(evidence[-1].at, "each rank drew its indices in an order of its own")
        ]
        return RawFinding(Severity.NOTE, message, loaders[0].built, evidence, fix)

    drawn, rows = sum(epoch.items for epoch in epochs), max(epoch.largest for epoch in epochs) + 1
    is_meant_as_partition = _MIN_COVERAGE_FRACTION * rows <= drawn <= rows / _MIN_COVERAGE_FRACTION
    # A distributed sampler repeats a few indices on purpose, to make the shards equally long.
    padding = max(len(loaders), drawn - rows)
    if not is_meant_as_partition or fraction * drawn <= 2 * padding:
        return None
    sampler, began = loaders[0].sampler_location, loaders[0].first_passes[0].began
    if _repeats_on_purpose(loaders, records):
        message = "several ranks draw each record, so an epoch covers only part of the data"
        fix = "unless this is repeated augmentation, give each rank records of its own"
        return RawFinding(
            Severity.NOTE, message, sampler if sampler.stack else began, evidence, fix
        )
    message = "the ranks' shards overlap, so each epoch repeats some samples and misses others"
    fix = "shuffle with the same seed on every rank, and only then take each rank's share"
    return RawFinding(Severity.WARNING, message, sampler if sampler.stack else began, evidence, fix)


def _repeats_on_purpose(loaders: Sequence[Loader], records: list[int]) -> bool:
    """Shards that overlap by accident leave many records that only one rank draws."""
    counts, positions = Counter(records), [loader.setting("rank") for loader in loaders]
    has_wrong_rank = None not in positions and len(set(positions)) < len(positions)
    singles = sum(count == 1 for count in counts.values())
    return singles < _MIN_REPEATED_FRACTION * len(counts) and not has_wrong_rank


def _overlap_evidence(loaders: Sequence[Loader], fraction: float, epoch: int) -> list[RawEvidence]:
    first, evidence = loaders[0], []
    seeds = [loader.setting("seed") for loader in loaders]
    if different := [seed for seed in seeds if seed != seeds[0]]:
        note = f"the sampler's seed is {seeds[0]} on one rank and {different[0]} on another"
        evidence.append(RawEvidence(first.sampler_location, note))
    note = f"about {fraction:.0%} of the draws of epoch {epoch} repeated another rank's"
    return [*evidence, RawEvidence(first.first_passes[0].began, note)]
