from collections.abc import Iterator

from ....replayer import formatting, frameworks
from ....replayer.state.dataloaders import Loader, LoaderEpoch
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import LONG_STREAK
from ...engine.rule import RawEvidence, RawFinding, Rule

# Sharding a shard again keeps at most half of it, plus padding. `drop_last` keeps far more.
_MAX_KEPT_FRACTION = 0.8


class SamplesSkipped(Rule):
    """Much of the data is never trained on: it is sharded twice, or only its start is ever read.

    accelerate and Lightning shard a loader themselves. If a `DistributedSampler` has already
    sharded it, each rank keeps only a shard of its shard.

    `next(iter(loader))` makes a new iterator each time it runs. Without shuffling, every step then
    gets the first batch.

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

    - An epoch that the job cuts short after several batches is assumed to be deliberate.
    - Double sharding is found only after an epoch has run to its end.
    - A new iterator for every step is reported from the eighth, and only if the batch repeats.
    """

    needs = (Fact.BACKWARDS, Fact.INDICES, Fact.BATCHES)
    needs_whole_run = True
    explains = ("sampler/same-order",)

    def why_not_applicable(self) -> str | None:
        return None if self.state.data.training else "no loader fed a backward"

    def conclude(self) -> Iterator[RawFinding]:
        for loader in self.state.data.loaders.values():
            if not (loader.trains and loader.first_passes):
                continue
            if finding := _find_double_sharding(loader) or _find_restarts(loader):
                yield finding


def _find_double_sharding(loader: Loader) -> RawFinding | None:
    """Find two nested samplers that both shard, so that an epoch draws only part of the shard."""
    sharders = [pair for pair in loader.samplers if frameworks.shard_count(pair[0]) > 1]
    epoch = next((p for p in loader.first_passes if p.indices and p.indices.done), None)
    if len(sharders) < 2 or epoch is None or epoch.indices is None:
        return None
    (outer, _), (inner, built) = sharders[0], sharders[-1]
    drawn, shard_size = epoch.indices.items, inner.length
    if not shard_size or drawn > _MAX_KEPT_FRACTION * shard_size:
        return None
    inner_name, outer_name = (sampler.type_name.rpartition(".")[2] for sampler in (inner, outer))
    samples = formatting.plural(shard_size, "sample")
    evidence = [
        RawEvidence(built, f"the {inner_name} gives this rank {samples}"),
        RawEvidence(loader.built, f"a {outer_name} sharded those again"),
        RawEvidence(epoch.began, f"a whole epoch drew only {drawn:,} of them"),
    ]
    return RawFinding(
        Severity.WARNING,
        f"the data is sharded twice, so each epoch drops {1 - drawn / shard_size:.0%} of it",
        built if built.stack else loader.built,
        evidence,
        "give the framework a loader with no distributed sampler, or do not let it shard",
        count=loader.passes,
    )


def _find_restarts(loader: Loader) -> RawFinding | None:
    """Find a loop that makes a new iterator for each step, and so always gets the same batch."""
    last, passes = loader.current, [p for p in loader.first_passes if p.first_trained]
    if loader.passes < LONG_STREAK or last is None or len(passes) < 2:
        return None
    # Only the first passes are kept. For the later ones, the totals have to do.
    first_took_one = all(p.taken == 1 and not p.ended for p in passes)
    always_takes_one = first_took_one and loader.batches <= loader.passes
    has_more_batches = not loader.samplers or loader.samplers[0][0].length != 1
    if not (
        always_takes_one and has_more_batches and _have_same_first_batch(loader, [*passes, last])
    ):
        return None
    evidence = [
        RawEvidence(passes[0].began, "a new iterator was made, and one batch was taken from it"),
        RawEvidence(passes[1].began, "another was made, and gave the same batch"),
    ]
    message = "a new iterator is made for every step, so the same first batch is read each time"
    fix = "make the iterator once, and renew it only when it is exhausted"
    return RawFinding(
        Severity.WARNING, message, passes[1].began, evidence, fix, count=loader.passes
    )


def _have_same_first_batch(loader: Loader, passes: list[LoaderEpoch]) -> bool:
    """Compare the first batch of each pass: by indices or, for an iterable dataset, by content."""
    if passes[0].orders:
        return all(one.repeats(passes[0]) for one in passes)
    return len(loader.samples) >= LONG_STREAK and len(set(loader.samples[1:])) == 1
