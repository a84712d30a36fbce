from collections.abc import Iterator
from itertools import pairwise

from ....replayer.state.dataloaders import Loader, LoaderEpoch
from ....replayer.state.definitions import Stack
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Fewer indices, or batches, could come in the same order by chance.
_MIN_INDICES = 12
_MIN_BATCHES = 2


class SameOrder(Rule):
    """A sampler that is meant to shuffle gives the same order in every epoch.

    `DistributedSampler` derives its order from its seed and its epoch number, and that number stays
    0 until `set_epoch` is called. Each rank then sees the same samples in the same batches in every
    epoch. Reseeding a generator with the same value before each epoch has the same effect.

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

    - A sampler counts as meant to shuffle if it is one of torch's random samplers, has a `shuffle`
      attribute that is true, or has an `epoch` attribute. A fixed permutation is not reported.
    - Epochs that train different optimizers are not compared, so a sweep can reuse its seed.
    - Only the first four epochs of each loader are compared.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.INDICES)
    needs_whole_run = True
    explains = ("sampler/incomplete-epochs",)

    def why_not_applicable(self) -> str | None:
        has_epochs = any(len(epochs) > 1 for epochs in self._epochs_by_line().values())
        return None if has_epochs else "no training loader with a sampler was read twice"

    def conclude(self) -> Iterator[RawFinding]:
        for found in self._epochs_by_line().values():
            loaders, epochs = zip(*found, strict=True)
            pairs = [(a, b) for a, b in pairwise(epochs) if a.optimizer == b.optimizer]
            if not pairs or not all(b.repeats(a, _MIN_BATCHES) for a, b in pairs):
                continue
            first, second = pairs[0]
            if _is_meant_to_shuffle(loaders[0], first):
                repeats = sum(loader.passes for loader in set(loaders)) - 1
                yield _describe(loaders[0], first, second, repeats)

    def _epochs_by_line(self) -> dict[Stack, list[tuple[Loader, LoaderEpoch]]]:
        """Group training epochs by the line that built their loader, which may run every epoch."""
        found: dict[Stack, list[tuple[Loader, LoaderEpoch]]] = {}
        for loader in self.state.data.loaders.values():
            for epoch in loader.first_passes:
                if epoch.optimizer and epoch.taken >= _MIN_BATCHES and epoch.indices is not None:
                    found.setdefault(loader.built.stack, []).append((loader, epoch))
        return found


def _is_meant_to_shuffle(loader: Loader, epoch: LoaderEpoch) -> bool:
    indices, shuffle = epoch.indices, loader.setting("shuffle")
    if indices is None or indices.ascending or indices.items < _MIN_INDICES or shuffle is False:
        return False
    types = (sampler.type_name for sampler, _ in loader.samplers)
    has_random_sampler = any(name.startswith("torch.") and "Random" in name for name in types)
    return shuffle is True or has_random_sampler or loader.setting("epoch") is not None


def _describe(loader: Loader, first: LoaderEpoch, second: LoaderEpoch, count: int) -> RawFinding:
    name = loader.samplers[-1][0].type_name.rpartition(".")[2]
    epoch = second.began.event.epoch
    if epoch is not None and epoch == first.began.event.epoch:
        why = f"set_epoch was not called, so its epoch is still {epoch}"
        fix = "call sampler.set_epoch(epoch) before each epoch"
    else:
        why = "its generator starts from the same state each time"
        fix = "seed the generator once, before the first epoch, or add the epoch to the seed"
    evidence = [
        RawEvidence(loader.sampler_location, f"the {name} was built to shuffle"),
        RawEvidence(first.began, "one epoch drew its order"),
        RawEvidence(second.began, f"the next drew the same: {why}"),
    ]
    message = f"the {name} repeats its order in every epoch: {why}"
    return RawFinding(Severity.WARNING, message, second.began, evidence, fix, count=count)
