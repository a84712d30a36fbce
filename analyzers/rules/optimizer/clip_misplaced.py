"""Finds gradient clipping that has no effect on the update."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Call
from ....replayer.state.clipping import Clipping
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Clipping a batch that is then skipped affects no update either, but not this many times in a row.
_MIN_CONSECUTIVE_MISSES = 3

# Fewer misses are enough for a call that has never had an effect, and may run only once an epoch.
_MIN_MISSES_IF_NEVER_EFFECTIVE = 2

_FIX = "clip after the last backward and before the step"


@dataclass(eq=False)
class _ClipSite:
    """The history of one line that clips. A miss is an update that its clipping did not limit."""

    first_miss: tuple[Clipping, Update] | None = None  # of the streak that will be reported
    misses: int = 0
    consecutive_misses: int = 0
    had_long_streak: bool = False
    was_ever_effective: bool = False

    def record_miss(self, clipping: Clipping, update: Update) -> None:
        if not self.had_long_streak and self.consecutive_misses == 0:
            self.first_miss = (clipping, update)
        self.misses += 1
        self.consecutive_misses += 1
        self.had_long_streak |= self.consecutive_misses >= _MIN_CONSECUTIVE_MISSES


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

    - The call must miss three updates in a row, or two if it never had any effect.
    - A limit of a million or more is assumed to be there only to measure the norm, and is ignored.
    - Clipping the accumulated gradients after every micro-batch does limit the update, but gives
      earlier micro-batches less weight. That gets a note.
    """

    needs = (Fact.CLIPS, Fact.UPDATES, Fact.GRADIENTS, Fact.EVERY_CALL)
    min_updates = _MIN_MISSES_IF_NEVER_EFFECTIVE

    def prepare(self) -> None:
        self._sites: dict[int, _ClipSite] = {}  # by stack id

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
            site = self._sites.setdefault(stack, _ClipSite())
            if applied and not _accumulated_after_clipping(update):
                site.consecutive_misses, site.was_ever_effective = 0, True
                self._check_partial_sums(update, relevant)
            elif applied or not clipping.used:
                site.record_miss(clipping, update)

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for site in self._sites.values():
            always_misses = (
                not site.was_ever_effective and site.misses >= _MIN_MISSES_IF_NEVER_EFFECTIVE
            )
            if site.first_miss is not None and (site.had_long_streak or always_misses):
                yield self._describe(*site.first_miss, site.misses)

    def _check_partial_sums(self, update: Update, clippings: list[Clipping]) -> None:
        """Report one line that clipped several times while the gradients accumulated."""
        first, last = clippings[0], clippings[-1]
        sources = update.sources
        is_repeated = first is not last and first.call.event.stack == last.call.event.stack
        if not is_repeated or not sources or sources[0].call.order > first.call.order:
            return
        key = first.call.event.stack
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
            self.report(key, RawFinding(Severity.NOTE, message, first.call, evidence, fix))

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
