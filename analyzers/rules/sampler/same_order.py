from collections.abc import Iterator
from itertools import pairwise

from ....replayer.state.dataloaders import Loader, LoaderEpoch
from ....replayer.state.definitions import Stack
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Fewer could come in the same order by chance.
_MIN_INDICES = 12


class SameOrder(Rule):
    """A sampler that is meant to shuffle gives the same order in every epoch.

    `DistributedSampler` shuffles from its seed and its epoch, and the epoch stays 0 until someone
    calls `set_epoch`. Each rank then sees the same samples in the same batches, every time. Seeding
    a generator anew before each epoch has the same effect.

    ## Example

    ```python
    for epoch in range(epochs):
        train(loader)
    ```

    Use instead:

    ```python
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        train(loader)
    ```

    ## Limits

    A sampler counts as meant to shuffle if it is one of torch's random ones, has a `shuffle` flag
    that is set, or keeps an `epoch`. A fixed permutation is left alone, and so is another run of
    the same seed with a new optimizer.
    """

    probes = ("loaders", "indices", "backward", "optimizers")
    reads_gradients = False
    needs_whole_run = True

    def why_not_applicable(self) -> str | None:
        has_epochs = any(len(passes) > 1 for passes in self._epochs().values())
        return None if has_epochs else "no training loader with a sampler was read twice"

    def conclude(self) -> Iterator[RawFinding]:
        for passes in self._epochs().values():
            loader = passes[0][0]
            pairs = [(a, b) for (_, a), (_, b) in pairwise(passes) if a.optimizer == b.optimizer]
            if pairs and all(b.repeats(a, 2) for a, b in pairs) and _shuffles(loader, pairs[0][0]):
                count = sum(known.passes for known in {known for known, _ in passes}) - 1
                yield _describe(loader, *pairs[0], count)

    def _epochs(self) -> dict[Stack, list[tuple[Loader, LoaderEpoch]]]:
        """By the line that built the loader, which may do so for each epoch."""
        found: dict[Stack, list[tuple[Loader, LoaderEpoch]]] = {}
        for loader in self.state.data.loaders.values():
            for one in loader.first_passes:
                if one.optimizer and one.taken > 1 and one.indices is not None:
                    found.setdefault(loader.built.stack, []).append((loader, one))
        return found


def _shuffles(loader: Loader, first: LoaderEpoch) -> bool:
    indices, flag = first.indices, loader.setting("shuffle")
    if indices is None or indices.ascending or indices.items < _MIN_INDICES or flag is False:
        return False
    is_random = any(
        "Random" in s.type_name and s.type_name.startswith("torch.") for s, _ in loader.samplers
    )
    return flag is True or is_random or loader.setting("epoch") is not None


def _describe(loader: Loader, first: LoaderEpoch, second: LoaderEpoch, count: int) -> RawFinding:
    name = loader.samplers[-1][0].type_name.rpartition(".")[2]
    epoch = second.began.event.epoch
    if epoch is not None and epoch == first.began.event.epoch:
        why = f"set_epoch was not called, so its epoch is still {epoch}"
        fix = "call sampler.set_epoch(epoch) before each epoch"
    else:
        why = "its generator starts from the same state each time"
        fix = "seed the generator once, before the first epoch, or add the epoch to the seed"
    clues = [
        RawEvidence(loader.sampler_location, f"the {name} was built to shuffle"),
        RawEvidence(first.began, "one epoch drew its order"),
        RawEvidence(second.began, f"the next drew the same: {why}"),
    ]
    message = f"the {name} repeats its order in every epoch: {why}"
    return RawFinding(Severity.WARNING, message, second.began, clues, fix, count=count)
