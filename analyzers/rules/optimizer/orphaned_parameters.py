"""Finds optimizers that hold parameters which the model has since replaced."""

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
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _Mismatch:
    """Consecutive updates in which an optimizer's parameters and the gradients did not match.

    The `idle` parameters are in the optimizer and got no gradient. The `unoptimized` ones got
    gradients and are in no optimizer. `compared` and `changed` come from weight samples meanwhile.
    """

    update: Update
    backward: BackwardPass
    idle: Mask
    unoptimized: Mask
    assigning_load: Location | None  # a `load_state_dict(assign=True)`
    updates: int = 1
    compared: Mask = 0
    changed: Mask = 0

    def is_continued_by(self, idle: Mask, unoptimized: Mask) -> bool:
        """Return whether an update with these parameters shows the same mismatch.

        If both sets have grown, more layers were replaced, as beside a head that was always idle.
        """
        overlaps = idle & self.idle and unoptimized & self.unoptimized
        both_grew = idle & ~self.idle and unoptimized & ~self.unoptimized
        return bool(overlaps and not both_grew)


class OrphanedParameters(Rule):
    """An optimizer holds tensors that the trained model no longer uses.

    An optimizer keeps references to the tensors that it was given. Replacing or resizing a layer,
    copying the model, or loading with `assign=True` gives the model new tensors. Those get the
    gradients while the optimizer steps on the old ones, so that part of the model never changes
    again.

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

    - Weight samples must show that the new parameters do not change. That is what tells this fault
      from master weights and sharded optimizers.
    - Old and new parameters are matched by name, by the order in which they were created, or by
      shape. New ones that match nothing are left to `optimizer/unoptimized-parameters`.
    """

    needs = (Fact.UPDATES, Fact.GRADIENTS, Fact.WEIGHTS, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    is_about_layers = True
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/discarded-gradient",
        "optimizer/scaler-order",
        "optimizer/stale-gradient",
        "optimizer/step-without-gradient",
        "optimizer/unoptimized-parameters",
        "optimizer/weights-stuck",
    )

    def prepare(self) -> None:
        self._ongoing: dict[Optimizer, _Mismatch] = {}

    def on_update(self, update: Update) -> None:
        state, optimizer = self.state, update.optimizer
        if not update.backward_passes:
            return
        since = update.previous.order if update.previous is not None else 0
        outside = state.gradients.on(~state.optimizers.held)
        recent = [c for c in outside if c.source is not None and c.source.call.order > since]
        unoptimized = parameters_of(recent) & ~state.optimizers.held
        idle = optimizer.parameters & state.parameters.trainable & ~parameters_of(update.fresh)
        if (mismatch := self._ongoing.get(optimizer)) is not None:
            if mismatch.is_continued_by(idle, unoptimized):
                mismatch.updates += 1
                mismatch.idle &= idle
                return
            self._check(self._ongoing.pop(optimizer))
        if idle and unoptimized:
            backward = recent[-1].source
            assert backward is not None
            load = state.last.get(events.LoadWeights)
            assigning = load if load is not None and load.event.assign else None
            self._ongoing[optimizer] = _Mismatch(update, backward, idle, unoptimized, assigning)

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        for mismatch in self._ongoing.values():
            mismatch.compared |= sample.compared
            mismatch.changed |= sample.changed

    def conclude(self) -> Iterator[RawFinding]:
        while self._ongoing:
            _, mismatch = self._ongoing.popitem()
            self._check(mismatch)
        yield from super().conclude()

    def _check(self, mismatch: _Mismatch) -> None:
        """Report a mismatch that has ended, if it came from replaced parameters."""
        # A single one may fall between a change to the model and the rebuilding of its optimizer.
        if mismatch.updates < MIN_OCCASIONS:
            return
        unchanged = mismatch.unoptimized & mismatch.compared & ~mismatch.changed
        orphans, replacements = self._match(mismatch.idle, unchanged & ~self.state.optimizers.held)
        if replacements:
            key = mismatch.update.optimizer.built or mismatch.update.call
            self.report(key.stack, self._describe(mismatch, orphans, replacements))

    def _match(self, idle: Mask, unoptimized: Mask) -> tuple[Mask, Mask]:
        """Return the idle parameters that were replaced, and the ones that replaced them."""
        parameters = self.state.parameters
        idle_names = {parameters.name(p) for p in members(idle) if parameters.path(p)}
        replacements = mask_of(p for p in members(unoptimized) if parameters.name(p) in idle_names)
        replaced_names = {parameters.name(p) for p in members(replacements)}
        orphans = mask_of(p for p in members(idle) if parameters.name(p) in replaced_names)

        # Wrapping a layer or a model changes every name. So also pair the parameters that have
        # left their model with any that were created after them, which have higher ids.
        removed = mask_of(p for p in members(idle & ~parameters.in_modules) if parameters.path(p))
        first_newer_id = removed.bit_length()
        newer = unoptimized >> first_newer_id << first_newer_id
        if removed and newer:
            return orphans | removed, replacements | newer

        # Parameters that were never seen in a model have no name, which leaves only their shapes.
        if not replacements:
            unnamed = mask_of(p for p in members(idle) if not parameters.path(p))
            shapes = sorted(map(parameters.shape, members(unnamed)))
            if unnamed and shapes == sorted(map(parameters.shape, members(unoptimized))):
                return unnamed, unoptimized
        return orphans, replacements

    def _describe(self, mismatch: _Mismatch, orphans: Mask, replacements: Mask) -> RawFinding:
        state, optimizer = self.state, mismatch.update.optimizer
        old, new = state.parameters.names(orphans), state.parameters.names(replacements)
        built, first = optimizer.built or mismatch.update.call, next(members(replacements))
        evidence = [RawEvidence(built, f"the {optimizer.name} was given {old}")]
        if mismatch.assigning_load is not None and mismatch.assigning_load.order > built.order:
            evidence.append(
                RawEvidence(
                    mismatch.assigning_load, "load_state_dict(assign=True) replaced the parameters"
                )
            )
        else:
            made = f"the model in use got a new {state.parameters.name(first)}"
            evidence.append(RawEvidence(messages.made_at(state, first), made))
        evidence += [
            RawEvidence(mismatch.backward.call, f"backward wrote gradients to the new {new}"),
            RawEvidence(
                mismatch.update.call, f"{messages.step(optimizer)} stepped on the old tensors"
            ),
        ]
        verb = messages.agree(replacements, "is", "are")
        return RawFinding(
            Severity.ERROR,
            f"the {optimizer.name} holds tensors that the model no longer uses, "
            f"so {new} {verb} never updated",
            built,
            evidence,
            "build the optimizer from the model that is trained, after the last change to it",
            optimizer.parameters | replacements,
            count=mismatch.updates,
        )
