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
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

_LOAD_NAMES = {events.LoadWeights: "weights", events.LoadOptimizerState: "optimizer state"}
_MAX_LRS_SHOWN = 3


class ReplicaDrift(RunRule):
    """Weights or learning rates that should be equal on all ranks are not.

    Data-parallel training averages only the gradients, and relies on every rank to apply them in
    the same way to the same weights. That breaks if a scheduler sees each rank's local loss, if
    only one rank loads a checkpoint, or if the initial weights were never broadcast. The ranks then
    train different models, and only one of those is saved.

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

    - The rule compares the parameters of a `DistributedDataParallel`, and parameters whose
      gradients the job all-reduces itself. Buffers and sharded parameters are not compared.
    - Weights are compared only at sampled steps, and must still differ at the last of those.
    - Jobs that use `Join` or local SGD are not reported, since their ranks may differ on purpose.
    """

    needs = (Fact.UPDATES, Fact.COLLECTIVES, Fact.WEIGHTS)

    def why_not_applicable(self) -> str | None:
        if reason := super().why_not_applicable():
            return reason
        has_replicas = any(process.replicas.parameters for process in self.run.processes)
        return None if has_replicas else "no weights are replicated by DDP or a plain all_reduce"

    def measurement(self) -> str | None:
        for group in self.data_parallel_groups():
            samples = set.intersection(*(set(process.replicas.weights) for process in group))
            return f"the {len(group)} replicas were equal at {len(samples):,} samples"
        return None

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for group in self.data_parallel_groups():
            if any(p.collectives.uses_join or p.replicas.averagings for p in group):
                self.cannot_tell("under Join or local SGD, ranks may differ on purpose")
            elif found := _compare_lrs(group):
                yield found
            elif any(process.replicas.unsynced for process in group):
                self.cannot_tell("some steps used gradients that were not reduced")
            elif found := _compare_weights(group):
                yield found
            elif not any(set.intersection(*(set(p.replicas.weights) for p in group))):
                self.cannot_tell("the ranks' weights were not sampled after the same step")


class _UpdateLrs(NamedTuple):
    """The learning rates of one optimizer step, and the last scheduler step before it."""

    lrs: tuple[float | None, ...]
    step_call: Call[Any]
    scheduler_call: Call[Any] | None


class _LrCollector(Observer):
    """Collects the learning rates of some updates, in a second replay of one rank."""

    def __init__(self, state: State, positions: range) -> None:
        self._state, self._positions = state, positions
        self._scheduler_call: Call[Any] | None = None
        self.by_position: dict[int, _UpdateLrs] = {}

    def on_schedule(self, schedule: Schedule, call: Call[Any]) -> None:
        self._scheduler_call = call

    def on_update(self, update: Update) -> None:
        replicas, optimizer = self._state.replicas, update.optimizer
        position = replicas.learning_rates.count - 1
        if optimizer.parameters & replicas.parameters and position in self._positions:
            lrs = _UpdateLrs(optimizer.learning_rates, update.call, self._scheduler_call)
            self.by_position.setdefault(position, lrs)


class _WeightCollector(Observer):
    """Collects each replicated parameter's digest at one step, in a second replay of one rank."""

    def __init__(self, state: State, step: int) -> None:
        self.state, self._step = state, step
        self.digests: dict[int, int] = {}
        # The last optimizer step before the digests were taken, or else the first one after.
        self.step_call: Call[Any] | None = None

    def on_update(self, update: Update) -> None:
        updates_replicas = update.optimizer.parameters & self.state.replicas.parameters
        if updates_replicas and (not self.digests or self.step_call is None):
            self.step_call = update.call

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.WEIGHTS and self.state.step == self._step and not self.digests:
            self.digests = replicated_digests(values, self.state.replicas.parameters)


