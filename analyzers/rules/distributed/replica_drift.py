"""Finds weights, or learning rates, that differ between ranks on which they should be equal."""

from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.engine.observer import Observer
from ....replayer.engine.run import Process, Run
from ....replayer.foldable import is_within
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import mask_of
from ....replayer.state.optimizers import Update
from ....replayer.state.replicas import Basis
from ....replayer.state.rolling_hash import first_divergence
from ....replayer.state.schedulers import Schedule
from ....replayer.state.training_state import State
from ....replayer.state.weight_digests import Digests
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _copies, _drift_causes
from ._copies import Comparison
from ._drift_history import History, Samples, Scheduled, UpdateFacts, facts_of, scheduled

_SEVERITIES = {
    Basis.DECLARED: Severity.ERROR,
    Basis.REDUCED: Severity.ERROR,
    Basis.LEFT_LOCAL: Severity.NOTE,
}


class ReplicaDrift(RunRule):
    """Weights or learning rates that should be equal on several ranks are not.

    Parallel training reduces only gradients, and relies on every rank to apply them in the same way
    to the same weights. Otherwise the ranks train different models, and only one of those is saved.

    A weight must be equal on the ranks over which a wrapper or a mesh replicates it, or over which
    the job all-reduces its gradient. One that merely started equal must stay so if it trains along
    with such weights, was broadcast, or was kept equal in its first steps. The finding gives the
    steps between which the copies parted, and what differed: a load, a batch, a rate, a clip, a
    missing or unfinished reduction, or a write by the job.

    ## Example

    ```python
    plateau.step(epoch_loss)
    ```

    Use instead:

    ```python
    dist.all_reduce(epoch_loss)
    plateau.step(epoch_loss / dist.get_world_size())
    ```

    ## Limits

    - Weights are compared only at sampled steps, and must still differ at the last of those.
      Buffers are not compared.
    - Jobs that use `Join` or local SGD are not checked, since their ranks may differ on purpose.
      Nor are undeclared copies in a job that exchanges activations itself, which may be experts,
      shards or stages that only look alike.
    - A weight that the wrapper was told to ignore gets a note.
    """

    needs = (Fact.UPDATES, Fact.COLLECTIVES, Fact.WEIGHTS)

    _compared = 0  # the most weights that were compared between two ranks

    def why_not_applicable(self) -> str | None:
        reason = "no weight was found to have a copy on another rank"
        return super().why_not_applicable() or (None if self._compared else reason)

    def measurement(self) -> str:
        return f"{formatting.plural(self._compared, 'weight')} matched the copies on other ranks"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for ranks in self.run.attempts():
            observed = {rank: p for rank, p in ranks.items() if p.observed(*self.probes)}
            if any(p.collectives.uses_join or p.replicas.averagings for p in observed.values()):
                self.cannot_tell("under Join or local SGD, ranks may differ on purpose")
            elif found := _compare_lrs(observed) or self._compare_weights(observed):
                yield found

    def _compare_weights(self, ranks: dict[int, Process]) -> tuple[Process, RawFinding] | None:
        comparisons = list(filter(self._should_agree, _copies.compare(ranks)))
        for each in comparisons:
            self._compared = max(self._compared, each.compared)
            if each.basis <= Basis.REDUCED and not each.compared:
                self.cannot_tell("the ranks' weights were not sampled after the same step")
        differing = (each for each in comparisons if each.drifted or each.at_exit)
        worst = min(differing, key=lambda each: (not each.drifted, each.basis), default=None)
        if worst is None:
            return None
        if (found := _describe(worst)) is None:
            self.cannot_tell("the ranks' weights differed only after their last shared sample")
        else:
            found[1].involves = [ranks[rank] for rank in worst.ranks if rank in ranks]
        return found

    def _should_agree(self, comparison: Comparison) -> bool:
        replicas, loader = comparison.other.replicas, comparison.other.data.training
        if comparison.basis <= Basis.KEPT_EQUAL:
            return True
        if comparison.basis is Basis.BROADCAST:  # and not independent runs from one start
            works_together = replicas.sends_by_hand or bool(loader and loader.shards > 1)
            return works_together and not replicas.gathers_by_hand
        if (replicas.gathers_by_hand or replicas.sends_by_hand) and comparison.drifted:
            self.cannot_tell("weights that started equal now differ, and may be experts or shards")
            return False
        return True


class _LrCollector(Observer):
    """Collects some of the updates whose rates `Replicas` hashes, in a second replay of a rank."""

    def __init__(self, state: State, positions: range) -> None:
        self._lrs, self._positions = state.replicas.learning_rates, positions
        self._state = state
        self._scheduler: Scheduled | None = None
        self.by_position: dict[int, UpdateFacts] = {}

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._scheduler = scheduled(self._state, call)

    def on_update(self, update: Update) -> None:
        if is_within(position := self._lrs.count - 1, self._positions):
            self.by_position.setdefault(position, facts_of(update, self._scheduler))


