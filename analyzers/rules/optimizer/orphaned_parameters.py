from collections.abc import Iterator
from dataclasses import dataclass

from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, mask_of, members
from ....replayer.state.gradients import parameters_of
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_MIN_UPDATES = 2


@dataclass(eq=False)
class _Split:
    """Updates in a row in which some held parameters were idle and some trained ones not held."""

    update: Update
    backward: BackwardPass
    idle: Mask
    strangers: Mask
    load: Location | None
    updates: int = 1
    compared: Mask = 0
    changed: Mask = 0

    def goes_on(self, idle: Mask, strangers: Mask) -> bool:
        """Not if more layers have been replaced, beside a head that was always idle."""
        has_grown = idle & ~self.idle and strangers & ~self.strangers
        return bool(idle & self.idle and strangers & self.strangers and not has_grown)


class OrphanedParameters(Rule):
    """An optimizer holds tensors that the trained model no longer uses.

    An optimizer keeps the very tensors that it was given. Replacing or resizing a layer, copying
    the model, or loading with `assign=True` gives the model new ones. They get the gradients, the
    optimizer steps on the old ones, and that part of the model never changes again.

    ## Example

    ```python
    optimizer = torch.optim.Adam(model.parameters())
    model.head = nn.Linear(512, classes)
    ```

    Use instead:

    ```python
    model.head = nn.Linear(512, classes)
    optimizer = torch.optim.Adam(model.parameters())
    ```

    ## Limits

    Samples must show that the new parameters do not change, which is what sets this apart from
    master weights and shards.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    needs_every_call = True
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/discarded-gradient",
        "optimizer/scaler-order",
        "optimizer/stale-gradient",
        "optimizer/step-without-gradient",
        "optimizer/unoptimized-parameters",
    )

    def prepare(self) -> None:
        self._open: dict[Optimizer, _Split] = {}

    def on_update(self, update: Update) -> None:
        state, optimizer = self.state, update.optimizer
        if not update.backward_passes:
            return
        since = update.previous.order if update.previous is not None else 0
        unheld = state.gradients.on(~state.optimizers.held)
        recent = [c for c in unheld if c.source is not None and c.source.call.order > since]
        strangers = parameters_of(recent) & ~state.optimizers.held
        idle = optimizer.parameters & state.parameters.trainable & ~parameters_of(update.fresh)
        split = self._open.get(optimizer)
        if split is not None and split.goes_on(idle, strangers):
            split.updates += 1
            split.idle &= idle
            return
        if split is not None and self._open.pop(optimizer).updates >= _MIN_UPDATES:
            self._report(split)
        if idle and strangers:
            assert recent[-1].source is not None
            load = state.last.get(events.LoadWeights)
            assigned = load if load is not None and load.event.assign else None
            self._open[optimizer] = _Split(update, recent[-1].source, idle, strangers, assigned)

    def on_weights(self, sample: WeightSample, moment: Location) -> None:
        for split in self._open.values():
            split.compared |= sample.compared
            split.changed |= sample.changed

    def conclude(self) -> Iterator[RawFinding]:
        while self._open:
            if (split := self._open.popitem()[1]).updates >= _MIN_UPDATES:
                self._report(split)
        yield from super().conclude()

    def _report(self, split: _Split) -> None:
        unchanged = split.strangers & split.compared & ~split.changed
        orphans, stand_ins = self._match(split.idle, unchanged & ~self.state.optimizers.held)
        if stand_ins and not split.strangers & split.changed & stand_ins:
            key = split.update.optimizer.built or split.update.call
            self.report(key.stack, self._describe(split, orphans, stand_ins))

    def _match(self, idle: Mask, strangers: Mask) -> tuple[Mask, Mask]:
        """The idle parameters that strangers have taken the place of, and those strangers."""
        parameters = self.state.parameters
        names = {parameters.name(p) for p in members(idle) if parameters.path(p)}
        stand_ins = mask_of(p for p in members(strangers) if parameters.name(p) in names)
        names = {parameters.name(p) for p in members(stand_ins)}
        orphans = mask_of(p for p in members(idle) if parameters.name(p) in names)
        # Wrapping a layer or a model changes every path. Ids grow, so newer means higher.
        dropped = mask_of(p for p in members(idle & ~parameters.in_modules) if parameters.path(p))
        if dropped and (newer := strangers >> dropped.bit_length() << dropped.bit_length()):
            return orphans | dropped, stand_ins | newer
        if not stand_ins:
            unused = mask_of(p for p in members(idle) if not parameters.path(p))
            shapes = sorted(map(parameters.shape, members(unused)))
            if unused and shapes == sorted(map(parameters.shape, members(strangers))):
                return unused, strangers
        return orphans, stand_ins

    def _describe(self, split: _Split, orphans: Mask, stand_ins: Mask) -> RawFinding:
        state, optimizer = self.state, split.update.optimizer
        old, new = state.parameters.names(orphans), state.parameters.names(stand_ins)
        built, first = optimizer.built or split.update.call, next(members(stand_ins))
        clues = [RawEvidence(built, f"the {optimizer.name} was given {old}")]
        if split.load is not None and split.load.order > built.order:
            clues.append(
                RawEvidence(split.load, "load_state_dict(assign=True) replaced the parameters")
            )
        else:
            made = f"the model in use got another {state.parameters.name(first)}"
            clues.append(RawEvidence(messages.made_at(state, first), made))
        clues += [
            RawEvidence(split.backward.call, f"backward wrote gradients to the new {new}"),
            RawEvidence(
                split.update.call, f"{messages.step(optimizer)} stepped on the old tensors"
            ),
        ]
        verb = messages.agree(stand_ins, "is", "are")
        return RawFinding(
            Severity.ERROR,
            f"the {optimizer.name} holds tensors that the model no longer uses, "
            f"so {new} {verb} never updated",
            built,
            clues,
            "build the optimizer from the model that is trained, after the last change to it",
            optimizer.parameters | stand_ins,
            count=split.updates,
        )
