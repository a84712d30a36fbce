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
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_MAX_LINES = 256


@dataclass(eq=False)
class _Line:
    """The forwards from one line with dropout or batch norm active."""

    first: Call[events.Forward]
    contents: Mask
    count: int = 0
    passes: int = -1  # the backward passes before its latest call
    loader: Loader | None = None  # of which it took several batches with no backward between
    choices: set[tuple[str, int]] = field(default_factory=set)  # the `train` calls just before it
    fate: OutputUse | None = None


class EvalInTrainMode(Rule):
    """A model under training is validated with dropout or batch norm active.

    `torch.no_grad()` does not change the mode. Without `eval()`, dropout makes the score noisy and
    worse, and batch norm takes the validation data into its running statistics, which are then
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

    A forward counts as validation if its output feeds no backward, and either it is compared with
    labels or it runs over a loader that never trains. One that follows a `train()` of its own, as
    in Monte Carlo dropout or recalibration, is left alone. Scoring the training batch gets a note.
    """

    probes = ("optimizers", "backward", "modules", "loaders")
    call_types = (events.Forward, events.Backward)
    reads_gradients = False
    needs_every_call = True

    def prepare(self) -> None:
        self._lines: dict[tuple[int, bool], _Line] = {}
        self._trained: Mask = 0
        self._last_update = 0
        self._last_evaluation = 0
        self._for_training: set[tuple[str, int]] = (
            set()
        )  # the `train` calls that an update has followed
        self._training: dict[int, Call[events.Forward]] = {}  # by module

    def on_update(self, update: Update) -> None:
        self._trained |= update.optimizer.parameters
        for change in reversed(self.state.mode_changes):
            # Those since the last evaluation, which may have had a `train` of its own.
            if not change.training or change.order < max(self._last_update, self._last_evaluation):
                break
            self._for_training.add(_place(change))
        self._last_update = update.call.order

    def on_call(self, call: Call[Any]) -> None:
        state, event = self.state, call.event
        if isinstance(event, events.Backward):
            forward = state.last.get(events.Forward)
            if forward is not None and forward.event.grad_enabled:
                self._training[forward.event.module] = forward
        if not isinstance(event, events.Forward) or not state.active_layers(event):
            return
        if call.enclosing(events.Backward) or call.enclosing(events.Step):
            return
        if (key := (event.stack, event.grad_enabled)) not in self._lines and len(
            self._lines
        ) >= _MAX_LINES:
            return
        contents = state.contents.get(event.module, 0)
        line = self._lines.setdefault(key, _Line(call, contents))
        line.count += 1
        loader = state.data.last_loader
        if line.passes == state.backward_passes and loader is not None and loader.position > 1:
            batch = state.last.get(events.Batch)
            line.loader = (
                loader if batch and batch.order > state.last[events.Forward].order else line.loader
            )
        line.passes = state.backward_passes
        change = next((c for c in reversed(state.mode_changes) if c.training), None)
        if change is not None and change.order > self._last_update > 0:
            line.choices.add(_place(change))
            self._last_evaluation = self._last_evaluation if event.grad_enabled else call.order

    def on_window(self, window: Window) -> None:
        for call, fate in forward_outputs.output_uses(window).items():
            if (line := self._lines.get((call.event.stack, call.event.grad_enabled))) is not None:
                line.fate = max(fate, line.fate or fate)

    def conclude(self) -> Iterator[RawFinding]:
        for line in self._lines.values():
            training = self._training.get(line.first.event.module)
            if line.choices - self._for_training or not line.contents & self._trained:
                continue
            if not self.state.backward_passes:
                continue
            if line.first.event.grad_enabled and (
                training is None or training.event.stack == line.first.event.stack
            ):
                continue
            held_out = line.loader is not None and not line.loader.trains
            unseen = line.fate is None and not line.first.event.grad_enabled
            if line.fate is OutputUse.SCORED or (
                held_out and (line.fate is OutputUse.READ or unseen)
            ):
                yield self._describe(line, training, Severity.WARNING)
            elif line.fate is OutputUse.SCORED_ON_TRAINING_INPUT:
                yield self._describe(line, training, Severity.NOTE)

    def _describe(
        self, line: _Line, training: Call[events.Forward] | None, severity: Severity
    ) -> RawFinding:
        name = self.state.module_name(line.first.event.module)
        what = (
            "its output was scored against labels"
            if line.loader is None
            else "it ran over a loader"
        )
        clues = [RawEvidence(training, f"{name} trains here, in training mode")] if training else []
        clues += [
            RawEvidence(line.first, "it ran again with dropout or batch norm still active"),
            RawEvidence(line.first, f"{what}, and no backward used it"),
        ]
        return RawFinding(
            severity,
            f"{name} is evaluated in training mode, with dropout or batch norm active",
            line.first,
            clues,
            "call model.eval() before evaluating, and model.train() after",
            count=line.count,
        )


def _place(change: ModeChange) -> tuple[str, int]:
    """The line that called `train`, whichever way led to it."""
    callers = (site for site in change.stack if not site.function.endswith(".train"))
    return next(((site.file, site.line) for site in callers), ("", 0))
