"""Names what differed between two ranks just before their weights did."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.calls import Call, Location
from ....replayer.state.replicas import Basis
from ...engine import messages
from ...engine.rule import RawEvidence
from ._copies import Comparison
from ._drift_history import History, UpdateFacts

_MAX_LRS_SHOWN = 3

_LOAD_FIX = "load the checkpoint on every rank"


class Cause(NamedTuple):
    """`why` completes "they drifted apart: ...". `at` is a location of `process`."""

    process: Process
    at: Location
    why: str
    evidence: list[RawEvidence]
    fix: str


class Drift(NamedTuple):
    """`last_equal` is the last step at whose start the weights were equal, if they ever were."""

    comparison: Comparison
    histories: dict[Process, History]
    last_equal: int | None

    @property
    def ours(self) -> History:
        return self.histories[self.comparison.first]

    def update_pairs(self) -> Iterator[dict[Process, UpdateFacts]]:
        for pair in zip(*(each.updates for each in self.histories.values()), strict=False):
            yield dict(zip(self.histories, pair, strict=True))


def find(drift: Drift) -> Cause | None:
    """Return the first cause that the trace shows. What only some ranks did is the surest."""
    if drift.last_equal is None:
        return _weights_loaded(drift) or _written_by_hand(drift)
    finders = (
        _weights_loaded,
        _state_loaded,
        _used_before_wait,
        _reduction_lost,
        _different_batches,
        _not_reduced,
        _different_updates,
        _written_by_hand,
    )
    return next(filter(None, (finder(drift) for finder in finders)), None)


def _loaded_on_one_rank(
    drift: Drift, what: str, loads: Callable[[History], list[Call[Any]]]
) -> Cause | None:
    fewer, more = sorted(drift.histories, key=lambda process: len(loads(drift.histories[process])))
    if len(found := loads(drift.histories[more])) == len(loads(drift.histories[fewer])):
        return None
    why = f"{more.name} loaded {what}, and {fewer.name} did not"
    return Cause(more, found[-1], why, [RawEvidence(found[-1], why, more)], _LOAD_FIX)


def _weights_loaded(drift: Drift) -> Cause | None:
    def recent(history: History) -> list[Call[Any]]:
        """DistributedDataParallel broadcasts whatever was loaded before it was built."""
        wrappers = history.state.replicas.wrappers.values()
        built = [each.built.order for each in wrappers if each.parameters & history.parameters]
        later = (call for call in history.weight_loads if call.order > min(built, default=0))
        return [call for call in later if call.step >= (drift.last_equal or 0)]

    return _loaded_on_one_rank(drift, "weights", recent)


def _state_loaded(drift: Drift) -> Cause | None:
    return _loaded_on_one_rank(drift, "optimizer state", lambda history: history.state_loads)


def _used_before_wait(drift: Drift) -> Cause | None:
    if (use := drift.ours.early_use) is None:
        return None
    evidence = [
        RawEvidence(use.collective, "their gradients' all_reduce was started"),
        RawEvidence(use.op, "its tensor was used, with no wait() in between"),
    ]
    why = "their gradients' all_reduce is used before it has finished"
    return Cause(drift.comparison.first, use.op, why, evidence, "call wait() on its handle first")


def _reduction_lost(drift: Drift) -> Cause | None:
    if (op := drift.ours.lost_reduction) is None:
        return None
    evidence = [RawEvidence(op, "a copy of their gradients was reduced, and nothing read it")]
    why = "the result of their gradients' all_reduce is thrown away"
    return Cause(drift.comparison.first, op, why, evidence, "copy the result back into .grad")


def _different_batches(drift: Drift) -> Cause | None:
    """Ranks that split a model's layers between them must have the same batch and loss."""
    first, other, ranks = drift.comparison.first, drift.comparison.other, drift.comparison.ranks
    if ranks in first.replicas.data_parallel or ranks not in first.replicas.meshes:
        return None
    pair = next(drift.update_pairs(), {})
    ours, theirs = (pair[p].backward if pair else None for p in (first, other))
    if not (ours and theirs) or None in (ours.loss, theirs.loss) or ours.loss == theirs.loss:
        return None
    note = f"from equal weights, the loss was {ours.loss:.4g} on {first.name}"
    evidence = [RawEvidence(ours.call, f"{note} and {theirs.loss:.4g} on {other.name}")]
    loader, their_loader = first.data.training, other.data.training
    at: Location = ours.forwards[0] if ours.forwards else ours.call
    fix = "give these ranks the same inputs and the same seed"
    if loader and their_loader and loader.samples[:1] != their_loader.samples[:1]:
        at = Location(loader.sampler_location.stack or at.stack, ours.call.step, 0)
        evidence.insert(0, RawEvidence(at, "this gave them different batches"))
        fix = "split the data only over the data-parallel dimension of the mesh"
    why = "these ranks share one computation, but not its inputs"
    return Cause(first, at, why, [*_seeds(drift), *evidence], fix)


