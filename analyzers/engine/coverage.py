"""Decides which facts one process's trace shows in full, so that silence is not taken for a pass.

A fact can fall short in three ways, and each keeps the rules that need it from passing:

- It is *hidden*: some of its events left no trace. A rule that reasons from their absence would be
  wrong, so its findings are dropped too.
- It is *partial*: what was recorded is true, but a value never arrived, a cap was hit, or a device
  could not be read. Findings stand.
- It is *absent*: the job did nothing of the kind, so there was nothing to check.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...replayer import frameworks, torch_errors
from ...replayer.engine.observer import Observer
from ...replayer.state.calls import Call, Location
from ...replayer.state.definitions import Mask, Stack
from ...replayer.state.memory import HOST
from ...replayer.state.op_window import BackwardPass
from ...replayer.state.optimizers import Update
from ...replayer.state.parameters import WeightSample
from ...replayer.state.training_state import State
from ...traces.records import definitions, events
from .facts import Fact

# The name in traces of the recorder's event writer, through which every probe writes.
EVENT_WRITER = "ledger"

_NO_EVALUATION = "no module was called in eval mode or without gradients"
_COMPILED = "torch.compile hides calls inside compiled functions"
_REPLAYED = "the replay of a CUDA graph hides the calls that it captured"

# The facts that each subject of an `Unseen` event belongs to.
_FACTS_OF_SUBJECT: dict[str, Iterable[Fact]] = {
    events.LOSS: [Fact.LOSSES],
    events.GRADIENT_NORM: [Fact.LOSSES],
    events.LOCAL_GRADIENT_NORM: [Fact.LOSSES],
    events.LOSS_SCALE: [Fact.SCALER_CALLS],
    events.LEARNING_RATES: [Fact.SCHEDULES],
    events.WEIGHTS: [Fact.WEIGHTS],
    events.GRADIENTS: [Fact.GRADIENT_SAMPLES],
    events.LOADED_WEIGHTS: [Fact.LOADS],
    events.WEIGHTS_AT_FIRST_USE: [Fact.LOADS],
    events.METRIC: [Fact.METRICS],
    events.BATCH: [Fact.BATCHES],
    events.BEFORE_WRITE: [Fact.SAVED_TENSORS],
    events.AFTER_WRITE: [Fact.SAVED_TENSORS],
    events.SAVED_TENSORS: [Fact.SAVED_TENSORS],
    events.GRAPH_LIFETIMES: [Fact.GRAPH_LIFETIMES],
    events.SEEDS: [Fact.SEEDS],
    events.STACKS: Fact,
    # Format 1.0 does not say what a value that never arrived was.
    "": [Fact.LOSSES, Fact.WEIGHTS, Fact.BATCHES, Fact.SCALER_CALLS],
}

_Shortfalls = Iterator[tuple[Iterable[Fact], str]]


@dataclass
class Coverage:
    """The facts that fall short, each with the reason."""

    hidden: dict[Fact, str]
    partial: dict[Fact, str]
    absent: dict[Fact, str]

    def why_hidden(self, needs: Iterable[Fact]) -> str | None:
        return _first_reason(self.hidden, needs)

    def why_unseen(self, needs: Iterable[Fact]) -> str | None:
        return self.why_hidden(needs) or _first_reason(self.partial, needs)

    def why_absent(self, needs: Iterable[Fact]) -> str | None:
        return _first_reason(self.absent, needs)


def why_probe_is_off(state: State, probes: Iterable[str]) -> str | None:
    """Return which of these probes failed or was off, as a reason for the report."""
    for probe in (*probes, EVENT_WRITER):
        if probe in state.probes_off:
            return f"the {probe} probe failed ({state.probes_off[probe]})"
        if probe not in state.definitions.probes:
            return f"the {probe} probe was off"
    return None


class CoverageTracker(Observer):
    """Follows a replay, and notes each time that a rule would have lacked a value."""

    call_types = (events.Forward,)

    def __init__(self, state: State) -> None:
        self._state = state
        self._has_evaluation = self._has_reused_gradients = self._has_carried_sample = False
        self._lacks_rate = self._lacks_scale = self._lacks_overwritten_tensor = False
        self._stacks_in_windows: set[int] = set()
        self._first_steps: dict[int, int] = {}  # by the stack of a backward
        self._has_last_loss: dict[Stack, bool] = {}  # by a backward's line
        self._updated_since_sample: Mask = 0

    def on_call(self, call: Call[Any]) -> None:
        event = call.event
        self._has_evaluation |= call.parent is None and not (event.training and event.grad_enabled)

    def on_backward(self, backward: BackwardPass) -> None:
        call, failure = backward.call, backward.call.failure
        if call.event.accumulates:
            self._first_steps.setdefault(call.event.stack, call.step)
            self._has_last_loss[call.stack[:1]] = backward.loss is not None
            if any(root.sources for root in backward.roots):
                self._stacks_in_windows.add(call.event.stack)
        if failure is not None and torch_errors.is_overwritten_tensor(failure):
            self._lacks_overwritten_tensor |= not any(saved.outdated for saved in backward.saved)

    def on_update(self, update: Update) -> None:
        rates = update.optimizer.learning_rates
        self._updated_since_sample |= update.parameters
        self._has_reused_gradients |= len(update.fresh) < len(update.contributions)
        self._lacks_rate |= not update.skipped and (not rates or None in rates)
        self._lacks_scale |= bool(self._state.scaler_calls) and self._state.loss_scale is None

    def on_values(self, values: events.Values) -> None:
        self._has_carried_sample |= values.subject == events.CARRIED_GRADIENTS

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        self._updated_since_sample &= ~sample.parameters

    def coverage(self) -> Coverage:
        """Return the result, once the replay is over."""
        coverage = Coverage(*map(_by_fact, (self._hidden(), self._partial(), self._absent())))
        if reason := coverage.hidden.get(Fact.EVERY_CALL):
            # What seems not to have happened may have happened there.
            for fact in coverage.absent.keys() - {Fact.WEIGHTS, Fact.MEMORY}:
                coverage.partial.setdefault(fact, reason)
        return coverage

    def _hidden(self) -> _Shortfalls:
        state = self._state
        engine, parameters = state.parameters.engine, state.definitions.all(definitions.Parameter)
        if engine and not frameworks.shows_gradients(engine, parameters):
            yield [Fact.GRADIENTS], f"{engine} keeps the gradients"
        if state.calls.concurrent:
            yield [Fact.GRADIENTS], "several threads trained at once"
        if state.training_replay is not None:
            yield [Fact.GRADIENTS, Fact.EVERY_CALL], _REPLAYED
        if state.compiled_loop:
            yield [Fact.EVERY_CALL], _COMPILED

    def _partial(self) -> _Shortfalls:
        yield from self._unseen_code()
        for subject, reason in self._state.unseen.items():
            yield _FACTS_OF_SUBJECT.get(subject, []), reason
        yield from self._missing_values()

    def _unseen_code(self) -> _Shortfalls:
        state = self._state
        if state.training_replay is not None:
            calls = [Fact.FORWARDS, Fact.EVALUATION, Fact.BACKWARDS, Fact.UPDATES, Fact.COLLECTIVES]
            yield [*calls, Fact.MEMORY], _REPLAYED
        if state.has_replayed_forward:
            yield [Fact.FORWARDS, Fact.EVALUATION], _REPLAYED
        if state.has_replayed:
            yield [Fact.OPS], "the replay of a CUDA graph hides its ops"
        if state.compiled:
            yield [Fact.OPS], "torch.compile hides ops"
        if state.compiled_loop and not all(o.updates for o in state.optimizers.inner()):
            yield [Fact.UPDATES], _COMPILED
        if reason := why_probe_is_off(state, ["windows"]):
            yield [Fact.OPS], reason
        for stack, step in self._first_steps.items():
            if stack not in self._stacks_in_windows:
                yield [Fact.OPS], f"no op window covered a loss of step {step}"

    def _missing_values(self) -> _Shortfalls:
        state = self._state
        if self._has_reused_gradients:
            subjects = (events.CARRIED_GRADIENTS, events.USED_GRADIENTS)
            reason = next(filter(None, map(state.unseen.get, subjects)), None)
            if reason or not self._has_carried_sample:
                unsampled = "gradients outlived a step, and their values were not sampled"
                yield [Fact.GRADIENT_VALUES], reason or unsampled
        if state.ending.ended_at is None:
            yield [Fact.ENDING], "the trace does not show how every process ended"
        # A loss that was not read, as under the profiler, matters only if no weights were either.
        if self._updated_since_sample and not all(self._has_last_loss.values()):
            yield [Fact.LOSSES], "the last losses were not read"
        if self._lacks_rate and state.schedules.all():
            yield [Fact.SCHEDULES], "a learning rate is not known"
        if self._lacks_scale:
            yield [Fact.SCALER_CALLS], "the loss scale is not known"
        if self._lacks_overwritten_tensor:
            yield [Fact.SAVED_TENSORS], "the tensor that failed torch's check was not found"
        if any(loader.batches and not loader.samples for loader in state.data.loaders.values()):
            yield [Fact.BATCHES], "a loader's batches were not sampled"
        parameters = state.definitions.all(definitions.Parameter)
        devices = {parameter.device.partition(":")[0] for parameter in parameters} - {"meta"}
        for device in sorted({HOST, *devices} - state.memory.series.keys()):
            yield [Fact.MEMORY], f"memory was not measured on {device}"

    def _absent(self) -> _Shortfalls:
        state = self._state
        has_held_out_data = any(not each.trains for each in state.data.loaders.values())
        has_metric = any(schedule.takes_metric for schedule in state.schedules.all())
        for fact, is_present, reason in (
            (Fact.FORWARDS, state.counts[events.Forward], "no module was called"),
            (Fact.EVALUATION, self._has_evaluation or has_held_out_data, _NO_EVALUATION),
            (Fact.BACKWARDS, state.counts[events.Backward], "no backward ran"),
            (Fact.UPDATES, state.optimizers.updates, "no optimizer stepped"),
            (Fact.SCALER_CALLS, state.counts[events.ScalerCall], "no GradScaler was enabled"),
            (Fact.CLIPS, state.clippings, "torch's clipping functions were not called"),
            (Fact.SCHEDULES, state.schedules.all(), "no scheduler stepped"),
            (Fact.GRADIENTS, state.gradients.ever_written, "no gradient was written"),
            (Fact.WEIGHTS, state.parameters.compared, "no weight was sampled twice"),
            (Fact.CHECKPOINTS, state.checkpoints.resumptions, "torch.load read no checkpoint"),
            (Fact.LOADS, state.counts[events.LoadWeights], "load_state_dict was not called"),
            (Fact.METRICS, has_metric, "no scheduler follows a metric"),
        ):
            if not is_present:
                yield [fact], reason


def _by_fact(shortfalls: _Shortfalls) -> dict[Fact, str]:
    reasons: dict[Fact, str] = {}
    for facts, reason in shortfalls:
        reasons = dict.fromkeys(facts, reason) | reasons
    return reasons


def _first_reason(reasons: dict[Fact, str], facts: Iterable[Fact]) -> str | None:
    return next((reasons[fact] for fact in facts if fact in reasons), None)
