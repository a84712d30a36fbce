from collections.abc import Iterator

from ....replayer import formatting, frameworks
from ....replayer.state.dataloaders import Loader, LoaderEpoch
from ....traces.records.definitions import Sampler
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Sharding a shard again leaves half of it at most, plus padding. `drop_last` leaves far more.
_SHARE_KEPT = 0.8


# So many new iterators, with one batch from each, are a loop's and not short epochs.
_MIN_RESTARTS = 8


class SamplesSkipped(Rule):
    """Much of the data is never trained on: it is sharded twice, or only its start is ever read.

    accelerate and Lightning shard a loader themselves. Given one that a `DistributedSampler` has
    already sharded, each rank keeps a share of its share. And `next(iter(loader))` makes a new
    iterator each time, so without shuffling every step gets the first batch.

    ## Example

    ```python
    for step in range(steps):
        x, y = next(iter(loader))
    ```

    Use instead:

    ```python
    for step, (x, y) in zip(range(steps), loader):
        ...
    ```

    ## Limits

    An epoch that the job cuts short after several batches is taken to be meant.
    """

    probes = ("loaders", "indices", "backward", "samples")
    reads_gradients = False
    needs_whole_run = True
    explains = ("sampler/same-order",)

    def why_not_applicable(self) -> str | None:
        return None if self.state.data.training else "no loader fed a backward"

    def conclude(self) -> Iterator[RawFinding]:
        for loader in self.state.data.loaders.values():
            if loader.trains and loader.first_passes:
                yield from filter(None, [_judge_sharding(loader) or _judge_restarts(loader)])


def _judge_sharding(loader: Loader) -> RawFinding | None:
    sharders = [(sampler, built) for sampler, built in loader.samplers if _shards(sampler)]
    whole = next((p for p in loader.first_passes if p.indices and p.indices.done), None)
    if len(sharders) < 2 or whole is None or whole.indices is None:
        return None
    (outer, _), (inner, built) = sharders[0], sharders[-1]
    drawn, share = whole.indices.items, inner.length
    if not share or drawn > _SHARE_KEPT * share:
        return None
    name, again = (sampler.type_name.rpartition(".")[2] for sampler in (inner, outer))
    clues = [
        RawEvidence(built, f"the {name} gives this rank {formatting.plural(share, 'sample')}"),
        RawEvidence(loader.built, f"a {again} sharded those again"),
        RawEvidence(whole.began, f"a whole epoch drew only {drawn:,} of them"),
    ]
    return RawFinding(
        Severity.WARNING,
        f"the data is sharded twice, so each epoch drops {1 - drawn / share:.0%} of it",
        built if built.stack else loader.built,
        clues,
        "give the framework a loader with no distributed sampler, or do not let it shard",
        count=loader.passes,
    )


def _shards(sampler: Sampler) -> bool:
    counts = (
        value for name, value in sampler.settings if name in frameworks.SHARD_COUNT_ATTRIBUTES
    )
    return any(isinstance(count, int) and count > 1 for count in counts)


def _judge_restarts(loader: Loader) -> RawFinding | None:
    last, passes = loader.current, [p for p in loader.first_passes if p.first_trained]
    if loader.passes < _MIN_RESTARTS or last is None or len(passes) < 2:
        return None
    takes_one = (
        all(p.taken == 1 and not p.ended for p in passes) and loader.batches <= loader.passes
    )
    has_more = not loader.samplers or loader.samplers[0][0].length != 1
    if not (takes_one and has_more and _starts_alike(loader, [*passes, last])):
        return None
    clues = [
        RawEvidence(passes[0].began, "a new iterator was made, and one batch was taken from it"),
        RawEvidence(passes[1].began, "another was made, and gave the same batch"),
    ]
    message = "a new iterator is made for every step, so the same first batch is read each time"
    fix = "make the iterator once, and renew it only when it is exhausted"
    return RawFinding(Severity.WARNING, message, passes[1].began, clues, fix, count=loader.passes)


def _starts_alike(loader: Loader, passes: list[LoaderEpoch]) -> bool:
    if passes[0].orders:
        return all(one.repeats(passes[0]) for one in passes)
    return len(loader.samples) >= _MIN_RESTARTS and len(set(loader.samples[1:])) == 1
