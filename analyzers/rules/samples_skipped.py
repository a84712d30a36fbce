from collections.abc import Iterator

from ...replayer.data import Loader, Pass
from .. import words
from ..findings import Severity
from ..rule import Clue, Diagnosis, Rule

# Sharding a shard again leaves half of it at most, plus padding. `drop_last` leaves far more.
_SHARE_KEPT = 0.67

# So many new iterators, with no more batches from each, are a loop's and not short epochs.
_FEWEST_RESTARTS = 8
_MOST_BATCHES_EACH = 1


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

    id = "sampler/samples-skipped"
    probes = ("loaders", "indices", "backward", "samples")
    reads_gradients = False
    needs_whole_run = True
    causes = ("sampler/same-order",)

    def nothing_to_check(self) -> str | None:
        return None if self.state.data.training else "no loader fed a backward"

    def conclude(self) -> Iterator[Diagnosis]:
        for loader in self.state.data.loaders.values():
            if loader.trains and loader.first_passes:
                yield from filter(None, [_judge_sharding(loader) or _judge_restarts(loader)])


def _judge_sharding(loader: Loader) -> Diagnosis | None:
    whole = next((p for p in loader.first_passes if p.indices and p.indices.done), None)
    batch = loader.definition.batch_size or 1 if loader.definition else 1
    for sampler, built in loader.samplers[1:]:
        replicas = dict(sampler.settings).get("num_replicas")
        if whole is None or whole.indices is None or not sampler.length or sampler.inner:
            continue
        is_shard = isinstance(replicas, int) and replicas > 1
        outer = [s for s, _ in loader.samplers if s is not sampler and _shards(dict(s.settings))]
        drawn = whole.indices.items
        if (
            is_shard
            and outer
            and drawn <= max(_SHARE_KEPT * sampler.length, sampler.length / 2 + batch)
            and drawn < sampler.length
        ):
            name, again = (s.type_name.rpartition(".")[2] for s in (sampler, outer[0]))
            clues = [
                Clue(built, f"the {name} gives this rank {words.plural(sampler.length, 'sample')}"),
                Clue(loader.built, f"a {again} sharded those again"),
                Clue(whole.began, f"a whole epoch drew only {drawn:,} of them"),
            ]
            dropped = 1 - drawn / sampler.length
            message = f"the data is sharded twice, so each epoch drops {dropped:.0%} of it"
            fix = (
                "give the framework a loader without a distributed sampler, or do not let it shard"
            )
            at = built if built.stack else loader.built
            return Diagnosis(Severity.WARNING, message, at, clues, fix, count=loader.passes)
    return None


def _shards(settings: dict[str, object]) -> bool:
    counts = (settings.get("num_replicas"), settings.get("num_processes"))
    return any(isinstance(count, int) and count > 1 for count in counts)


def _judge_restarts(loader: Loader) -> Diagnosis | None:
    if (
        loader.passes < _FEWEST_RESTARTS
        or loader.batches > _MOST_BATCHES_EACH * loader.passes + _FEWEST_RESTARTS
    ):
        return None
    last, passes = loader.current, [p for p in loader.first_passes if p.first_trained]
    if (
        last is None
        or len(passes) < 2
        or any(p.ended or p.taken > _MOST_BATCHES_EACH for p in passes)
    ):
        return None
    if not _starts_alike(loader, [*passes, last]) or (
        loader.samplers and loader.samplers[0][0].length == 1
    ):
        return None
    clues = [
        Clue(passes[0].began, "a new iterator was made, and one batch was taken from it"),
        Clue(passes[1].began, "another was made, and gave the same batch"),
    ]
    message = (
        "a new iterator is made for every step, so the same first batch is read again and again"
    )
    fix = "make the iterator once, and renew it only when it is exhausted"
    return Diagnosis(Severity.WARNING, message, passes[1].began, clues, fix, count=loader.passes)


def _starts_alike(loader: Loader, passes: list[Pass]) -> bool:
    if passes[0].orders:
        return all(one.repeats(passes[0]) for one in passes)
    return len(loader.samples) >= _FEWEST_RESTARTS and len(set(loader.samples[1:])) == 1
