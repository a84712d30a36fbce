from dataclasses import dataclass, field
from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import Stack
from ....replayer.state.optimizers import Update
from ....replayer.state.training_state import ModeChange
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

_Forward = Call[events.Forward]

# With no validation to explain an `eval`, only its coming back shows that it is no change of phase.
_MIN_LAPSES = 2

_MAX_LINES = 64


@dataclass(eq=False)
class _Lapse:
    """Updates with fewer layers active than before. `after` is the first forward after `change`."""

    change: ModeChange
    after: _Forward | None
    trained: _Forward
    first: _Forward
    update: Update
    is_whole: bool
    is_reported: bool = False


@dataclass(eq=False)
class _Model:
    active: _Forward | None = None  # the last that trained with all the layers that ever did
    lines: set[tuple[int, bool]] = field(
        default_factory=set
    )  # of the forwards made while it was active
    lapse: _Lapse | None = None
    lapses: int = 0


class TrainInEvalMode(Rule):
    """A model that trained with dropout or batch norm active goes on training in eval mode.

    Validation calls `eval()`, and the mode stays until someone calls `train()`. If that is done
    only once, or only at the start of an epoch with validation in the middle, the rest trains
    without dropout and on frozen batch statistics.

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

    A model that never trained in training mode is taken to be meant that way, and so is one switch
    to `eval()` that no validation follows. Only torch's dropout, normalisation, attention and
    recurrent layers count, and its dropout functions.
    """

    probes = ("optimizers", "backward", "modules")
    call_types = (events.Forward,)
    needs_every_call = True

    def prepare(self) -> None:
        self._models: dict[int, _Model] = {}
        self._both_ways: set[Stack] = set()  # lines that have also switched training on
        self._awaited: list[ModeChange] = []
        self._followers: dict[ModeChange, _Forward] = {}

    def on_mode_change(self, change: ModeChange) -> None:
        if change.training and len(self._both_ways) < _MAX_LINES:
            self._both_ways.add(change.stack)
        elif not change.training:
            self._awaited = [*self._awaited[-_MAX_LINES:], change]

    def on_call(self, call: Call[Any]) -> None:
        if not isinstance(event := call.event, events.Forward):
            return
        if self._active(call) and (model := self._models.get(event.module)) is not None:
            is_full = model.active is not None and self._active(call) >= self._active(model.active)
            if is_full and len(model.lines) < _MAX_LINES:
                model.lines.add(_line(call))
        contents = self.state.contents.get(event.module, 0)
        for change in [c for c in self._awaited if c.parameters & contents or not c.parameters]:
            self._awaited.remove(change)
            self._followers[change] = call
            if len(self._followers) > _MAX_LINES:
                del self._followers[next(iter(self._followers))]

    def on_update(self, update: Update) -> None:
        forwards: dict[int, list[_Forward]] = {}
        for source in update.sources:
            for forward in source.forwards:
                if self.state.contents.get(forward.event.module, 0) & update.parameters:
                    forwards.setdefault(forward.event.module, []).append(forward)
        for module, calls in forwards.items():
            self._follow(self._models.setdefault(module, _Model()), calls, update)

    def _follow(self, model: _Model, calls: list[_Forward], update: Update) -> None:
        forward = max(calls, key=lambda call: (self._active(call), call.order))
        if model.active is None or self._active(forward) >= self._active(model.active):
            model.active, model.lapse = forward, None
            model.lines.add(_line(forward))
        elif model.lapse is None:
            model.lapse = self._begin_lapse(model.active, forward, update)
            model.lapses += model.lapse is not None and model.lapse.is_whole
            if model.lapse is None:
                model.active = forward
            elif model.lapses >= _MIN_LAPSES and self._is_unmeant(model, model.lapse, calls):
                self._report(model.lapse, updates=1)
        elif model.lapse.is_reported:
            self.seen_again(model.lapse.change.stack)
        elif self._is_unmeant(model, model.lapse, calls):
            self._report(model.lapse, updates=2)
        elif not model.lapse.is_whole:
            model.active, model.lapse = forward, None  # some layers were frozen on purpose

    def _active(self, forward: _Forward) -> int:
        return self.state.active_layers(forward.event)

    def _report(self, lapse: _Lapse, updates: int) -> None:
        lapse.is_reported = True
        if not self.seen_again(lapse.change.stack, updates):
            self.report(lapse.change.stack, self._describe(lapse, updates))

    def _begin_lapse(self, trained: _Forward, forward: _Forward, update: Update) -> _Lapse | None:
        contents = self.state.contents.get(forward.event.module, 0)
        changes = (
            change
            for change in reversed(self.state.mode_changes)
            if trained.order < change.order < forward.order
            if change.parameters & contents or not change.parameters
        )
        change = next(changes, None)
        if change is None or change.training or not change.parameters:
            return None
        if change.stack in self._both_ways:
            return None  # the job picks the mode for each batch
        is_whole = change.parameters == contents
        return _Lapse(change, self._followers.get(change), trained, forward, update, is_whole)

    @staticmethod
    def _is_unmeant(model: _Model, lapse: _Lapse, calls: list[_Forward]) -> bool:
        if _line(lapse.first) not in model.lines:
            return False  # another loop, for another phase
        if lapse.is_whole and model.lapses >= _MIN_LAPSES:
            return True
        after = lapse.after
        if after is None or _line(after) in model.lines:
            return False
        return all(_line(call) != _line(after) for call in calls)

    def _describe(self, lapse: _Lapse, updates: int) -> RawFinding:
        name = self.state.module_name(lapse.first.event.module)
        layers = formatting.plural(self._active(lapse.trained), "layer")
        at = _eval_call(lapse.change)
        clues = [
            RawEvidence(
                lapse.trained, f"{name} trained with dropout or batch norm active in {layers}"
            ),
            RawEvidence(
                at, f"{self.state.module_name(lapse.change.module)}.eval() switched that off"
            ),
        ]
        if lapse.after is not None and _line(lapse.after) != _line(lapse.first):
            clues.append(RawEvidence(lapse.after, "the model was evaluated"))
        clues += [
            RawEvidence(lapse.first, "training went on, and train() had not been called"),
            RawEvidence(
                lapse.update.call, f"{messages.step(lapse.update.optimizer)} used the result"
            ),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{name} goes on training in eval mode, without its dropout or batch statistics",
            at,
            clues,
            "call model.train() after validation, or before each training step",
            count=updates,
        )


def _line(forward: _Forward) -> tuple[int, bool]:
    """One line may serve both training and validation."""
    return forward.event.stack, forward.event.grad_enabled


def _eval_call(change: ModeChange) -> Location:
    """Past any override of `train` that `eval` went through."""
    stack = change.stack
    while len(stack) > 1 and stack[0].function.endswith((".train", ".eval")):
        if not any(site.function.endswith("Module.eval") for site in stack):
            break
        stack = stack[1:]
    return Location(stack, change.step, change.order)
