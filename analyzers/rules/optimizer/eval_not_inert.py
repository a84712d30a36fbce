"""Finds models that still act as in training after `eval()`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....replayer.locations import is_called_by_library
from ....replayer.opgraph import forward_outputs, side_effects
from ....replayer.opgraph.forward_outputs import OutputUse
from ....replayer.opgraph.side_effects import Effect
from ....replayer.state.calls import Call
from ....replayer.state.op_window import Window
from ....replayer.state.ops import Op
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_Line = tuple[str, int]

_SCORED = (OutputUse.SCORED, OutputUse.SCORED_ON_TRAINING_INPUT)

_WORDS = {
    Effect.DROPOUT: (
        "still applies dropout",
        "pass training=self.training, or keep an nn.Dropout as a registered submodule",
    ),
    Effect.BATCH_STATISTICS: (
        "still updates its batch norm statistics",
        "pass training=self.training, or keep the layer as a registered submodule",
    ),
    Effect.STATE: (
        "still changes a buffer that training reads",
        "update the buffer only if self.training",
    ),
}


class _Sighting(NamedTuple):
    effect: Effect
    op: Op
    forward: Call[events.Forward]
    is_scored: bool


class EvalNotInert(Rule):
    """A model in eval mode still applies dropout, or changes the state that training reads.

    `eval()` only sets a flag on the registered submodules. It does not reach `F.dropout`, the
    `dropout_p` of `scaled_dot_product_attention`, a layer in a plain list or one that the forward
    builds. The metrics are then noisy and too low. A running mean or a queue that is updated in any
    mode lets validation data into training.

    ## Example

    ```python
    hidden = F.dropout(hidden, 0.5)
    ```

    Use instead:

    ```python
    hidden = F.dropout(hidden, 0.5, training=self.training)
    ```

    ## Limits

    - Dropout gets only a note if the output is not compared with labels, as when sampling, or is
      computed several times for one input, as in Monte Carlo dropout. Other randomness is allowed.
    - A buffer is seen only if it is changed in place, by a line that also changes it in training.
      One that is replaced whole may be a recurrent state that the job resets, and gets a note.
    - What a library's own layer does gets a note.
    """

    needs = (Fact.UPDATES, Fact.EVALUATION, Fact.OPS, Fact.EVERY_CALL)
    call_types = (events.Forward,)

    def prepare(self) -> None:
        self._sightings: dict[_Line, _Sighting] = {}
        self._state_writers: set[_Line] = set()  # in training, of buffers that feed the loss
        self._called: set[int] = set()  # the modules that ran in eval mode
        self._examined: set[int] = set()

    def on_call(self, call: Call[Any]) -> None:
        if _is_evaluation(call) and self.has_room(self._called, call.event.module):
            self._called.add(call.event.module)

    def on_window(self, window: Window) -> None:
        forwards, feeding = forward_outputs.ops_by_forward(window), window.feeding()
        evaluations = [call for call in forwards if _is_evaluation(call)]
        uses = forward_outputs.output_uses(window) if evaluations else {}
        for call, ops in forwards.items():
            for effect, op in side_effects.of_forward(ops):
                line = _line_of(op)
                if not self.has_room(self._sightings, line):
                    continue
                if call.event.training and side_effects.feeds(op, feeding):
                    self._state_writers.add(line)
                elif call in evaluations and not _trains(call, effect, uses.get(call)):
                    is_scored = uses.get(call) in _SCORED
                    is_scored &= not forward_outputs.is_repeated(call, forwards)
                    if line not in self._sightings or is_scored:
                        self._sightings[line] = _Sighting(effect, op, call, is_scored)
        self._examined.update(call.event.module for call in evaluations)

    def why_not_applicable(self) -> str | None:
        return None if self._called else "no model ran in eval mode"

    def conclude(self) -> Iterator[RawFinding]:
        state = self.state
        if self._called - self._examined:
            self.cannot_tell("no op window covered a forward in eval mode")
        changing: set[int] = set()  # one buffer of each model is enough
        for line, (effect, op, forward, is_scored) in self._sightings.items():
            is_trained = state.contents.get(forward.event.module, 0) & state.optimizers.ever_held
            if not is_trained or (effect is Effect.STATE and line not in self._state_writers):
                continue
            if effect is Effect.STATE:
                if forward.event.module in changing:
                    continue
                changing.add(forward.event.module)
            name, (what, fix) = state.module_name(forward.event.module), _WORDS[effect]
            is_certain = (
                is_scored if effect is Effect.DROPOUT else not side_effects.replaces_whole(op)
            )
            yield RawFinding(
                Severity.WARNING
                if is_certain and not is_called_by_library(op.stack)
                else Severity.NOTE,
                f"in eval mode, {name} {what}",
                op,
                [RawEvidence(forward, f"{name} ran in eval mode"), RawEvidence(op, f"it {what}")],
                fix,
            )


def _is_evaluation(call: Call[Any]) -> bool:
    """A layer that the job put back in training mode is active, and so is meant to act."""
    return not call.event.training and not call.event.active and call.parent is None


def _trains(call: Call[Any], effect: Effect, use: OutputUse | None) -> bool:
    """Reaching a later loss through a buffer is the very fault, and no training."""
    return use is OutputUse.TRAINS and (call.event.grad_enabled or effect is not Effect.STATE)


def _line_of(op: Op) -> _Line:
    sites = (site for site in op.stack if not site.module.startswith("torch."))
    return next(((site.file, site.line) for site in sites), ("", 0))
