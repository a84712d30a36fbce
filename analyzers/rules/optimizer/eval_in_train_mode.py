"""Finds validation that runs with dropout or batch norm still in training mode."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer.opgraph import forward_outputs
from ....replayer.opgraph.forward_outputs import OutputUse
from ....replayer.state.calls import Call
from ....replayer.state.dataloaders import Loader
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import Window
from ....replayer.state.optimizers import Update
from ....replayer.state.training_state import ModeChange
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_SourceLine = tuple[str, int]


@dataclass(eq=False)
class _ForwardSite:
    """The history of one line that runs a forward with dropout or batch norm active."""

    first: Call[events.Forward]
    parameters: Mask
    count: int = 0
    backward_passes_at_last_call: int = -1
    # A loader from which the line took several batches with no backward between them.
    loader: Loader | None = None
    preceding_train_calls: set[_SourceLine] = field(default_factory=set)
    output_use: OutputUse | None = None  # None until an op window shows it


class EvalInTrainMode(Rule):
    """A model under training is validated with dropout or batch norm active.

    `torch.no_grad()` does not change the mode. Without `eval()`, dropout makes the metrics noisy
    and worse, and batch norm mixes the validation data into its running statistics, which are then
    saved with the model.

    ## Example

    ```python
    with torch.no_grad():
        for x, y in validation_loader:
            correct += (model(x).argmax(1) == y).sum()
    ```

    Use instead:

    ```python
    model.eval()
    with torch.no_grad():
        for x, y in validation_loader:
            correct += (model(x).argmax(1) == y).sum()
    model.train()
    ```

    ## Limits

    - A forward counts as validation if no backward uses its output, and it is either compared with
      labels or run over a DataLoader that is never used for training.
    - A forward that follows a `train()` call made just for it, as in Monte Carlo dropout or batch
      norm recalibration, is not reported. Neither is a model in eval mode of which the job has put
      some layers back, as for test-time adaptation.
    - Computing a metric on the training batch gets a note.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.EVALUATION, Fact.LOADERS, Fact.EVERY_CALL)
    call_types = (events.Forward, events.Backward)

    def prepare(self) -> None:
        self._sites: dict[tuple[int, bool], _ForwardSite] = {}  # by stack id and grad mode
        self._trained: Mask = 0
        self._last_update_order = 0
        self._last_evaluation_order = 0
        self._train_calls_before_updates: set[_SourceLine] = set()
        self._training_forwards: dict[int, Call[events.Forward]] = {}  # by module id

    def on_update(self, update: Update) -> None:
        self._trained |= update.optimizer.parameters
        for change in reversed(self.state.mode_changes):
            # A `train()` from before the last evaluation may have been made for that evaluation.
            since = max(self._last_update_order, self._last_evaluation_order)
            if not change.training or change.order < since:
                break
            self._train_calls_before_updates.add(_calling_line(change))
        self._last_update_order = update.call.order

    def on_call(self, call: Call[Any]) -> None:
        state, event = self.state, call.event
        if isinstance(event, events.Backward):
            forward = state.last.get(events.Forward)
            if forward is not None and forward.event.grad_enabled:
                self._training_forwards[forward.event.module] = forward
        elif isinstance(event, events.Forward) and state.active_layers(event):
            # Checkpoint recomputations and closures are part of training.
            is_nested = call.enclosing(events.Backward) or call.enclosing(events.Step)
            change = state.last_mode_change(state.contents.get(event.module, 0))
            is_chosen = not event.training and change is not None and change.training
            if not is_nested and not is_chosen:
                self._record_forward(call)

    def on_window(self, window: Window) -> None:
        for call, use in forward_outputs.output_uses(window).items():
            if (site := self._sites.get((call.event.stack, call.event.grad_enabled))) is not None:
                site.output_use = max(use, site.output_use or use)

    def conclude(self) -> Iterator[RawFinding]:
        if not self.state.backward_passes:
            return
        for site in self._sites.values():
            has_own_train_call = bool(site.preceding_train_calls - self._train_calls_before_updates)
            if has_own_train_call or not site.parameters & self._trained:
                continue
            event = site.first.event
            training = self._training_forwards.get(event.module)
            trains_elsewhere = training is not None and training.event.stack != event.stack
            if event.grad_enabled and not trains_elsewhere:
                continue
            if _is_validation(site):
                yield self._describe(site, training, Severity.WARNING)
            elif site.output_use is OutputUse.SCORED_ON_TRAINING_INPUT:
                yield self._describe(site, training, Severity.NOTE)
            elif site.output_use is None and not event.grad_enabled:
                self.cannot_tell("no op window showed what a forward in training mode was for")

    def _record_forward(self, call: Call[events.Forward]) -> None:
        state, event = self.state, call.event
        key = (event.stack, event.grad_enabled)
        if not self.has_room(self._sites, key):
            return
        site = self._sites.setdefault(key, _ForwardSite(call, state.contents.get(event.module, 0)))
        site.count += 1

        loader = state.data.last_loader
        no_backward_since = site.backward_passes_at_last_call == state.backward_passes
        if no_backward_since and loader is not None and loader.position > 1:
            batch = state.last.get(events.Batch)
            if batch is not None and batch.order > state.last[events.Forward].order:
                site.loader = loader
        site.backward_passes_at_last_call = state.backward_passes

        train_call = next((c for c in reversed(state.mode_changes) if c.training), None)
        if train_call is not None and train_call.order > self._last_update_order > 0:
            site.preceding_train_calls.add(_calling_line(train_call))
            if not event.grad_enabled:
                self._last_evaluation_order = call.order

    def _describe(
        self, site: _ForwardSite, training: Call[events.Forward] | None, severity: Severity
    ) -> RawFinding:
        name = self.state.module_name(site.first.event.module)
        what = (
            "its output was compared with labels"
            if site.loader is None
            else "it ran over a DataLoader"
        )
        evidence = (
            [RawEvidence(training, f"{name} trains here, in training mode")] if training else []
        )
        evidence += [
            RawEvidence(site.first, "it ran again with dropout or batch norm still active"),
            RawEvidence(site.first, f"{what}, and no backward used it"),
        ]
        return RawFinding(
            severity,
            f"{name} is evaluated in training mode, with dropout or batch norm active",
            site.first,
            evidence,
            "call model.eval() before evaluating, and model.train() after",
            count=site.count,
        )


def _is_validation(site: _ForwardSite) -> bool:
    if site.output_use is OutputUse.SCORED:
        return True
    reads_held_out_data = site.loader is not None and not site.loader.trains
    unobserved_under_no_grad = site.output_use is None and not site.first.event.grad_enabled
    return reads_held_out_data and (site.output_use is OutputUse.READ or unobserved_under_no_grad)


def _calling_line(change: ModeChange) -> _SourceLine:
    """Return the line that called `train()`, skipping any overrides of that method."""
    callers = (site for site in change.stack if not site.function.endswith(".train"))
    return next(((site.file, site.line) for site in callers), ("", 0))
