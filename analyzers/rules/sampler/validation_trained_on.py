"""Finds records that are held out for validation, and trained on all the same."""

from collections.abc import Iterator
from typing import NamedTuple

from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader, LoaderEpoch
from ....traces.records.events import Indices
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _sketches

# Fewer records, or a smaller share, could be an off-by-one at the cut.
_MIN_SHARED_RECORDS = 3
_MIN_SHARED_FRACTION = 0.05

# `drop_last` and padding change an epoch by less than this.
_DROPPED_FRACTION = 0.15

# So many ranks are enough to show how the job splits its data.
_MAX_RANKS = 8


class _Overlap(NamedTuple):
    trainer: Process
    loader: Loader
    fraction: float


class ValidationTrainedOn(RunRule):
    """Some of the records that the job validates on are also trained on, by this rank or another.

    That happens if each rank draws its own `random_split`, if two splits are drawn separately, or
    if records are repeated before the cut. The validation score is then too good.

    ## Example

    ```python
    torch.manual_seed(seed + rank)
    train, valid = random_split(dataset, [0.9, 0.1])
    ```

    Use instead:

    ```python
    train, valid = random_split(dataset, [0.9, 0.1], torch.Generator().manual_seed(seed))
    ```

    ## Limits

    - Both loaders must read the same dataset objects, through samplers, `Subset` or
      `ConcatDataset`. Equal records in different objects are not found.
    - Evaluating on a part of the training set, or on everything, is taken to be meant, unless the
      lengths of the two sets add up to that of their parent.
    - Ranks are compared only under a sampler that shards, which declares their datasets equal.
    - The overlap is estimated from a sample of 256 records, in the first epochs.
    """

    needs = (Fact.BACKWARDS, Fact.INDICES, Fact.EVALUATION)
    explains = ("sampler/ranks-overlap",)

    def why_not_applicable(self) -> str | None:
        has_pair = any(_evaluations(process) for process in self.run.processes)
        return None if has_pair else "no evaluation read from the dataset object that training does"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        peers = {p: group for group in self.data_parallel_groups() for p in group[:_MAX_RANKS]}
        for process in self.run.processes:
            if process.observed(*self.probes) and (process.rank or 0) < _MAX_RANKS:
                group = peers.get(process, [process])[:_MAX_RANKS]
                for loader, epoch in _evaluations(process):
                    if overlap := self._find_overlap(process, loader, epoch, group):
                        finding = _describe(process, loader, epoch, overlap)
                        finding.involves = peers.get(process, [])
                        yield process, finding
                        break

    def _find_overlap(
        self, process: Process, loader: Loader, epoch: LoaderEpoch, group: list[Process]
    ) -> _Overlap | None:
        training, held_out = epoch.follows, epoch.indices
        assert training is not None
        assert held_out is not None
        position = _sketches.training_loaders(process).index(training)
        counterparts = {
            peer: loaders[position]
            for peer in (group if training.shards > 1 else [process])
            if position < len(loaders := _sketches.training_loaders(peer))
        }
        epochs = {peer: _drawn(each, epoch.began.step) for peer, each in counterparts.items()}
        valid, *trained = _sketches.samples([held_out, *(e for f in epochs.values() for e in f)])
        everything: set[int] = set().union(*trained)
        if len(valid) < _MIN_SHARED_RECORDS or not everything:
            self.cannot_tell("the validation set is too small a part of the data to be compared")
            return None
        shared = valid & everything
        if len(shared) < max(_MIN_SHARED_RECORDS, _MIN_SHARED_FRACTION * len(valid)):
            return None
        is_nested = _may_be_nested(loader, list(counterparts.values()), valid, everything)
        if is_nested and not _is_meant_as_split(loader, training):
            return None
        peers = (p for p, found in epochs.items() if any(valid & {*e.sketch} for e in found))
        trainer = next(peers)
        return _Overlap(trainer, counterparts[trainer], len(shared) / len(valid))


def _drawn(loader: Loader, step: int) -> list[Indices]:
    """Later epochs do not count, since a job may label what it has scored."""
    earlier = (each for each in loader.first_passes if each.began.step < max(step, 1))
    epochs = (each.indices for each in earlier if each.first_trained)
    return [epoch for epoch in epochs if epoch is not None and epoch.sketch]


def _evaluations(process: Process) -> list[tuple[Loader, LoaderEpoch]]:
    """Return the first whole pass of each loader that only evaluates, on the training's dataset."""
    found = []
    for loader in process.data.loaders.values():
        epochs = (
            each
            for each in loader.first_passes
            if each.evaluates and each.indices and each.indices.done and each.indices.sketch
            if each.follows
            and each.follows.passes
            and loader.sources
            and each.follows.sources == loader.sources
        )
        if not loader.trains and (epoch := next(epochs, None)):
            found.append((loader, epoch))
    return found


def _is_meant_as_split(loader: Loader, training: Loader) -> bool:
    one, other = loader.definition, training.definition
    if not (one and other and one.length and other.length):
        return False
    return one.length + other.length == one.parent_length == other.parent_length


def _may_be_nested(
    loader: Loader, training: list[Loader], valid: set[int], trained: set[int]
) -> bool:
    """Return whether one set may lie inside the other, given that not all of each may be known."""
    is_all_known = loader.shards == 1 and all(
        _sketches.training_epochs(each)
        and each.shards == len(training)
        and each.setting("replacement") is not True
        for each in training
    )
    outside = (len(one - other) / len(one) for one, other in ((valid, trained), (trained, valid)))
    return not is_all_known or min(outside) <= _DROPPED_FRACTION


def _describe(
    process: Process, loader: Loader, epoch: LoaderEpoch, overlap: _Overlap
) -> RawFinding:
    trainer, training = overlap.trainer, overlap.loader
    share = f"about {overlap.fraction:.0%}"
    evidence = [
        RawEvidence(epoch.began, f"{process.name} validated on this loader's records"),
        RawEvidence(
            training.first_passes[0].began, f"{trainer.name} trained on some of them", trainer
        ),
    ]
    message = f"{share} of the validation records are also trained on"
    fix = "make one split, before any record is repeated, and take both sets from it"
    if trainer is not process:
        message += ", since the ranks split the data differently"
        fix = "split with a generator that has the same seed on every rank"
    at = next((each for each in (loader.split_at, loader.built) if each.stack), epoch.began)
    return RawFinding(Severity.WARNING, message, at, evidence, fix)
