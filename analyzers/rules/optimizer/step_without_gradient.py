from collections.abc import Iterator
from dataclasses import dataclass

from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# One or two empty steps may warm an optimizer up.
_FEWEST = 3

# A job that skips backward on bad batches does not do so this often in a row, to its very end.
_LONG_STREAK = 8


@dataclass(eq=False)
class _Record:
    opening: Update
    clues: list[RawEvidence]
    empty: int = 0  # in a row
    streak_start: Update | None = None
    had_gradient: bool = False
    fed_lines: frozenset[int] = frozenset()
    passes: int = 0  # backward passes during the streak


class StepWithoutGradient(Rule):
    """An optimizer keeps stepping although none of its parameters has a gradient.

    torch skips a parameter whose `.grad` is None without a word, so a loop that has lost its
    `backward` runs to the end and learns nothing. A step placed before the backward is always one
    batch behind: the first finds nothing, and the last gradients are never used.

    ## Example

    ```python
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    optimizer.step()
    ```

    Use instead:

    ```python
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    ```

    ## Limits

    Gradients that were zeroed and not dropped may have been filled through `.data`, so a step on
    those is left alone. An optimizer that falls idle while others train on is taken for that of an
    unused head, and one whose modules are never called gets a note.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    needs_every_call = True
    needs_whole_run = True
    explains = ("optimizer/clip-misplaced", "optimizer/scheduler-order")

    def prepare(self) -> None:
        self._records: dict[Optimizer, _Record] = {}

    def on_update(self, update: Update) -> None:
        state, optimizer = self.state, update.optimizer
        if update.skipped or not optimizer.parameters & state.parameters.trainable:
            return
        record = self._records.get(optimizer) or self._records.setdefault(
            optimizer, _Record(update, [])
        )
        if update.contributions or optimizer.parameters & state.gradients.present:
            record.had_gradient, record.empty, record.passes = True, 0, 0
            record.fed_lines |= {update.call.event.stack}
            return
        if not record.empty:
            record.streak_start, record.clues = update, self._lead_up(update)
        record.empty += 1
        record.passes += update.backward_passes

    def conclude(self) -> Iterator[RawFinding]:
        for optimizer, record in self._records.items():
            if not record.had_gradient:
                # An optimizer may need no gradient, like one that searches at random.
                moved = optimizer.parameters & self.state.parameters.changed
                if record.empty >= _FEWEST and not moved:
                    yield self._describe(record)
            elif record.empty >= _LONG_STREAK and not record.passes and optimizer.is_builtin:
                yield self._describe(record)
            elif (diagnosis := self._judge_lag(record)) is not None:
                yield diagnosis

    def _lead_up(self, update: Update) -> list[RawEvidence]:
        state = self.state
        clues = [messages.clear_evidence(state, clear, "ran") for clear in update.clears[-1:]]
        if (forward := state.last.get(events.Forward)) is not None:
            clues.append(
                RawEvidence(forward, f"{state.module_name(forward.event.module)} ran forward")
            )
        if update.backward_passes and state.last_backward is not None:
            clues.append(
                RawEvidence(state.last_backward.call, "backward left nothing for this optimizer")
            )
        return sorted(clues, key=lambda clue: clue.at.order)

    def _describe(self, record: _Record) -> RawFinding:
        update, parameters = record.streak_start, self.state.parameters
        assert update is not None
        optimizer, step = update.optimizer, messages.step(update.optimizer)
        found = f"{step} found no gradient on {parameters.names(optimizer.parameters)}"
        if record.passes:
            why, fix = "no backward reached them", "call backward() on this optimizer's own loss"
        else:
            why, fix = "backward() was not called", "call loss.backward() before the step"
        in_modules = optimizer.parameters & parameters.in_modules
        is_idle = record.passes and in_modules and not in_modules & parameters.called
        return RawFinding(
            Severity.NOTE if is_idle else Severity.WARNING if record.passes else Severity.ERROR,
            f"{step} ran with no gradient on any of its parameters: {why}",
            update.call,
            [*record.clues, RawEvidence(update.call, found)],
            fix,
            optimizer.parameters,
            count=record.empty,
        )

    def _judge_lag(self, record: _Record) -> RawFinding | None:
        """The line that does the training found nothing at first, and missed the last backward."""
        first, state = record.opening, self.state
        optimizer, step = first.optimizer, messages.step(first.optimizer)
        if not state.finished or first is not record.streak_start or first.backward_passes:
            return None
        unused = [c.source for c in state.gradients.on(optimizer.parameters) if not c.used]
        last = next(
            (source for source in reversed(unused) if source and not source.stepped_by), None
        )
        if last is None or first.call.event.stack not in record.fed_lines:
            return None
        clues = [
            RawEvidence(first.call, f"{step} ran before any backward, and found no gradient"),
            RawEvidence(
                last.call, "the last backward came after the last step, and was never used"
            ),
        ]
        message = f"{step} comes before backward, so each update uses the previous batch"
        fix = "move the step after backward"
        return RawFinding(Severity.WARNING, message, first.call, clues, fix, optimizer.parameters)
