from collections.abc import Iterator
from typing import Any, NamedTuple

from ....replayer.engine.observer import Observer
from ....replayer.engine.run import Process, Run
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import mask_of
from ....replayer.state.optimizers import Update
from ....replayer.state.replicas import replicated_digests
from ....replayer.state.rolling_hash import first_divergence
from ....replayer.state.schedulers import Schedule
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

_LOADED = {events.LoadWeights: "weights", events.LoadOptimizerState: "optimizer state"}


class _Rate(NamedTuple):
    rates: tuple[float | None, ...]
    step: Call[Any]
    set_by: Call[Any] | None


class _Visit(Observer):
    """The rates of some updates, and the weights at one step."""

    def __init__(self, state: State, updates: range, step: int | None) -> None:
        self.state, self._updates, self._step = state, updates, step
        self.rates: dict[int, _Rate] = {}
        self.digests: dict[int, int] = {}
        self.last_step: Call[Any] | None = None  # before that sample
        self._scheduled: Call[Any] | None = None

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._scheduled = call

    def on_update(self, update: Update) -> None:
        replicas = self.state.replicas
        if update.optimizer.parameters & replicas.parameters:
            if (position := replicas.learning_rates.count - 1) in self._updates:
                self.rates[position] = _Rate(
                    update.optimizer.learning_rates, update.call, self._scheduled
                )
            if not self.digests or self.last_step is None:
                self.last_step = update.call

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.WEIGHTS and self.state.step == self._step and not self.digests:
            self.digests = replicated_digests(values, self.state.replicas.parameters)


class ReplicaDrift(RunRule):
    """Weights or learning rates that should be equal on all ranks are not.

    Data-parallel training averages gradients and trusts each rank to apply them alike. A scheduler
    that sees a local loss, a checkpoint that only one rank loads, or replicas that never shared
    their initial weights break that. The ranks then train different models, and one is saved.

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

    Replicas are the parameters of a DistributedDataParallel, and those whose gradients the job
    all-reduces itself. Weights are compared at sampled steps, and must still differ at the last.
    Jobs that use `Join` or local SGD are left alone.
    """

    probes = ("optimizers", "collectives", "samples")
    follows = (
        "distributed/collective-mismatch",
        "distributed/uneven-steps",
        "distributed/unsynced-step",
    )

    def why_not_applicable(self) -> str | None:
        has_replicas = any(process.replicas.parameters for process in self.run.processes)
        return super().why_not_applicable() or (
            None if has_replicas else "no weights are replicated"
        )

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for ranks in self.run.attempts():
            for peers in dict.fromkeys(process.replicas.peers for process in ranks.values()):
                group = [ranks[r] for r in peers if r in ranks and ranks[r].observed(*self.probes)]
                if len(group) > 1 and not any(
                    p.collectives.uses_join or p.replicas.averagings for p in group
                ):
                    yield from filter(None, [_compare_rates(group) or _compare_weights(group)])


def _visit(process: Process, updates: range, step: int | None = None) -> _Visit:
    return Run.replay_again(process, lambda state: _Visit(state, updates, step))


def _compare_rates(group: list[Process]) -> tuple[Process, RawFinding] | None:
    first, tally = group[0], group[0].replicas.learning_rates
    # One with another count may only have been stopped at another moment.
    unlike = (p for p in group if p.replicas.learning_rates.digest != tally.digest)
    other = min(unlike, key=lambda p: p.replicas.learning_rates.count != tally.count, default=None)
    doubt = first_divergence([tally, other.replicas.learning_rates]) if other is not None else None
    if other is None or doubt is None:
        return None
    ours, theirs = _visit(first, doubt).rates, _visit(other, doubt).rates
    position = next(
        (n for n in doubt if n in ours and n in theirs and ours[n].rates != theirs[n].rates), None
    )
    if position is None:
        return None
    pairs = ((first, ours[position]), (other, theirs[position]))
    setter = max(pairs, key=lambda pair: pair[1].set_by.step if pair[1].set_by else -1)
    at = setter[1].set_by or setter[1].step
    clues = [RawEvidence(at, "the scheduler set the rate", setter[0])] if setter[1].set_by else []
    for process, rate in pairs:
        listed = ", ".join(f"{value:g}" for value in rate.rates[:3] if value is not None)
        clues.append(
            RawEvidence(rate.step, f"{process.name} stepped at a rate of {listed}", process)
        )
    message = (
        f"learning rates differ between {first.name} and {other.name}, so their weights drift apart"
    )
    fix = "step the scheduler on every rank, and give it a metric that was reduced over all of them"
    return setter[0], RawFinding(Severity.ERROR, message, at, clues, fix, involves=group)


def _compare_weights(group: list[Process]) -> tuple[Process, RawFinding] | None:
    first = group[0]
    if any(process.replicas.unsynced for process in group):
        return None
    for other in group[1:]:
        ours, theirs = first.replicas.weights, other.replicas.weights
        steps = sorted(ours.keys() & theirs.keys())
        agreed = max((step for step in steps if ours[step] == theirs[step]), default=-1)
        if steps and agreed < steps[-1]:
            return _describe(group, other, agreed, next(step for step in steps if step > agreed))
    return None


def _describe(
    group: list[Process], other: Process, agreed: int, step: int
) -> tuple[Process, RawFinding] | None:
    first = group[0]
    ours, theirs = (_visit(process, range(0), step) for process in (first, other))
    if len(ours.digests) != len(theirs.digests) or ours.last_step is None:
        return None
    pairs = zip(ours.digests.items(), theirs.digests.values(), strict=True)
    differing = mask_of(parameter for (parameter, digest), their in pairs if digest != their)
    names = ours.state.parameters.names(differing or ours.state.replicas.parameters)
    since = (
        f"; at step {agreed:,} they were equal" if agreed >= 0 else ", the first that was compared"
    )
    clues = [RawEvidence(ours.last_step, f"{names} differed at step {step:,}{since}")]
    speaker, at = first, Location(ours.last_step.stack, step, 0)
    fix = "start from the same weights, and change them only in ways that every rank repeats"
    for kind, what in _LOADED.items():
        loader = max((first, other), key=lambda process: process.loads.get(kind, (0,))[0])
        if first.loads.get(kind, (0,))[0] != other.loads.get(kind, (0,))[0]:
            speaker, at = loader, loader.loads[kind][1]
            clues.insert(
                0, RawEvidence(at, f"{loader.name} loaded {what}, and the other did not", loader)
            )
            fix = "load the checkpoint on every rank"
            break
    message = f"{names} should be equal on {first.name} and {other.name}, and drifted apart"
    return speaker, RawFinding(Severity.ERROR, message, at, clues, fix, involves=group)
