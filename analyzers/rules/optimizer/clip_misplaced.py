"""Finds gradient clipping that has no effect on the update."""

from collections.abc import Iterator
from typing import Any

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Call
from ....replayer.state.clipping import Clipping
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS, Pattern, Recurrences
from ...engine.rule import RawEvidence, RawFinding, Rule

_FIX = "clip after the last backward and before the step"


class ClipMisplaced(Rule):
    """Gradient clipping is called where it cannot limit the update.

    Clipping changes only the gradients that exist when it is called. Before backward there are
    none, and after the optimizer step they have already been used. A generator such as
    `model.parameters()` that was already consumed yields nothing to clip. In each case, large
    gradients reach the weights unclipped.

    ## Example

    ```python
    loss.backward()
    optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    ```

    Use instead:

    ```python
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    ```

    ## Limits

    - The call must miss persistently, since clipping a batch that
      is then skipped has no effect either.
    - A limit of a million or more is assumed to be there only to measure the norm, and is ignored.
    - Clipping the accumulated gradients after every micro-batch does limit the update, but gives
      earlier micro-batches less weight. That gets a warning if a partial sum exceeded the limit,
      and otherwise a note.
    """

    needs = (Fact.CLIPS, Fact.UPDATES, Fact.GRADIENTS, Fact.EVERY_CALL)
    min_updates = MIN_OCCASIONS
    may_cause = ("autograd/non-finite",)

    def prepare(self) -> None:
        self._misses: Recurrences[tuple[Clipping, Update]] = Recurrences()  # by stack id

    def on_failure(self, call: Call[Any]) -> None:
        """Report a `clip_grad_value_` that raised because it found no gradient at all."""
        state, failure = self.state, call.failure
        if not isinstance(call.event, events.Clip):
            return
        if failure is None or torch_errors.is_external(failure):
            return
        clipping = state.clippings[-1]
        if not clipping.parameters & state.gradients.present:
            message = f"{messages.clip(clipping)} ran before backward, and found no gradients"
            evidence = [RawEvidence(call, f"it raised {formatting.quote(failure)}")]
            finding = RawFinding(Severity.ERROR, message, call, evidence, _FIX, failure=failure)
            self.report(call.event.stack, finding)

    def on_update(self, update: Update) -> None:
        if update.skipped or not update.sources:
            return
        held = update.optimizer.parameters
        limiting = [c for c in update.clippings if not c.only_measures]
        # A call that was given no tensors may have been meant for any optimizer.
        relevant = [c for c in limiting if c.parameters & held or not c.call.event.tensors]
        applied = {c.clipping for c in update.fresh if c.clipping in relevant}
        latest_by_site = {c.call.event.stack: c for c in relevant}
        for stack, clipping in latest_by_site.items():
            if applied and not _accumulated_after_clipping(update):
                self._misses[stack].kept()
                self._check_partial_sums(update, relevant)
            elif applied or not clipping.used:
                self._misses[stack].broken((clipping, update))

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for (clipping, update), count in self._misses.at_least(Pattern.PERSISTENT):
            yield self._describe(clipping, update, count)

    def _check_partial_sums(self, update: Update, clippings: list[Clipping]) -> None:
        """Report one line that clipped several times while the gradients accumulated."""
        first, last = clippings[0], clippings[-1]
        sources = update.sources
        is_repeated = first is not last and first.call.event.stack == last.call.event.stack
        if not is_repeated or not sources or sources[0].call.order > first.call.order:
            return
        is_cut = any((c.norm or 0) > c.call.event.limit for c in clippings[:-1])
        key = (first.call.event.stack, is_cut)
        if not self.seen_again(key):
            evidence = [
                RawEvidence(
                    first.call, f"{messages.clip(first)} clipped the gradients accumulated so far"
                ),
                RawEvidence(sources[-1].call, "backward added to them"),
                RawEvidence(
                    update.call, f"{messages.step(update.optimizer)} used the unevenly weighted sum"
                ),
            ]
            message = "gradients are clipped after each micro-batch, so earlier ones count for less"
            fix = "clip once, just before the step"
            severity = Severity.WARNING if is_cut else Severity.NOTE
            self.report(key, RawFinding(severity, message, first.call, evidence, fix))

    def _describe(self, clipping: Clipping, update: Update, count: int) -> RawFinding:
        name, step = messages.clip(clipping), messages.step(update.optimizer)
        backward = update.sources[-1]
        fix = _FIX
        evidence = []
        if not clipping.call.event.tensors:
            why = "was given no tensors"
            fix = "call model.parameters() again, or pass a list: a generator can be read only once"
        elif clipping.used:
            why = "ran before the last micro-batch's backward"
        elif clipping.norm and update.previous is not None:
            why = "ran after the step"
            evidence.append(RawEvidence(update.previous, f"{step} used the gradients"))
        else:
            why = "ran before backward"
        evidence += [
            RawEvidence(clipping.call, f"{name} {why}"),
            RawEvidence(backward.call, "backward wrote new gradients"),
            RawEvidence(update.call, f"{step} used them unclipped"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{name} {why}, so it does not limit the update",
            clipping.call,
            sorted(evidence, key=lambda item: item.at.order),
            fix,
            update.optimizer.parameters,
            count=count,
        )


def _accumulated_after_clipping(update: Update) -> bool:
    """Return whether a backward line added more gradients after its earlier ones were clipped.

    Unclipped gradients from a different line do not count: that loss may be exempt on purpose.
    """
    from_backward = [c for c in update.fresh if c.source is not None]
    last = from_backward[-1]
    if last.clipping is not None or last.source is None:
        return False
    clipped = (c for c in from_backward if c.clipping and c.parameters & last.parameters)
    stack = last.source.call.event.stack
    return any(c.source is not None and c.source.call.event.stack == stack for c in clipped)
