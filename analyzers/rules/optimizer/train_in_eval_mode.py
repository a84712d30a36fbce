"""Finds training that continues in eval mode because nothing called `train()` again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer import formatting
from ....replayer.locations import is_called_by_library
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import Mask, Stack
from ....replayer.state.optimizers import Update
from ....replayer.state.training_state import ModeChange
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule

_Forward = Call[events.Forward]
# A stack id and the grad mode. One line may serve both training and validation.
_CallSite = tuple[int, bool]

# Bounds each collection below, for a job that generates code or switches modes constantly.
_MAX_TRACKED_CALLS = 64


@dataclass(eq=False)
class _EvalPeriod:
    """Consecutive updates after an `eval()`, with fewer layers in training mode than before."""

    change: ModeChange
    forward_after_change: _Forward | None  # the validation, if there was one
    last_training_forward: _Forward | None
    first_affected_forward: _Forward
    first_affected_update: Update
    covers_whole_model: bool
    is_reported: bool = False


@dataclass(eq=False)
class _ModelHistory:
    """The modes in which one model has trained."""

    # The last forward that trained with all the expected layers in training mode.
    reference: _Forward | None = None
    training_mode_sites: set[_CallSite] = field(default_factory=set)
    period: _EvalPeriod | None = None
    whole_model_periods: int = 0
    # The updates with no layer active, before any had one, and the `eval()` that is behind them.
    from_start: Recurrence[tuple[_Forward, Update]] = field(default_factory=Recurrence)
    first_eval: tuple[ModeChange, _Forward] | None = None


class TrainInEvalMode(Rule):
    """A model that trained with dropout or batch norm active continues training in eval mode.

    Validation calls `eval()`, and that mode stays until something calls `train()`. If `train()` is
    called only once, or only at the start of an epoch that has validation in the middle, the rest
    of training runs without dropout and with frozen batch norm statistics.

    ## Example

    ```python
    for step, batch in enumerate(loader):
        train_on(batch)
        if step % 100 == 0:
            validate(model)  # calls model.eval()
    ```

    Use instead:

    ```python
    for step, batch in enumerate(loader):
        train_on(batch)
        if step % 100 == 0:
            validate(model)
            model.train()
    ```

    ## Limits

    - A model that never trained in training mode is assumed to be meant that way, unless `eval()`
      was called by a routine that evaluates it. So is a single `eval()` that no validation follows.
    - Only torch's own dropout, normalization, attention and recurrent layers count, and its
      functional dropout.
    """

    needs = (Fact.UPDATES, Fact.FORWARDS, Fact.GRADIENTS, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    call_types = (events.Forward,)

    def prepare(self) -> None:
        self._models: dict[int, _ModelHistory] = {}  # by module id
        self._stacks_that_enabled_training: set[Stack] = set()
        self._evals_awaiting_forward: list[ModeChange] = []
        self._forward_after: dict[ModeChange, _Forward] = {}

    def on_mode_change(self, change: ModeChange) -> None:
        if not change.training:
            recent = self._evals_awaiting_forward[-_MAX_TRACKED_CALLS:]
            self._evals_awaiting_forward = [*recent, change]
        elif len(self._stacks_that_enabled_training) < _MAX_TRACKED_CALLS:
            self._stacks_that_enabled_training.add(change.stack)

    def on_call(self, call: Call[Any]) -> None:
        if not isinstance(event := call.event, events.Forward):
            return
        layers = self.state.active_layers(event)
        if layers and (model := self._models.get(event.module)) is not None:
            reference = model.reference
            is_fully_active = reference is not None and layers >= self._active_layers(reference)
            if is_fully_active and len(model.training_mode_sites) < _MAX_TRACKED_CALLS:
                model.training_mode_sites.add(_call_site(call))
        if not self._evals_awaiting_forward:
            return
        parameters = self.state.contents.get(event.module, 0)
        for change in [c for c in self._evals_awaiting_forward if _may_affect(c, parameters)]:
            self._evals_awaiting_forward.remove(change)
            self._forward_after[change] = call
            if len(self._forward_after) > _MAX_TRACKED_CALLS:
                del self._forward_after[next(iter(self._forward_after))]

    def on_update(self, update: Update) -> None:
        forwards: dict[int, list[_Forward]] = {}
        for source in update.sources:
            for forward in source.forwards:
                if self.state.contents.get(forward.event.module, 0) & update.parameters:
                    forwards.setdefault(forward.event.module, []).append(forward)
        for module, calls in forwards.items():
            model = self._models.get(module) or self._models.setdefault(module, _ModelHistory())
            self._record_update(model, calls, update)

    def _record_update(self, model: _ModelHistory, calls: list[_Forward], update: Update) -> None:
        """Start, continue or end a model's eval period, given the forwards behind an update."""
        forward = calls[0]
        if len(calls) > 1:
            forward = max(calls, key=lambda call: (self._active_layers(call), call.order))
        reference, period = model.reference, model.period
        self._record_start(model, forward, update)
        if reference is None or self._active_layers(forward) >= self._active_layers(reference):
            model.reference, model.period = forward, None
            model.training_mode_sites.add(_call_site(forward))
        elif period is None:
            model.period = period = self._begin_period(reference, forward, update)
            if period is None:
                model.reference = forward  # the job chose this mode, so expect it from now on
                return
            if period.covers_whole_model:
                model.whole_model_periods += 1
            is_recurring = model.whole_model_periods >= MIN_OCCASIONS
            if is_recurring and _is_unintended(model, period, calls):
                self._report(period, updates=1)
        elif period.is_reported:
            self.seen_again(period.change.stack)
        elif _is_unintended(model, period, calls):
            self._report(period, updates=2)  # this one, and the one that began the period
        elif not period.covers_whole_model:
            model.reference, model.period = forward, None  # some layers were frozen on purpose

    def _record_start(self, model: _ModelHistory, forward: _Forward, update: Update) -> None:
        """Follow a model that an evaluation left in eval mode before it ever trained."""
        if not model.from_start.occasions:
            parameters = self.state.contents.get(forward.event.module, 0)
            change = None  # the job's own first `eval()` since any `train()`
            for each in reversed(self.state.mode_changes):
                if each.parameters & parameters and each.training:
                    break
                if each.parameters & parameters and not is_called_by_library(each.stack):
                    change = each
            evaluation = self._forward_after.get(change) if change and change.layers else None
            if change and evaluation and _is_made_for(change, evaluation, forward):
                model.first_eval = (change, evaluation)
        model.from_start.record(None if forward.event.training else (forward, update))

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for model in self._models.values():
            history = model.from_start
            if model.first_eval and history.example and history.lasts:
                change, evaluation = model.first_eval
                period = _EvalPeriod(change, evaluation, None, *history.example, True)
                if history.count == history.occasions and not history.example[0].event.active:
                    yield self._describe(period, history.count)

    def _active_layers(self, forward: _Forward) -> int:
        return self.state.active_layers(forward.event)

    def _report(self, period: _EvalPeriod, updates: int) -> None:
        period.is_reported = True
        if not self.seen_again(period.change.stack, updates):
            self.report(period.change.stack, self._describe(period, updates))

    def _begin_period(
        self, reference: _Forward, forward: _Forward, update: Update
    ) -> _EvalPeriod | None:
        """Return the period that an `eval()` between the two forwards began, unless it is meant."""
        parameters = self.state.contents.get(forward.event.module, 0)
        changes = (
            change
            for change in reversed(self.state.mode_changes)
            if reference.order < change.order < forward.order and _may_affect(change, parameters)
        )
        change = next(changes, None)
        if change is None or change.training or not change.parameters:
            return None
        if change.stack in self._stacks_that_enabled_training:
            return None  # the job picks the mode for each batch, as in `model.train(flag)`
        return _EvalPeriod(
            change,
            forward_after_change=self._forward_after.get(change),
            last_training_forward=reference,
            first_affected_forward=forward,
            first_affected_update=update,
            covers_whole_model=change.parameters == parameters,
        )

    def _describe(self, period: _EvalPeriod, updates: int) -> RawFinding:
        before, first = period.last_training_forward, period.first_affected_forward
        validation, update = period.forward_after_change, period.first_affected_update
        name = self.state.module_name(first.event.module)
        count = self._active_layers(before) if before else period.change.layers
        active = f"dropout or batch norm active in {formatting.plural(count, 'layer')}"
        at, switched = _eval_call(period.change), self.state.module_name(period.change.module)
        evidence = [RawEvidence(before, f"{name} trained with {active}")] if before else []
        effect = "switched that off" if before else f"ended the mode that has {active}"
        evidence.append(RawEvidence(at, f"{switched}.eval() {effect}"))
        if validation is not None and _call_site(validation) != _call_site(first):
            evidence.append(RawEvidence(validation, "the model was evaluated"))
        evidence += [
            RawEvidence(first, "training continued, and train() had not been called"),
            RawEvidence(update.call, f"{messages.step(update.optimizer)} used the result"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{name} {'continues training' if before else 'trains'} in eval mode, "
            "without its dropout or batch statistics",
            at,
            evidence,
            "call model.train() after validation, or before each training step",
            count=updates,
        )


def _is_unintended(model: _ModelHistory, period: _EvalPeriod, calls: list[_Forward]) -> bool:
    """Return whether the usual training loop resumed after a validation, or a recurring eval()."""
    if _call_site(period.first_affected_forward) not in model.training_mode_sites:
        return False  # another loop, for another phase
    if period.covers_whole_model and model.whole_model_periods >= MIN_OCCASIONS:
        return True
    if period.forward_after_change is None:
        return False
    site = _call_site(period.forward_after_change)
    is_training_site = site in model.training_mode_sites or site in map(_call_site, calls)
    return not is_training_site


def _is_made_for(change: ModeChange, evaluation: _Forward, training: _Forward) -> bool:
    """Return whether `eval()` is called in a routine that evaluates, and that does not train."""
    callers = [{(s.file, s.line) for s in each.stack} for each in (change, evaluation, training)]
    return not evaluation.event.grad_enabled and bool(callers[0] & callers[1] - callers[2])


def _may_affect(change: ModeChange, parameters: Mask) -> bool:
    # A module with no parameters, such as a dropout layer, may belong to any model.
    return bool(change.parameters & parameters) or not change.parameters


def _call_site(forward: _Forward) -> _CallSite:
    return forward.event.stack, forward.event.grad_enabled


def _eval_call(change: ModeChange) -> Location:
    """Return where `eval()` was called, skipping any override of `train` that it went through."""
    stack = change.stack
    while len(stack) > 1 and stack[0].function.endswith((".train", ".eval")):
        if not any(site.function.endswith("Module.eval") for site in stack):
            break
        stack = stack[1:]
    return Location(stack, change.step, change.order)