def _not_reduced(drift: Drift) -> Cause | None:
    first, basis = drift.comparison.first, drift.comparison.basis
    passes = [update.backward for update in drift.ours.updates if update.backward]
    has_wrapper = any(
        w.parameters & drift.ours.parameters for w in first.replicas.wrappers.values()
    )
    if basis < Basis.UNKNOWN_TO_WRAPPER:
        reduces = has_wrapper or basis is not Basis.DECLARED
        passes = [backward for backward in passes if reduces and not backward.reduced]
    if not passes:
        return None
    peers = formatting.ranks(drift.comparison.ranks)
    evidence = [
        RawEvidence(at, "the wrapper was told to ignore them")
        for parameters, at in first.replicas.left_local.items()
        if parameters & drift.ours.parameters
    ]
    evidence.append(RawEvidence(passes[0].call, "backward left each rank a gradient of its own"))
    fix = "all-reduce their gradients before the step, or have the wrapper or the mesh hold them"
    why = f"their gradients are not reduced over {peers}"
    return Cause(first, passes[0].call, why, evidence, fix)


def _different_updates(drift: Drift) -> Cause | None:
    causes = (
        _skipped_by_one(pair) or different_lrs(pair) or _different_norms(pair)
        for pair in drift.update_pairs()
    )
    return next(filter(None, causes), None)


def _skipped_by_one(pair: dict[Process, UpdateFacts]) -> Cause | None:
    skipping, stepping = sorted(pair, key=lambda process: not pair[process].skipped)
    if pair[skipping].skipped == pair[stepping].skipped:
        return None
    at, why = pair[skipping].call, f"{skipping.name} skipped a step that {stepping.name} took"
    fix = "reduce the gradients before the GradScaler checks them"
    return Cause(skipping, at, why, [RawEvidence(at, "the scaler skipped it", skipping)], fix)


def different_lrs(pair: dict[Process, UpdateFacts]) -> Cause | None:
    """Blame the rank that changed a scheduled rate, or else whose scheduler stepped last."""
    if len({update.lrs for update in pair.values()}) == 1:
        return None
    blamed = max(pair, key=lambda p: call.step if (call := pair[p].scheduler) else -1)
    blamed = next((process for process in pair if pair[process].is_rate_overwritten), blamed)
    scheduler = pair[blamed].scheduler
    evidence = [RawEvidence(scheduler, "the scheduler set the rate", blamed)] if scheduler else []
    for process, update in pair.items():
        listed = ", ".join(f"{lr:g}" for lr in update.lrs[:_MAX_LRS_SHOWN] if lr is not None)
        evidence.append(
            RawEvidence(update.call, f"{process.name} stepped at a rate of {listed}", process)
        )
    why = f"learning rates differ between {' and '.join(process.name for process in pair)}"
    fix = "step the scheduler on every rank, and give it a metric that was reduced over all of them"
    if pair[blamed].is_rate_overwritten:
        note = f"{blamed.name}'s rate was changed after its scheduler's last step"
        evidence.insert(0, RawEvidence(pair[blamed].call, note, blamed))
    if scheduler is None:
        fix = "find the line before this step that sets the rate, and run it alike on every rank"
    return Cause(blamed, scheduler or pair[blamed].call, why, evidence, fix)


def _different_norms(pair: dict[Process, UpdateFacts]) -> Cause | None:
    clips = {p: each.clipping for p, each in pair.items() if each.clipping and each.clipping.norm}
    norms = {clip.norm or 0 for clip in clips.values()}
    if len(norms) < 2 or not any(max(norms) > clip.call.event.limit for clip in clips.values()):
        return None
    evidence = [
        RawEvidence(clip.call, f"{messages.clip(clip)} found a norm of {clip.norm:.4g}", process)
        for process, clip in clips.items()
    ]
    why, fix = "each rank clips by a norm of its own", "clip by a norm that all ranks agree on"
    return Cause(next(iter(clips)), evidence[0].at, why, evidence, fix)


def _written_by_hand(drift: Drift) -> Cause | None:
    for process, history in drift.histories.items():
        if (op := history.random_write) is not None:
            why = "random numbers from each rank's own generator go into them"
            evidence = [*_seeds(drift), RawEvidence(op, f"{op.name} drew them", process)]
            return Cause(
                process, op, why, evidence, "draw from a generator that all ranks seed alike"
            )
        if (op := history.own_write) is not None:
            why = "they are written outside the optimizer's step"
            evidence = [RawEvidence(op, f"{op.name} wrote to them", process)]
            fix = "make this change on every rank, and all-reduce whatever it takes from the batch"
            return Cause(process, op, why, evidence, fix)
    return None


def _seeds(drift: Drift) -> list[RawEvidence]:
    ours, theirs = (history.seeding for history in drift.histories.values())
    if not (ours and theirs) or ours[1] == theirs[1]:
        return []
    return [
        RawEvidence(ours[0], f"the seed was {ours[1]} on one rank and {theirs[1]} on the other")
    ]
