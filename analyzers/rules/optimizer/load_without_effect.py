"""Finds calls of `load_state_dict` that leave the weights as they would have been without it."""

from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.locations import is_called_by_library
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import Mask, mask_of, union
from ....traces.records import events
from ....traces.records.kinds import Record
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class LoadWithoutEffect(Rule):
    """A `load_state_dict` does not give the model the weights that were saved.

    With `strict=False`, keys that differ by a wrapper's prefix, such as `module.`, are ignored
    without a word. A `state_dict()` that was kept without a copy shares the model's memory, so the
    "best" weights are always the latest. And an initializer that runs after the load replaces what
    it brought.

    ## Example

    ```python
    best = model.state_dict()
    train(model)
    model.load_state_dict(best)
    ```

    Use instead:

    ```python
    best = copy.deepcopy(model.state_dict())
    train(model)
    model.load_state_dict(best)
    ```

    ## Limits

    - A load that lacks only some weights, such as a new head's, is reported only if it ignored
      tensors of the same shapes, under the same names but for a prefix. That gets a note unless
      it concerns most of the model.
    - An initializer is recognized only if it changed every sampled matrix, and zeroed half of the
      vectors.
    - A load that a library makes and that matches nothing gets a note, since it may try several.
    - A kept dictionary that the job fills in place, to restore the model, is reported too.
    - Only the first loads from each line are examined.
    """

    needs = (Fact.LOADS, Fact.WEIGHTS)
    event_types = (events.WeightsLoaded, events.LoadedItself)
    call_types = (events.LoadWeights,)

    def prepare(self) -> None:
        self._load: Call[events.LoadWeights] | None = None
        self._missing: Mask = 0
        self._as_loaded: events.Values | None = None
        self._unmatched: dict[Call[Any], RawFinding] = {}

    def on_call(self, call: Call[Any]) -> None:
        self._load, self._missing, self._as_loaded = call, 0, None

    def on_event(self, event: Record) -> None:
        if (load := self._load) is None:
            return
        if isinstance(event, events.WeightsLoaded):
            self._check_keys(load, event)
        elif isinstance(event, events.LoadedItself):
            self._check_copy(load, event)

    def on_values(self, values: events.Values) -> None:
        if values.subject == events.LOADED_WEIGHTS:
            self._as_loaded = values
        elif values.subject == events.WEIGHTS_AT_FIRST_USE and self._as_loaded and self._load:
            self._check_overwrite(self._load, self._as_loaded, values)

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        yield from self._unmatched.values()

    def _check_keys(self, load: Call[events.LoadWeights], loaded: events.WeightsLoaded) -> None:
        mask, names = self.state.definitions.mask, self.state.parameters.names
        own, self._missing = mask(load.event.parameters), mask(loaded.missing)
        # A job may try one prefix after another.
        for earlier, finding in list(self._unmatched.items()):
            if not finding.parameters & ~(own & ~self._missing):
                del self._unmatched[earlier]
        is_empty = own and own == self._missing and loaded.ignored == loaded.offered > 0
        lost = own if is_empty else mask(loaded.renamed)
        if not lost or not self.has_room(self._unmatched, load):
            return
        ignored = f"it ignored {loaded.ignored:,} of {formatting.plural(loaded.offered, 'key')}"
        evidence = [
            RawEvidence(
                load, f"{ignored}, such as {loaded.example}" if loaded.example else ignored
            ),
            RawEvidence(load, f"{names(lost)} stayed as before"),
        ]
        is_most = 2 * lost.bit_count() > own.bit_count()
        self._unmatched[load] = RawFinding(
            Severity.WARNING if is_most and not is_called_by_library(load.stack) else Severity.NOTE,
            "load_state_dict matched no key"
            if is_empty
            else f"load_state_dict missed {names(lost)}, whose keys differ by a prefix",
            load,
            evidence,
            "give the keys the model's own names, and check the missing keys that the call returns",
            lost,
        )

    def _check_copy(self, load: Call[events.LoadWeights], itself: events.LoadedItself) -> None:
        state = self.state
        shared, own = map(state.definitions.mask, (itself.parameters, load.event.parameters))
        # The call may have followed a second optimizer's update, in the step that it names.
        inner = state.optimizers.inner()
        since = (o for o in inner if o.last_step and o.last_step.step > itself.step)
        trained = shared & union(optimizer.last_updated for optimizer in since)
        if shared != own or not trained or itself.step >= load.step:
            return
        taken = Location(state.definitions.stack(itself.stack), itself.step, 0)
        steps = formatting.plural(load.step - itself.step, "step")
        evidence = [
            RawEvidence(taken, "state_dict() returned the weights themselves, and no copy"),
            RawEvidence(load, f"{steps} later, they were loaded into themselves"),
        ]
        message = "load_state_dict restores nothing: the saved weights kept changing with the model"
        fix = "keep copy.deepcopy(model.state_dict())"
        at = taken if taken.stack else load
        self.report(at.stack, RawFinding(Severity.WARNING, message, at, evidence, fix, trained))

    def _check_overwrite(self, load: Call[Any], loaded: events.Values, used: events.Values) -> None:
        parameters = self.state.parameters
        before = dict(zip(loaded.keys, loaded.digests, strict=False))
        after = dict(zip(used.keys, used.digests, strict=False))
        both = [p for p in before.keys() & after.keys() if not self._missing >> p & 1]
        matrices = [p for p in both if len(parameters.shape(p)) > 1]
        zeroed = mask_of(used.zero) & ~mask_of(loaded.zero) & mask_of(both) & ~mask_of(matrices)
        vectors = mask_of(both) & ~mask_of(matrices) & ~mask_of(loaded.zero)
        is_initializer = zeroed and 2 * zeroed.bit_count() >= vectors.bit_count()
        if not is_initializer or not matrices or any(before[p] == after[p] for p in matrices):
            return
        lost, forward = mask_of(matrices) | zeroed, self.state.calls.innermost or load
        evidence = [
            RawEvidence(load, f"load_state_dict wrote {parameters.names(lost)}"),
            RawEvidence(forward, f"all had changed by then, {parameters.names(zeroed)} to zero"),
        ]
        verb = messages.agree(lost, "is", "are")
        message = f"{parameters.names(lost)} {verb} initialized again after being loaded"
        fix = "initialize the model first, and load the weights last"
        self.report(load.stack, RawFinding(Severity.WARNING, message, load, evidence, fix, lost))
