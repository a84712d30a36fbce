"""Finds epochs that, over all ranks together, do not cover their dataset."""

from collections.abc import Iterator, Sequence

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ....replayer.state.dataloaders import Loader
from ....traces.records.events import Indices
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _sketches

# `drop_last` leaves out less than this of all but the smallest datasets.
_MIN_COVERAGE = 0.9


class IncompleteEpochs(RunRule):
    """An epoch that runs to its end leaves out part of the dataset, on all ranks together.

    A sampler that splits the data into more shards than there are data-parallel ranks has shards
    that nobody reads. A sampler that cuts off its remainder before it shuffles never draws those
    records.

    ## Example

    ```python
    sampler = DistributedSampler(dataset, num_replicas=world_size, rank=mesh["dp"].get_local_rank())
    ```

    Use instead:

    ```python
    sampler = DistributedSampler(dataset, mesh["dp"].size(), mesh["dp"].get_local_rank())
    ```

    ## Limits

    - The dataset's length must be known without running the job's code.
    - Records that every epoch leaves out may be held out on purpose. That gets a note, unless the
      sampler is given its indices, or another loader reads the dataset.
    - A sampler that draws another part in each epoch is taken to mean it.
    """

    needs = (Fact.BACKWARDS, Fact.INDICES)

    _coverage: float | None = None

    def why_not_applicable(self) -> str | None:
        is_known = self._coverage is not None
        return None if is_known else "no epoch over a dataset of known length ran to its end"

    def measurement(self) -> str | None:
        is_whole = self._coverage is not None and self._coverage >= _MIN_COVERAGE
        return f"an epoch covered {self._coverage:.0%} of its dataset" if is_whole else None

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        alone = [[p] for p in self.run.processes if p.world_size == 1 and p.observed(*self.probes)]
        groups = [] if self.run.missing_data() else list(self.data_parallel_groups())
        for group in (*alone, *groups):
            for loaders in zip(*map(_sketches.training_loaders, group), strict=False):
                epochs = list(zip(*map(_sketches.training_epochs, loaders), strict=False))
                if epochs and (finding := self._check(group[0], loaders, epochs)):
                    finding.involves = group
                    yield group[0], finding

    def _check(
        self, process: Process, loaders: Sequence[Loader], epochs: list[tuple[Indices, ...]]
    ) -> RawFinding | None:
        loader = loaders[0]
        at = (
            loader.sampler_location
            if loader.sampler_location.stack
            else loader.first_passes[0].began
        )
        if 1 < len(loaders) < loader.shards and not _has_other_replicas(process, len(loaders)):
            return _describe_shards(loader, len(loaders), at)
        definition, views = (
            loader.definition,
            {each.definition and each.definition.view for each in loaders},
        )
        if not (definition and definition.length) or len(views) > 1 or len(loaders) < loader.shards:
            return None
        coverage = min(1.0, _distinct_records(epochs[0]) / definition.length)
        self._coverage = min(coverage, self._coverage or 1.0)
        is_shared = (
            sum(each.sources == loader.sources for each in process.data.loaders.values()) > 1
        )
        is_declared = any(sampler.length is not None for sampler, _ in loader.samplers)
        compared = epochs + _last_epoch(loaders) * (loader.passes > len(epochs))
        if coverage >= _MIN_COVERAGE or is_shared or is_declared or not _are_alike(compared):
            return None
        note = f"{len(epochs)} epochs drew the same {coverage:.0%} of {definition.length:,} records"
        return RawFinding(
            Severity.NOTE,
            f"about {1 - coverage:.0%} of the dataset is left out of every epoch that was compared",
            at,
            [RawEvidence(loader.first_passes[0].began, note)],
            "unless those records are held out, shuffle before cutting off the remainder",
        )


def _has_other_replicas(process: Process, ranks: int) -> bool:
    """Return whether the job's other ranks may train on the other shards, as under local SGD."""
    is_model_parallel = process.replicas.sends_by_hand or any(
        group not in process.replicas.data_parallel for group in process.replicas.meshes
    )
    return ranks < process.world_size and not is_model_parallel


def _distinct_records(epoch: tuple[Indices, ...]) -> float:
    samples = _sketches.samples(epoch)
    distinct = len(set().union(*samples)) / max(1, sum(map(len, samples)))
    own = (e.items * len(e.sketch) / (len(e.sketch) + e.repeats) for e in epoch)
    return distinct * sum(own)


def _last_epoch(loaders: Sequence[Loader]) -> list[tuple[Indices, ...]]:
    """A curriculum reaches the rest of its data late."""
    latest = (loader.current.indices for loader in loaders if loader.current)
    whole = tuple(each for each in latest if each and each.done and each.sketch)
    return [whole] if len(whole) == len(loaders) else []


def _are_alike(epochs: list[tuple[Indices, ...]]) -> bool:
    """Return whether there are several epochs, and all drew the same records."""
    samples, ranks = _sketches.samples([each for epoch in epochs for each in epoch]), len(epochs[0])
    drawn = {frozenset().union(*samples[n : n + ranks]) for n in range(0, len(samples), ranks)}
    return len(epochs) > 1 and len(drawn) == 1


def _describe_shards(loader: Loader, ranks: int, at: Location) -> RawFinding:
    shards = formatting.plural(loader.shards, "shard")
    evidence = [
        RawEvidence(at, f"the sampler splits the data into {shards}"),
        RawEvidence(loader.first_passes[0].began, f"only {ranks} ranks train on them together"),
    ]
    message = f"each epoch covers at most {ranks} of the data's {shards}"
    fix = "give the sampler the size of the data-parallel group, and this rank's place in it"
    return RawFinding(Severity.WARNING, message, at, evidence, fix)
