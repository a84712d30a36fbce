from collections import Counter
from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

_MIN_BATCHES = 3

# Shards that were shuffled apart share about a third of what they draw. Padding shares a few rows.
_SHARE_REPEATED = 0.12
_MIN_REPEATED = 4

_NEARLY_ALL = 0.75

_Reader = tuple[Process, Loader]


class RanksOverlap(RunRule):
    """Data-parallel ranks train on the same samples.

    With no distributed sampler and one seed, every rank computes the same gradient, and more GPUs
    add nothing. With a `DistributedSampler` whose seed differs by rank, each cuts its share from
    another permutation, so the shares overlap and part of the data is missed in each epoch.

    ## Example

    ```python
    sampler = DistributedSampler(dataset, seed=seed + rank)
    ```

    Use instead:

    ```python
    sampler = DistributedSampler(dataset, seed=seed)
    ```

    ## Limits

    Only ranks that reduce their gradients together are compared, so tensor and pipeline parallelism
    are left alone. Ranks that each shuffle the whole dataset in their own way get a note. So do
    equal batches of which each rank may use a part, and equal losses with no loader.
    """

    probes = ("loaders", "indices", "collectives", "samples")

    def why_not_applicable(self) -> str | None:
        has_peers = any(process.replicas.peers for process in self.run.processes)
        return super().why_not_applicable() or (None if has_peers else "no ranks are data-parallel")

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for ranks in self.run.attempts():
            for peers in dict.fromkeys(process.replicas.peers for process in ranks.values()):
                group = [ranks[r] for r in peers if r in ranks and ranks[r].observed(*self.probes)]
                if len(group) > 1:
                    yield from ((group[0], found) for found in _compare(group))


def _compare(group: list[Process]) -> Iterator[RawFinding]:
    loaders = [[one for one in p.data.loaders.values() if one.trains] for p in group]
    for alike in zip(*loaders, strict=False):
        readers = list(zip(group, alike, strict=True))
        if found := _same_batches(readers) or _overlapping_shards(readers):
            found.involves = group
            yield found
            return
    first = group[0].replicas
    if not any(loaders) and _have_equal_losses(group) and first.first_backward is not None:
        clues = [
            RawEvidence(
                first.first_backward,
                f"the first {len(first.losses)} losses were the same on every rank",
            )
        ]
        message, fix = "every rank computes the same loss", "seed each rank's data with its rank"
        yield RawFinding(Severity.NOTE, message, first.first_backward, clues, fix, involves=group)


def _have_equal_losses(group: list[Process]) -> bool:
    losses = group[0].replicas.losses
    return len(set(losses)) >= _MIN_BATCHES and all(p.replicas.losses == losses for p in group)


def _same_batches(readers: list[_Reader]) -> RawFinding | None:
    """By content, since equal indices may lead into a dataset of each rank's own."""
    by_content: dict[tuple[events.Values, ...], list[_Reader]] = {}
    length = min(len(loader.samples) for _, loader in readers)
    for reader in readers:
        by_content.setdefault(tuple(reader[1].samples[:length]), []).append(reader)
    samples, alike = max(by_content.items(), key=lambda pair: len(pair[1]))
    if len(alike) < 2 or len(set(samples)) < _MIN_BATCHES:
        return None
    processes, loader = [process for process, _ in alike], alike[0][1]
    who = formatting.ranks(process.rank for process in processes)
    clues = [
        RawEvidence(loader.built, "the loader was built to read the same on each rank"),
        RawEvidence(
            loader.first_passes[0].began, f"its first {length} batches were the same on {who}"
        ),
    ]
    is_sure = loader.is_used_whole or _have_equal_losses(processes)
    return RawFinding(
        Severity.WARNING if is_sure else Severity.NOTE,
        f"{who} train on the same batches, so all but one add nothing",
        loader.built if loader.built.stack else loader.first_passes[0].began,
        clues,
        "give the loader a DistributedSampler, or shard an iterable dataset by rank",
    )


def _overlapping_shards(readers: list[_Reader]) -> RawFinding | None:
    loader = readers[0][1]
    epochs = [
        next((p.indices for p in one.first_passes if p.first_trained and p.indices), None)
        for _, one in readers
    ]
    whole = [epoch for epoch in epochs if epoch is not None and epoch.done and epoch.sketch]
    if len(whole) < len(readers) or loader.setting("replacement") is True:
        return None
    # Below the lowest of their largest hashes, every sketch holds all that its rank drew.
    horizon = min(epoch.sketch[-1] for epoch in whole)
    counts = Counter(value for epoch in whole for value in epoch.sketch if value <= horizon)
    repeated, drawn = counts.total() - len(counts), sum(epoch.items for epoch in whole)
    share, rows = repeated / counts.total(), max(epoch.largest for epoch in whole) + 1
    padding = max(len(readers), drawn - rows)
    is_whole_each = all(epoch.items > _NEARLY_ALL * (epoch.largest + 1) for epoch in whole)
    if is_whole_each and len({epoch.order for epoch in whole}) == 1:
        return None  # of datasets that differ, as their content showed
    if repeated < _MIN_REPEATED or share < _SHARE_REPEATED:
        return None
    is_partition = _NEARLY_ALL * rows <= drawn <= rows / _NEARLY_ALL
    if not is_whole_each and (not is_partition or share * drawn <= 2 * padding):
        return None
    seeds = [one.setting("seed") for _, one in readers]
    clues = [
        RawEvidence(
            loader.sampler_location,
            f"the sampler's seed is {seeds[0]} on one rank and {other} on another",
        )
        for other in [seed for seed in seeds if seed != seeds[0]][:1]
    ]
    began = loader.first_passes[0].began
    clues.append(
        RawEvidence(began, f"about {share:.0%} of an epoch's draws repeated another rank's")
    )
    if is_whole_each:
        message = "each rank shuffles the whole dataset by itself, so an epoch covers it many times"
        return RawFinding(Severity.NOTE, message, loader.built, clues, "use a DistributedSampler")
    message = "the ranks' shards overlap, so each epoch repeats some samples and misses others"
    fix = "shuffle with the same seed on every rank, and only then take each rank's share"
    return RawFinding(
        Severity.WARNING,
        message,
        loader.sampler_location if loader.sampler_location.stack else began,
        clues,
        fix,
    )
