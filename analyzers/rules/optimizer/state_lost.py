"""Finds optimizer state, such as momentum, that is lost by rebuilding the optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.definitions import Mask, members
from ....replayer.state.optimizers import Optimizer, Update
from ....replayer.state.parameters import WeightSample
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, Rule

# Bounds memory for a job that trains many models, as a hyperparameter search does.
_MAX_TRACKED_MODELS = 64


@dataclass(eq=False)
class _RebuildSite:
    """The history of one line that rebuilds an optimizer."""

    first_replaced: Optimizer
    first_update_after: Update
    count: int = 0
    weights_carried_over: bool = False  # as a sample confirmed, for at least one rebuild
    each_lasted_several_epochs: bool = True
    settings: list[object] = field(default_factory=list)


class _TrainingSetup(NamedTuple):
    """What was being trained when an optimizer made its first step."""

    trainable: Mask
    paths: tuple[str, ...]
    epochs_so_far: int


class StateLost(Rule):
    """An optimizer loses its state: it is rebuilt repeatedly, or after its state was loaded.

    Adam's moments and SGD's momentum live in the optimizer object. A new optimizer for each epoch
    starts without them, and takes its largest, noisiest steps over and over. Likewise, state that
    was loaded from a checkpoint is gone if the optimizer is rebuilt before it steps.

    ## Example

    ```python
    for epoch in range(epochs):
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
    ```

    Use instead:

    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(epochs):
        train(model, optimizer)
    ```

    ## Limits

    - A rebuild counts only if the weights continue from where the last optimizer left them. So
      cross-validation folds, federated clients and restarts are not reported, and neither is any
      rebuild that follows a `load_state_dict` into those weights.
    - The old and new optimizers must have the same kinds of setting. L-BFGS is not reported,
      since resetting its history is normal.
    - A new optimizer every several epochs may mark a round or a task, and gets a note. One for
      every single epoch cannot be told from the fault.
    """

    needs = (Fact.UPDATES, Fact.MODELS, Fact.WEIGHTS)
    explains = ("optimizer/partial-resume",)

    def prepare(self) -> None:
        # By set of parameters: the last optimizer to begin stepping on it, and its setup then.
        self._previous: dict[Mask, tuple[Optimizer, _TrainingSetup]] = {}
        self._sites: dict[tuple[str, int], _RebuildSite] = {}  # by file and line
        self._sampled_in_current_step: Mask = 0
        self._sampled_at_last_step: Mask = 0
        self._changed_since_last_step: Mask = 0

    def on_weights(self, sample: WeightSample, location: Location) -> None:
        call = self.state.calls.innermost
        if call is not None and isinstance(call.event, events.Step):
            optimizer = self.state.optimizers[call.event.optimizer]
            if not optimizer.wraps:
                self._sampled_in_current_step = sample.parameters
                return
        self._changed_since_last_step |= sample.changed & self._sampled_at_last_step

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer.updates == 1:
            self._check_loaded_state(update)
            setup = self._current_setup(optimizer)
            if (previous := self._previous.pop(optimizer.parameters, None)) is not None:
                self._record_rebuild(update, setup, *previous)
            self._previous[optimizer.parameters] = (optimizer, setup)
            if len(self._previous) > _MAX_TRACKED_MODELS:
                del self._previous[next(iter(self._previous))]
        self._sampled_at_last_step &= ~optimizer.parameters
        self._sampled_at_last_step |= self._sampled_in_current_step
        self._changed_since_last_step &= ~optimizer.parameters
        self._sampled_in_current_step = 0

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for site in self._sites.values():
            same_settings = all(settings == site.settings[0] for settings in site.settings)
            # One rebuild marks a change of phase. If the hyperparameters differ, so may two.
            if site.weights_carried_over and site.count >= MIN_OCCASIONS + (not same_settings):
                yield self._describe(site)

    def _record_rebuild(
        self, update: Update, setup: _TrainingSetup, old: Optimizer, old_setup: _TrainingSetup
    ) -> None:
        """Count a new optimizer's first update, if it continues `old`'s work without its state."""
        new = update.optimizer
        if old.last_step is None or new.built is None or not old.is_like(new):
            return
        lost_state = old.state_entries > 0 and new.state_at_start == 0
        if not lost_state or "history_size" in new.settings:
            return
        existed_side_by_side = new.built.order < old.last_step.order
        if existed_side_by_side or self._weights_were_reset(new.parameters, old.last_step):
            return
        if (old_setup.trainable, old_setup.paths) != (setup.trainable, setup.paths):
            return  # a new phase: layers were unfrozen or pruned
        caller = next((s for s in new.built.stack if not s.module.startswith("torch.")), None)
        key = (caller.file, caller.line) if caller is not None else ("", 0)
        site = self._sites.setdefault(key, _RebuildSite(old, update))
        site.count += 1
        site.each_lasted_several_epochs &= setup.epochs_so_far - old_setup.epochs_so_far > 1
        site.weights_carried_over |= bool(self._sampled_at_last_step & new.parameters)
        if len(site.settings) <= MIN_OCCASIONS:
            site.settings.append(new.settings)

    def _weights_were_reset(self, parameters: Mask, last_step: Location) -> bool:
        if self._changed_since_last_step & parameters:
            return True
        load = self.state.last.get(events.LoadWeights)
        if load is None or load.order <= last_step.order:
            return False
        return bool(self.state.definitions.mask(load.event.parameters) & parameters)

    def _current_setup(self, optimizer: Optimizer) -> _TrainingSetup:
        parameters, loaders = self.state.parameters, self.state.data.loaders.values()
        return _TrainingSetup(
            optimizer.parameters & parameters.trainable,
            tuple(map(parameters.path, members(optimizer.parameters))),
            sum(loader.passes for loader in loaders if loader.trains),
        )

    def _check_loaded_state(self, update: Update) -> None:
        """Report state that was loaded for these parameters, and is gone by the first update."""
        optimizer = update.optimizer
        if optimizer.state_at_start or update.skipped or optimizer.built is None:
            return
        for other in self.state.optimizers.inner():
            is_replaced = not other.updates and other.parameters == optimizer.parameters
            if other.loaded is None or not other.is_like(optimizer):
                continue
            at: Location
            if other is optimizer and optimizer.is_builtin:
                at, how = update.call, "something emptied it"
            elif is_replaced and other.loaded.order < optimizer.built.order:
                at, how = optimizer.built, "a new one was built over the same parameters"
            else:
                continue
            entries = formatting.plural(other.loaded.event.entries, "parameter")
            evidence = [
                RawEvidence(other.loaded, f"state for {entries} was loaded into the {other.name}")
            ]
            evidence += [RawEvidence(at, how)] if at is not update.call else []
            evidence.append(
                RawEvidence(update.call, f"{messages.step(optimizer)} began with no state")
            )
            message = f"the {other.name}'s loaded state was dropped before its first step: {how}"
            fix = "load the state last, into the optimizer that trains"
            self.report(at.stack, RawFinding(Severity.WARNING, message, at, evidence, fix))

    @staticmethod
    def _describe(site: _RebuildSite) -> RawFinding:
        old, new = site.first_replaced, site.first_update_after.optimizer
        assert old.last_step is not None
        assert new.built is not None
        had_state = (
            f"after {formatting.plural(old.updates, 'update')}, the {old.name} had state for "
            f"{formatting.plural(old.state_entries, 'parameter')}"
        )
        evidence = [
            RawEvidence(old.last_step, had_state),
            RawEvidence(new.built, f"a new {new.name} was built over the same parameters"),
            RawEvidence(
                site.first_update_after.call,
                "training continued from the same weights, with no state",
            ),
        ]
        return RawFinding(
            Severity.NOTE if site.each_lasted_several_epochs else Severity.WARNING,
            f"the {new.name} is rebuilt repeatedly, and loses its state each time",
            new.built,
            evidence,
            "build the optimizer once, outside the loop; set its learning rate in param_groups",
            count=site.count,
        )
