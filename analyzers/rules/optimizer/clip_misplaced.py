from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Call
from ....replayer.state.clipping import Clipping
from ....replayer.state.optimizers import Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A clip on a batch that is then skipped affects no update either, but not this often in a row.
_MIN_IN_A_ROW = 3

# Enough for a line that has never worked, and that may run only once an epoch.
_MIN_IF_ALWAYS = 2

_FIX = "clip after the last backward and before the step"


@dataclass(eq=False)
class _Line:
    first: tuple[Clipping, Update] | None = None
    misses: int = 0
    in_a_row: int = 0
    sustained: bool = False
    worked: bool = False


class ClipMisplaced(Rule):
    """Gradient clipping is called where it cannot limit the update.

    Clipping changes the gradients that exist at that moment. Before backward there are none, and
    after the step they have been used. A generator such as `model.parameters()` that was already
    consumed yields nothing to clip. In each case outliers reach the weights at full size.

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

    A limit of a million or more only measures the norm, and is ignored. Clipping the running sum
    after every micro-batch does limit the update but also skews it, and gets a note.
    """

    probes = ("optimizers", "backward", "modules", "clipping")
    needs_every_call = True

    def prepare(self) -> None:
        self._lines: dict[int, _Line] = {}

    def why_not_applicable(self) -> str | None:
        return super().why_not_applicable() if self.state.clippings else "nothing was clipped"

    def on_failure(self, call: Call[Any]) -> None:
        """`clip_grad_value_` raises if it finds no gradient at all."""
        state, failure = self.state, call.failure
        if (
            isinstance(call.event, events.Clip)
            and failure
            and not torch_errors.is_external(failure)
        ):
            clipping = state.clippings[-1]
            if not clipping.parameters & state.gradients.present:
                message = f"{messages.clip(clipping)} ran before backward, and found no gradients"
                clues = [RawEvidence(call, f"it raised {formatting.quote(failure)}")]
                diagnosis = RawFinding(Severity.ERROR, message, call, clues, _FIX, failure=failure)
                self.report(call.event.stack, diagnosis)

    def on_update(self, update: Update) -> None:
        fresh, held = update.fresh, update.optimizer.parameters
        if update.skipped or not fresh or all(c.source is None for c in fresh):
            return
        limiting = [c for c in update.clippings if not c.only_measures]
        relevant = [c for c in limiting if c.parameters & held or not c.call.event.tensors]
        applied = {c.clipping for c in fresh if c.clipping in relevant}
        for clipping in {c.call.event.stack: c for c in relevant}.values():
            line = self._lines.setdefault(clipping.call.event.stack, _Line())
            if applied and not _is_overtaken(update):
                line.in_a_row, line.worked = 0, True
                self._note_partial_sums(update, relevant)
            elif applied or not clipping.used:
                line.first = line.first if line.sustained or line.in_a_row else (clipping, update)
                line.misses += 1
                line.in_a_row += 1
                line.sustained |= line.in_a_row >= _MIN_IN_A_ROW

    def conclude(self) -> Iterator[RawFinding]:
        yield from super().conclude()
        for line in self._lines.values():
            always = not line.worked and line.misses >= _MIN_IF_ALWAYS
            if line.first is not None and (line.sustained or always):
                yield self._describe(*line.first, line.misses)

    def _note_partial_sums(self, update: Update, clippings: list[Clipping]) -> None:
        first, last = clippings[0], clippings[-1]
        sources = update.sources
        is_repeated = first is not last and first.call.event.stack == last.call.event.stack
        if not is_repeated or not sources or sources[0].call.order > first.call.order:
            return
        key = first.call.event.stack
        if not self.seen_again(key):
            clues = [
                RawEvidence(
                    first.call, f"{messages.clip(first)} scaled the gradients gathered so far"
                ),
                RawEvidence(sources[-1].call, "backward added to them"),
                RawEvidence(update.call, f"{messages.step(update.optimizer)} used the skewed sum"),
            ]
            message = "gradients are clipped after each micro-batch, so earlier ones count for less"
            fix = "clip once, just before the step"
            self.report(key, RawFinding(Severity.NOTE, message, first.call, clues, fix))

    def _describe(self, clipping: Clipping, update: Update, count: int) -> RawFinding:
        name, step, backward = (
            messages.clip(clipping),
            messages.step(update.optimizer),
            update.sources[-1],
        )
        fix = _FIX
        clues = []
        if not clipping.call.event.tensors:
            why = "was given no tensors"
            fix = "pass model.parameters() afresh, or a list: a generator can be read only once"
        elif clipping.used:
            why = "ran before the last micro-batch's backward"
        elif clipping.norm and update.previous is not None:
            why = "ran after the step"
            clues.append(RawEvidence(update.previous, f"{step} used the gradients"))
        else:
            why = "ran before backward"
        clues += [
            RawEvidence(clipping.call, f"{name} {why}"),
            RawEvidence(backward.call, "backward wrote new gradients"),
            RawEvidence(update.call, f"{step} used them unclipped"),
        ]
        return RawFinding(
            Severity.WARNING,
            f"{name} {why}, so it does not limit the update",
            clipping.call,
            sorted(clues, key=lambda clue: clue.at.order),
            fix,
            update.optimizer.parameters,
            count=count,
        )


def _is_overtaken(update: Update) -> bool:
    """Whether a line whose gradients were clipped then added more. Another's may be meant to."""
    passes = [c for c in update.fresh if c.source is not None]
    last = passes[-1]
    return last.clipping is None and any(
        c.clipping is not None
        and c.parameters & last.parameters
        and c.source is not None
        and last.source is not None
        and c.source.call.event.stack == last.source.call.event.stack
        for c in passes
    )
