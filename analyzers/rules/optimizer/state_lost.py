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
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# One rebuild marks a change of phase. With other settings each time, a few more may.
_MIN_REBUILDS = 2
_MIN_WITH_NEW_SETTINGS = 3

_MAX_MODELS = 64


@dataclass(eq=False)
class _Chain:
    """The rebuilds from one line. `confirmed` ones were seen to carry on from the same weights."""

    lost: Optimizer
    rebuilt: Update
    count: int = 0
    confirmed: int = 0
    spans_epochs: bool = True  # each optimizer lived through several
    settings: list[object] = field(default_factory=list)


class _Setup(NamedTuple):
    trainable: Mask
    paths: tuple[str, ...]
    passes: int  # over loaders that train


class StateLost(Rule):
    """An optimizer's state is thrown away: it is rebuilt again and again, or loaded in vain.

    Adam's moments and SGD's momentum live in the optimizer object. A new one for each epoch starts
    cold every time, and takes its largest, noisiest steps over and over. Likewise, state that was
    loaded from a checkpoint is gone if the optimizer is rebuilt before it steps.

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

    A rebuild counts only if the weights carry on from where the last optimizer left them, so folds,
    clients and restarts are left alone. L-BFGS is too, since resetting its history is routine. One
    optimizer for each stretch of several epochs may mark a round or a task, and gets a note. One
    for each single epoch cannot be told from the fault.
    """

    probes = ("optimizers", "modules", "samples")
    reads_gradients = False

    def prepare(self) -> None:
        self._last_over: dict[Mask, Optimizer] = {}  # the last to step on these parameters
        self._setups: dict[Mask, _Setup] = {}  # as that one began
        self._chains: dict[tuple[str, int], _Chain] = {}
        self._tracked: Mask = 0  # sampled as a step ended
        self._pending: Mask = 0  # sampled by the step that is ending
        self._jumped: Mask = 0  # of those, changed since

    def on_weights(self, sample: WeightSample, moment: Location) -> None:
        call = self.state.calls.innermost
        if call is not None and isinstance(call.event, events.Step):
            optimizer = self.state.optimizers[call.event.optimizer]
            if not optimizer.wraps:
                self._pending = sample.parameters
                return
        self._jumped |= sample.changed & self._tracked

    def on_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer.updates == 1:
            self._judge_load(update)
            self._judge_rebuild(update)
            self._setups[optimizer.parameters] = self._setup(optimizer)
            self._last_over.pop(optimizer.parameters, None)
            self._last_over[optimizer.parameters] = optimizer
            if len(self._last_over) > _MAX_MODELS:
                oldest = next(iter(self._last_over))
                del self._last_over[oldest], self._setups[oldest]
        self._tracked = self._tracked & ~optimizer.parameters | self._pending
        self._jumped &= ~optimizer.parameters
        self._pending = 0

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for chain in self._chains.values():
            alike = all(settings == chain.settings[0] for settings in chain.settings)
            fewest = _MIN_REBUILDS if alike else _MIN_WITH_NEW_SETTINGS
            if chain.confirmed and chain.count >= fewest:
                yield self._describe(chain)

    def _judge_rebuild(self, update: Update) -> None:
        new = update.optimizer
        old = self._last_over.get(new.parameters)
        if old is None or old.last_step is None or new.built is None or old.name != new.name:
            return
        if not old.state_entries or new.state_at_start or new.name == "LBFGS":
            return
        load = self.state.last.get(events.LoadWeights)
        if load is not None and load.order > old.last_step.order:  # noqa: SIM102
            if self.state.definitions.mask(load.event.parameters) & new.parameters:
                return
        if self._jumped & new.parameters or new.built.order < old.last_step.order:
            return
        before, now = self._setups[new.parameters], self._setup(new)
        if (before.trainable, before.paths) != (now.trainable, now.paths):
            return  # a new phase: layers were unfrozen or pruned
        site = next((s for s in new.built.stack if not s.module.startswith("torch.")), None)
        key = (site.file, site.line) if site is not None else ("", 0)
        chain = self._chains.setdefault(key, _Chain(old, update))
        chain.count += 1
        chain.spans_epochs &= now.passes - before.passes > 1
        chain.confirmed += bool(self._tracked & new.parameters)
        if len(chain.settings) < _MIN_WITH_NEW_SETTINGS:
            chain.settings.append(new.settings)

    def _setup(self, optimizer: Optimizer) -> _Setup:
        parameters, loaders = self.state.parameters, self.state.data.loaders.values()
        return _Setup(
            optimizer.parameters & parameters.trainable,
            tuple(map(parameters.path, members(optimizer.parameters))),
            sum(loader.passes for loader in loaders if loader.trains),
        )

    def _judge_load(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer.state_at_start or update.skipped or optimizer.built is None:
            return
        for other in self.state.optimizers.inner():
            is_replaced = not other.updates and other.parameters == optimizer.parameters
            if other.loaded is None or other.name != optimizer.name:
                continue
            at: Location
            if other is optimizer and optimizer.is_builtin:
                at, how = update.call, "something emptied it"
            elif is_replaced and other.loaded.order < optimizer.built.order:
                at, how = optimizer.built, "a new one was built over the same parameters"
            else:
                continue
            entries = formatting.plural(other.loaded.event.entries, "parameter")
            clues = [
                RawEvidence(other.loaded, f"state for {entries} was loaded into the {other.name}")
            ]
            clues += [RawEvidence(at, how)] if at is not update.call else []
            clues.append(
                RawEvidence(update.call, f"{messages.step(optimizer)} began with no state")
            )
            message = f"the {other.name}'s loaded state was dropped before its first step: {how}"
            fix = "load the state last, into the optimizer that trains"
            self.report(at.stack, RawFinding(Severity.WARNING, message, at, clues, fix))

    @staticmethod
    def _describe(chain: _Chain) -> RawFinding:
        lost, new = chain.lost, chain.rebuilt.optimizer
        assert lost.last_step is not None
        assert new.built is not None
        gathered = (
            f"after {formatting.plural(lost.updates, 'update')}, the {lost.name} had state for "
            f"{formatting.plural(lost.state_entries, 'parameter')}"
        )
        clues = [
            RawEvidence(lost.last_step, gathered),
            RawEvidence(new.built, f"a new {new.name} was built over the same parameters"),
            RawEvidence(
                chain.rebuilt.call, "training went on from the same weights, with no state"
            ),
        ]
        return RawFinding(
            Severity.NOTE if chain.spans_epochs else Severity.WARNING,
            f"the {new.name} is rebuilt again and again, and loses its state each time",
            new.built,
            clues,
            "build the optimizer once, outside the loop; change its rate through param_groups",
            count=chain.count,
        )
