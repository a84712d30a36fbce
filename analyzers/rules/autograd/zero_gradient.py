"""Finds parameters whose gradients are exactly zero in every step."""

from collections.abc import Iterator

from ....replayer.opgraph import flat_ops
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of, members, union
from ....replayer.state.op_window import BackwardPass, Window
from ....replayer.state.ops import Op
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import ParameterTally
from ...engine.rule import RawEvidence, RawFinding, Rule

_GATHERING_OPS = ("embedding", "index", "gather", "slice", "select", "take", "grid_sampler")


class ZeroGradient(Rule):
    """Backward reaches some parameters, but their gradients are always exactly zero.

    `round`, `sign` and `floor` are flat almost everywhere, and so is a softmax over one element.
    Two layers in a row that both start at zero multiply each other's gradient by zero. Nothing is
    raised, and weight decay may even keep the weights moving.

    ## Example

    ```python
    nn.init.zeros_(adapter.down.weight)
    nn.init.zeros_(adapter.up.weight)
    ```

    Use instead:

    ```python
    nn.init.kaiming_uniform_(adapter.down.weight)
    nn.init.zeros_(adapter.up.weight)
    ```

    ## Limits

    - Only 32 elements of each gradient are sampled, in a few steps. So the warning needs a known
      cause, or all of an optimizer's parameters. A whole layer with no known cause gets a note.
    - So does a loss that is multiplied by the number 0, as in a warm-up.
    - Tables from which rows are picked, and gradients that the job edits, are not judged.
    """

    needs = (Fact.UPDATES, Fact.BACKWARDS, Fact.GRADIENTS, Fact.GRADIENT_SAMPLES)
    min_updates = 5  # the second sample is taken in the fifth
    explains = ("optimizer/weights-stuck",)
    is_about_layers = True
    needs_whole_run = True

    def prepare(self) -> None:
        self._zero: dict[Mask, ParameterTally] = {}  # by the parameters that were sampled together
        self._nonzero: Mask = 0
        self._read_whole: Mask = 0  # in some op window
        self._gathered: Mask = 0  # read in part, so that a sample may miss what is in use
        self._flat_ops: dict[int, Op] = {}  # by stack id
        self._updates: dict[Mask, tuple[Update, BackwardPass]] = {}  # each optimizer's first

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.GRADIENTS:
            sampled, zero = mask_of(values.keys), mask_of(values.zero)
            self._nonzero |= sampled & ~zero
            if self.has_room(self._zero, sampled):
                self._zero.setdefault(sampled, ParameterTally()).add(zero)

    def on_update(self, update: Update) -> None:
        held = update.optimizer.parameters
        self._gathered |= union(each.parameters for each in update.fresh if each.edited)
        if update.sources and held not in self._updates and self.has_room(self._updates, held):
            self._updates[held] = (update, update.sources[-1])

    def on_window(self, window: Window) -> None:
        for op in window.feeding():
            if any(word in op.name for word in _GATHERING_OPS):
                self._gathered |= op.parameters
            else:
                self._read_whole |= op.parameters
        for op in flat_ops.find(window):
            if self.has_room(self._flat_ops, op.event.stack):
                self._flat_ops.setdefault(op.event.stack, op)

    def why_not_applicable(self) -> str | None:
        return None if self._zero else "no gradient was sampled"

    def conclude(self) -> Iterator[RawFinding]:
        zero = union(tally.recurring for tally in self._zero.values())
        zero &= ~self._nonzero & ~self._gathered
        zero &= self._read_whole | ~self._matrices(zero)
        for held, (update, backward) in self._updates.items():
            if dead := zero & held:
                zero &= ~dead
                yield from self._explain(dead, not held & self._nonzero, update, backward)

    def _explain(
        self, dead: Mask, is_all: bool, update: Update, backward: BackwardPass
    ) -> Iterator[RawFinding]:
        parameters = self.state.parameters
        matrices = self._matrices(dead)
        blocking = [op for op in self._flat_ops.values() if op.ancestry & dead]
        op = max(blocking, key=lambda op: (op.ancestry & dead).bit_count(), default=None)
        severity = Severity.WARNING
        at: Location
        if op is not None:
            at, dead, why = op, op.ancestry & dead, flat_ops.describe(op)
            fix = "use a smooth op, or pass the gradient straight through: x + (f(x) - x).detach()"
            if flat_ops.is_weight_of_zero(op):
                severity, fix = Severity.NOTE, "check that this weight is meant to be 0 throughout"
        elif matrices.bit_count() > 1 and not matrices & ~parameters.zero:
            at = messages.made_at(self.state, next(members(matrices)))
            why, fix = (
                "they all start at zero",
                "give all but the last of these layers random weights",
            )
        elif is_all and dead != matrices:
            at, why = backward.call, "the loss is flat"
            if backward.loss == 0:  # as a hinge is, once it is satisfied
                why, severity = "the loss is 0 from the start", Severity.NOTE
            fix = "look for a saturated activation or clamp, or a loss that cancels itself"
        elif dead := self._whole_layers(dead):
            at, why, severity = backward.call, "the loss is flat in them", Severity.NOTE
            fix = "look for a dead activation, or a mask that hides these layers"
        else:
            return
        evidence = [RawEvidence(at, why)] if at is not backward.call else []
        evidence += [
            RawEvidence(backward.call, "backward wrote zeros, in every sample"),
            RawEvidence(update.call, f"{messages.step(update.optimizer)} learnt nothing from them"),
        ]
        message = f"the gradients of {parameters.names(dead)} are always zero: {why}"
        yield RawFinding(severity, message, at if at.stack else backward.call, evidence, fix, dead)

    def _matrices(self, parameters: Mask) -> Mask:
        return mask_of(p for p in members(parameters) if len(self.state.parameters.shape(p)) > 1)

    def _whole_layers(self, dead: Mask) -> Mask:
        """Return those that are in a layer with several parameters, all of them among `dead`."""
        layers: dict[object, Mask] = {}
        parameters = self.state.parameters
        for p in members(dead | self._nonzero):
            key = (id(parameters.layout(p)), parameters.path(p).rpartition(".")[0])
            layers[key] = layers.get(key, 0) | 1 << p
        return sum(
            layer for layer in layers.values() if layer.bit_count() > 1 and not layer & ~dead
        )
