"""Finds weights that stay as they are although the job trains them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of, members, union
from ....replayer.state.op_window import Window
from ....replayer.state.ops import Op, descendants
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import LONG_STREAK, MIN_OCCASIONS, ParameterTally, Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule

_SHORT_DTYPES = ("bfloat16", "float16")

# A GradScaler halves its scale at each step that it skips. This many take it from 65,536 to 1/256.
_MAX_SKIPPED_AT_START = 24


@dataclass(eq=False)
class _History:
    """One optimizer's steps on fresh gradients, and what the samples between them showed."""

    first: Update
    steps: int = 0
    skipped: int = 0
    had_rate: bool = False
    parameters: Mask = 0  # an engine may take them out of the optimizer between steps
    stepped: Mask = 0  # at a rate above 0, and not sampled since
    still: ParameterTally = field(default_factory=ParameterTally)
    all_still: Recurrence[Location] = field(default_factory=Recurrence)


class WeightsStuck(Rule):
    """The job trains, but some or all of its weights never change.

    Whatever the cause, a step on a gradient should move a weight. It does not if the learning rate
    is always 0, if a `GradScaler` skips every step, or if a hand-written update changes a copy.
    In bfloat16, which has three digits, a small update to a large weight is rounded away, so the
    gains of norm layers stay at 1.

    ## Example

    ```python
    model = build().to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ```

    Use instead:

    ```python
    model = build()  # and run the forward under torch.autocast
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ```

    ## Limits

    - Only 32 elements of each weight are sampled. So single weights are reported only in 16-bit
      types, and only if the same elements of their gradients were not zero. A run that ends
      during its warm-up gets a note.
    - An optimizer whose weights moved at first, and then all stopped, gets a note.
    - Without an optimizer, an op window must show that the job added a gradient to its weight.
    """

    needs = (Fact.BACKWARDS, Fact.WEIGHTS, Fact.GRADIENT_SAMPLES)
    is_about_layers = True
    needs_whole_run = True

    def prepare(self) -> None:
        self._histories: dict[Optimizer, _History] = {}
        self._nonzero_gradient: Mask = 0
        self._update_by_hand: Op | None = None

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if not update.fresh or not self.has_room(self._histories, optimizer):
            return
        if (history := self._histories.get(optimizer)) is None:
            history = self._histories[optimizer] = _History(update)
        history.steps += 1
        history.parameters |= update.parameters
        history.skipped += update.skipped
        # An optimizer that chooses its own rate, as Adafactor may, has None.
        rates = zip(optimizer.groups, optimizer.learning_rates, strict=False)
        stepped = update.parameters & ~union(group for group, rate in rates if rate == 0)
        history.had_rate |= bool(stepped)
        history.stepped |= 0 if update.skipped else stepped

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.GRADIENTS:
            self._nonzero_gradient |= mask_of(values.keys) & ~mask_of(values.zero)

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        finite = ~self.state.parameters.non_finite
        for optimizer, history in self._histories.items():
            if checked := history.stepped & sample.compared & finite:
                history.still.add(checked & ~sample.changed)
                history.all_still.record(None if checked & sample.changed else optimizer.last_step)
            history.stepped &= ~sample.parameters

    def on_window(self, window: Window) -> None:
        if self._update_by_hand is None and (unheld := self._without_optimizer()):
            readers = descendants(op for ops in window.readers.values() for op in ops)
            updates = (op for op in readers if op.parameters & unheld and op.name in ("add", "sub"))
            self._update_by_hand = min(updates, key=lambda op: op.number, default=None)

    def why_not_applicable(self) -> str | None:
        has_moved = self._trained() & self.state.parameters.changed
        return None if has_moved else "no sample showed a weight move after a backward"

    def measurement(self) -> str:
        trained = self._trained()
        moved, total = (trained & self.state.parameters.changed).bit_count(), trained.bit_count()
        if moved == total:
            return f"all {total:,} trained weights moved" if total > 1 else "the one weight moved"
        return f"{moved:,} of the {total:,} trained weights moved in their samples"

    def _without_optimizer(self) -> Mask:
        """Return the parameters with gradients that no optimizer was seen to step on."""
        stepping = (each for each in self.state.optimizers.all() if each.last_step)
        return self.state.gradients.ever_written & ~union(each.parameters for each in stepping)

    def _trained(self) -> Mask:
        state = self.state
        held = state.optimizers.ever_held or ~0
        return held & state.gradients.ever_written & state.parameters.compared

    def conclude(self) -> Iterator[RawFinding]:
        for history in self._histories.values():
            yield from self._check(history)
        yield from self._check_unseen_updates()

    def _check(self, history: _History) -> Iterator[RawFinding]:
        optimizer, parameters = history.first.optimizer, self.state.parameters
        step, own = messages.step(optimizer), history.parameters & self._trained()
        never_moved = own & ~parameters.changed
        short = mask_of(p for p in members(never_moved) if self._dtype(p) in _SHORT_DTYPES)
        rounded = short & history.still.recurring & self._nonzero_gradient
        if rounded and history.steps >= LONG_STREAK:
            why = f"{self._dtype(next(members(rounded)))} rounds each update away"
            fix = "keep the weights in float32, and run the forward under torch.autocast"
            finding = self._describe(history, rounded, why, fix)
            schedule = self.state.schedules.driving(optimizer)
            if schedule is not None and schedule.curve.peak_step == schedule.curve.steps:
                finding.severity = Severity.NOTE  # the run ended during its warm-up
            yield finding
        elif not own or own != never_moved:
            since = history.all_still.example if own & self._nonzero_gradient else None
            if history.all_still.lasts and since is not None:
                yield self._describe_late(history, since)
        elif history.skipped == history.steps > _MAX_SKIPPED_AT_START:
            fix = "find the op that makes the gradients infinite at any loss scale"
            yield self._describe(history, own, "the GradScaler skipped every step", fix)
        elif not history.had_rate and history.steps >= LONG_STREAK:
            fix = "check the rate that the optimizer is built with, and its schedule"
            yield self._describe(history, own, "the learning rate is always 0", fix)
        elif history.all_still.lasts and own & self._nonzero_gradient:
            fix = "check that the step writes to the weights in place, and that nothing undoes it"
            yield self._describe(history, own, f"{step} has no effect", fix)

    def _dtype(self, parameter: int) -> str:
        found = self.state.parameters.definition(parameter)
        return found.dtype if found else ""

    def _describe(self, history: _History, stuck: Mask, why: str, fix: str) -> RawFinding:
        update = history.first
        optimizer, steps = update.optimizer, formatting.plural(history.steps, "time")
        evidence = [RawEvidence(s.call, "backward wrote gradients") for s in update.sources[-1:]]
        evidence.append(
            RawEvidence(update.call, f"{messages.step(optimizer)} ran {steps} on such gradients")
        )
        if optimizer.built is not None:
            evidence.insert(0, RawEvidence(optimizer.built, f"the {optimizer.name} was built"))
        message = self._message(stuck, why)
        return RawFinding(
            Severity.WARNING, message, update.call, evidence, fix, stuck, count=history.steps
        )

    def _message(self, stuck: Mask, why: str) -> str:
        names = self.state.parameters.names(stuck)
        return f"{names} never {messages.agree(stuck, 'changes', 'change')}: {why}"

    def _describe_late(self, history: _History, since: Location) -> RawFinding:
        optimizer = history.first.optimizer
        note = "no sampled weight changed from here to the end, though the rate was not 0"
        return RawFinding(
            Severity.NOTE,
            f"the {optimizer.name}'s weights stopped changing by step {since.step:,}",
            since,
            [RawEvidence(since, note)],
            "unless the model has converged, look for dead activations or a rate near 0",
            optimizer.parameters,
        )

    def _check_unseen_updates(self) -> Iterator[RawFinding]:
        """Report a job that updates by hand or in compiled code, if none of those weights moved."""
        state, backward = self.state, self.state.last_backward
        stuck = self._without_optimizer() & state.parameters.compared
        if not stuck or stuck & state.parameters.changed or backward is None or not state.finished:
            return
        evidence = [RawEvidence(backward.call, "backward wrote gradients")]
        at: Location | None = self._update_by_hand
        if at is not None and state.backward_passes > MIN_OCCASIONS:
            evidence.append(RawEvidence(at, "they were added to the weights, into a new tensor"))
            why, fix = "the update makes a copy", "update in place, under torch.no_grad()"
        elif (
            state.compiled_loop
            and stuck & state.optimizers.held
            and state.backward_passes >= LONG_STREAK
        ):
            at, why = backward.call, "the compiled step has no effect"
            fix = "record a short run without torch.compile, which will show the cause"
        else:
            return
        yield RawFinding(Severity.WARNING, self._message(stuck, why), at, evidence, fix, stuck)