def _compare_lrs(group: list[Process]) -> tuple[Process, RawFinding] | None:
    """Find the first update in which a rank used other learning rates than the group's first."""
    first, history = group[0], group[0].replicas.learning_rates
    differing = [p for p in group if p.replicas.learning_rates.digest != history.digest]
    if not differing:
        return None
    # Prefer a rank with as many updates. Any other may merely have been stopped at another step.
    other = min(differing, key=lambda p: p.replicas.learning_rates.count != history.count)
    positions = first_divergence([history, other.replicas.learning_rates])
    if positions is None:
        return None
    ours, theirs = (
        Run.replay_again(process, lambda state: _LrCollector(state, positions)).by_position
        for process in (first, other)
    )
    for position in sorted(ours.keys() & theirs.keys()):
        if ours[position].lrs != theirs[position].lrs:
            return _describe_lrs(group, {first: ours[position], other: theirs[position]})
    return None


def _describe_lrs(
    group: list[Process], updates: dict[Process, _UpdateLrs]
) -> tuple[Process, RawFinding]:
    """Describe two ranks' updates, and blame the rank whose scheduler stepped last."""

    def last_scheduled(process: Process) -> int:
        call = updates[process].scheduler_call
        return call.step if call else -1

    blamed = max(updates, key=last_scheduled)
    scheduler_call = updates[blamed].scheduler_call
    at = scheduler_call or updates[blamed].step_call
    evidence = [RawEvidence(at, "the scheduler set the rate", blamed)] if scheduler_call else []
    for process, update in updates.items():
        listed = ", ".join(f"{lr:g}" for lr in update.lrs[:_MAX_LRS_SHOWN] if lr is not None)
        note = f"{process.name} stepped at a rate of {listed}"
        evidence.append(RawEvidence(update.step_call, note, process))
    names = " and ".join(process.name for process in updates)
    message = f"learning rates differ between {names}, so their weights drift apart"
    fix = "step the scheduler on every rank, and give it a metric that was reduced over all of them"
    return blamed, RawFinding(Severity.ERROR, message, at, evidence, fix, involves=group)


def _compare_weights(group: list[Process]) -> tuple[Process, RawFinding] | None:
    """Find a rank whose weights differ from those of the group's first, up to the last sample."""
    for other in group[1:]:
        ours, theirs = group[0].replicas.weights, other.replicas.weights
        steps = sorted(ours.keys() & theirs.keys())
        last_equal = max((step for step in steps if ours[step] == theirs[step]), default=-1)
        if later := [step for step in steps if step > last_equal]:
            return _describe_weights(group, other, last_equal, later[0])
    return None


def _describe_weights(
    group: list[Process], other: Process, last_equal: int, step: int
) -> tuple[Process, RawFinding] | None:
    """Name the parameters that differ at `step`. `last_equal` is -1 if they were never equal."""
    first = group[0]
    ours, theirs = (
        Run.replay_again(process, lambda state: _WeightCollector(state, step))
        for process in (first, other)
    )
    if len(ours.digests) != len(theirs.digests) or ours.step_call is None:
        return None
    # Parameter ids are local to a process, so the digests are paired by order.
    pairs = zip(ours.digests.items(), theirs.digests.values(), strict=True)
    differing = mask_of(parameter for (parameter, digest), their in pairs if digest != their)
    names = ours.state.parameters.names(differing or ours.state.replicas.parameters)
    since = ", the first that was compared"
    if last_equal >= 0:
        since = f"; at step {last_equal:,} they were equal"
    evidence = [RawEvidence(ours.step_call, f"{names} differed at step {step:,}{since}")]
    blamed, at = first, Location(ours.step_call.stack, step, 0)
    fix = "start from the same weights, and change them only in ways that every rank repeats"
    for kind, what in _LOAD_NAMES.items():
        if _load_count(first, kind) != _load_count(other, kind):
            blamed = first if _load_count(first, kind) > _load_count(other, kind) else other
            _, at = blamed.loads[kind]
            note = f"{blamed.name} loaded {what}, and the other did not"
            evidence.insert(0, RawEvidence(at, note, blamed))
            fix = "load the checkpoint on every rank"
            break
    message = f"{names} should be equal on {first.name} and {other.name}, and drifted apart"
    return blamed, RawFinding(Severity.ERROR, message, at, evidence, fix, involves=group)


def _load_count(process: Process, kind: type) -> int:
    return process.loads[kind][0] if kind in process.loads else 0