def _compare_lrs(ranks: dict[int, Process]) -> tuple[Process, RawFinding] | None:
    """Find an update of one tensor's copies or shards in which the rates differed."""
    groups = {g for p in ranks.values() for g in (*p.replicas.data_parallel, *p.replicas.meshes)}
    for group in sorted(groups):
        processes = [ranks[rank] for rank in group if rank in ranks]
        if processes and (cause := _first_different_lrs(processes)):
            message = f"{cause.why}, so their weights drift apart"
            finding = RawFinding(Severity.ERROR, message, cause.at, cause.evidence, cause.fix)
            finding.involves = processes
            return cause.process, finding
    return None


def _first_different_lrs(group: list[Process]) -> _drift_causes.Cause | None:
    first, history = group[0], group[0].replicas.learning_rates
    differing = [p for p in group if p.replicas.learning_rates.digest != history.digest]
    if not differing:
        return None
    # Prefer a rank with as many updates. Any other may merely have been stopped at another step.
    other = min(differing, key=lambda p: p.replicas.learning_rates.count != history.count)
    positions = first_divergence([history, other.replicas.learning_rates]) or range(0)
    ours, theirs = (
        Run.replay_again(process, lambda state: _LrCollector(state, positions)).by_position
        for process in (first, other)
    )
    pairs = ({first: ours[n], other: theirs[n]} for n in sorted(ours.keys() & theirs.keys()))
    return next(filter(None, map(_drift_causes.different_lrs, pairs)), None)


def _describe(comparison: Comparison) -> tuple[Process, RawFinding] | None:
    first, other = comparison.first, comparison.other
    step, last_equal, pairs = _first_difference(comparison)
    steps = range(step if last_equal is None else last_equal, step)
    histories = {
        process: Run.replay_again(
            process,
            lambda state, side=side: History(state, _mask(pairs, side), steps),  # type: ignore[misc]
        )
        for side, process in enumerate((first, other))
    }
    cause = _drift_causes.find(_drift_causes.Drift(comparison, histories, last_equal))
    if not comparison.drifted and (cause is None or cause.at.step >= step):
        return None
    ours = histories[first]
    made_at = messages.made_at(ours.state, pairs[0][0].parameter)
    at = Location((ours.step_call or made_at).stack, step, 0)
    names, ranks = ours.state.parameters.names(ours.parameters), f"{first.name} and {other.name}"
    since = ", the first that was compared"
    if last_equal is not None:
        since = f"; at step {last_equal:,} they were equal"
    evidence = [RawEvidence(at, f"{names} differed at step {step:,}{since}", first)]
    message = f"{names} should be equal on {ranks}, and drifted apart"
    if comparison.basis > Basis.REDUCED:
        message = f"{names} started equal on {ranks}, and drifted apart"
    elif last_equal is None and cause is None:
        message = f"{names} should be equal on {ranks}, and differed from the start"
    fix = "start from the same weights, and change them only in ways that every rank repeats"
    finding = RawFinding(_SEVERITIES.get(comparison.basis, Severity.WARNING), message, at, [], fix)
    if cause is not None:
        finding.message, finding.at, finding.fix = f"{message}: {cause.why}", cause.at, cause.fix
    finding.evidence = [*(cause.evidence if cause else ()), *evidence]
    return cause.process if cause else first, finding


def _mask(pairs: list[tuple[Digests, Digests]], side: int) -> int:
    return mask_of(pair[side].parameter for pair in pairs)


def _first_difference(
    comparison: Comparison,
) -> tuple[int, int | None, list[tuple[Digests, Digests]]]:
    """Return when the first weights parted for good, their last equal step, and those weights."""
    pairs = comparison.drifted or comparison.at_exit
    ours = Run.replay_again(comparison.first, lambda state: Samples(state, _mask(pairs, 0)))
    theirs = Run.replay_again(comparison.other, lambda state: Samples(state, _mask(pairs, 1)))
    parted: dict[tuple[int, int], list[tuple[Digests, Digests]]] = {}
    for pair in pairs:
        one, other = ours.digests[pair[0].parameter], theirs.digests[pair[1].parameter]
        steps = sorted(one.keys() & other.keys())
        last_equal = max((step for step in steps if one[step] == other[step]), default=-1)
        step = next((step for step in steps if step > last_equal), last_equal)
        parted.setdefault((step, last_equal), []).append(pair)
    step, last_equal = min(parted)
    return step, None if last_equal < 0 else last_equal, parted[step, last_equal]
