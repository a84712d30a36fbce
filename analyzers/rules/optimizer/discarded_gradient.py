import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer import formatting
from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import union
from ....replayer.state.gradients import Contribution
from ....replayer.state.op_window import BackwardPass, GradientUse, Window
from ....replayer.state.optimizers import Optimizer, Update
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A job that skips bad batches drops some gradients too. A fault drops them before most updates.
_FEWEST = 3
_SHARE_OF_UPDATES = 0.8
_SHARE_STARVED = 0.5

# Too many passes for a warm-up, and too many updates in a row for a streak of bad batches.
_MANY = 8

_MAX_LINES = 256


@dataclass(eq=False)
class _Drop:
    contribution: Contribution
    source: BackwardPass
    at: Location
    clear: Call[events.ZeroGrad] | None


@dataclass(eq=False)
class _Line:
    """One backward call whose gradients have been dropped. `updates` count from its first drop."""

    first: _Drop
    optimizer: Optimizer
    dropped: int = 0
    since_update: int = 0
    updates: int = 0
    harmed: int = 0  # updates that followed a drop
    starved: int = 0  # of those, the ones that found nothing at all
    streak: tuple[int, int] = (0, 0)  # so many updates in a row, each after so many drops
    sustained: bool = False
    witness: Update | None = None  # the first that was harmed
    plain: bool = True  # no harmed update used anything but this line's own gradients
    at_boundaries: bool = True  # every drop came between two epochs


class DiscardedGradient(Rule):
    """Gradients are regularly cleared before anything used them.

    A `zero_grad` inside an accumulation window, or between backward and step, throws away work: the
    update sees one micro-batch of several, or nothing. Under accelerate's `accumulate`, a
    `zero_grad` at the top of the block takes effect only on the last micro-batch, which has the
    same result. With no step at all, the model never changes.

    ## Example

    ```python
    for piece in batch.chunk(4):
        optimizer.zero_grad()
        loss_of(piece).backward()
    optimizer.step()
    ```

    Use instead:

    ```python
    optimizer.zero_grad()
    for piece in batch.chunk(4):
        loss_of(piece).backward()
    optimizer.step()
    ```

    ## Limits

    Gradients that the job reads first, as SAM and gradient statistics do, count as used. So does a
    backward of which any part was used, such as a GAN's. What a backward hook reads cannot be seen,
    so with an optimizer from outside torch, a dropped backward of its own line gets a note. So does
    the remainder of an accumulation window that is dropped when an epoch begins.
    """

    probes = ("optimizers", "backward", "modules", "samples")
    needs_every_call = True
    explains = (
        "autograd/no-gradient",
        "optimizer/clip-misplaced",
        "optimizer/scheduler-cadence",
        "optimizer/scheduler-order",
        "optimizer/step-without-gradient",
    )

    def prepare(self) -> None:
        self._pending: dict[BackwardPass, _Drop] = {}
        self._lines: dict[int, _Line] = {}
        self._in_window: list[_Drop] = []
        self._uses: dict[int, GradientUse] = {}  # by backward stack, where a window showed it
        self._unstepped: dict[Optimizer, list[_Drop]] = {}

    def why_not_applicable(self) -> str | None:
        if not self.state.optimizers.ever_held:
            return "no optimizer was built"
        return None if self.state.backward_passes else "no backward ran"

    def on_clear(self, cleared: list[Contribution], call: Call[Any] | None) -> None:
        clear = call.enclosing(events.ZeroGrad) if call is not None else None
        for contribution in cleared:
            source = contribution.source
            if source is None or contribution.used or not self._is_wasted(contribution, source):
                continue
            at = messages.caller_of(clear, "zero_grad") if clear is not None else source.call
            drop = _Drop(contribution, source, at, clear)
            if not _is_within_one_step(source, call):
                self._pending.setdefault(source, drop)
                self._note_unstepped(drop)
        self._settle()

    def on_update(self, update: Update) -> None:
        self._settle()
        for stack, line in self._lines.items():
            if not update.optimizer.parameters & line.first.contribution.parameters:
                continue
            drops, line.since_update = line.since_update, 0
            line.updates += 1
            line.streak = (line.streak[0] + 1 if drops == line.streak[1] else 1, drops)
            if drops:
                line.harmed += 1
                line.starved += not update.contributions
                line.witness = line.witness or update
                line.sustained |= line.streak[0] >= _MANY
                line.plain &= all(_comes_from(c, stack) for c in update.contributions)

    def on_window(self, window: Window) -> None:
        for drop in self._in_window:
            if drop.source.window is window and drop.source in window.readers:
                stack = drop.source.call.event.stack
                use = window.use_of_gradients(drop.source, drop.contribution.clipping)
                self._uses[stack] = max(use, self._uses.get(stack, use))
        self._in_window.clear()

    def conclude(self) -> Iterator[RawFinding]:
        found = [d for stack, line in self._lines.items() if (d := self._judge(stack, line))]
        yield from found
        reported = union(diagnosis.parameters for diagnosis in found)
        for optimizer in self.state.optimizers.inner():
            if not optimizer.parameters & reported and self._never_trained(optimizer):
                yield from self._judge_unstepped(optimizer)

    def _is_wasted(self, contribution: Contribution, source: BackwardPass) -> bool:
        holders = self.state.optimizers.holding(contribution.parameters)
        clipping = contribution.clipping
        numbers = (source.loss, clipping.norm if clipping else None)
        return (
            bool(holders)
            and not any(optimizer.is_dp_optimizer for optimizer in holders)
            and not (source.graph is not None and source.graph.others)  # as for saliency
            and all(number is None or math.isfinite(number) for number in numbers)
            and source.call.failure is None
        )

    def _settle(self) -> None:
        """A backward is judged once no part of it is left that a step might use."""
        state = self.state
        for source, drop in list(self._pending.items()):
            live = state.gradients.on(state.optimizers.held)
            if not source.stepped_by and any(
                contribution.source is source for contribution in live
            ):
                continue
            del self._pending[source]
            stack = source.call.event.stack
            if source.stepped_by or (stack not in self._lines and len(self._lines) >= _MAX_LINES):
                continue
            for optimizer in state.optimizers.holding(drop.contribution.parameters)[-1:]:
                line = self._lines.setdefault(stack, _Line(drop, optimizer))
                line.dropped += drop.contribution.count
                line.since_update += drop.contribution.count
                line.at_boundaries &= self._epoch_ended_since(source)
            if source.window is not None and source.window is state.window:
                self._in_window.append(drop)

    def _epoch_ended_since(self, source: BackwardPass) -> bool:
        data, changes = self.state.data, self.state.mode_changes
        is_exhausted = bool(data.loaders) and data.last_loader is None
        return is_exhausted or (bool(changes) and changes[-1].order > source.call.order)

    def _note_unstepped(self, drop: _Drop) -> None:
        cleared = drop.clear.event.optimizer if drop.clear is not None else 0
        if cleared and not (optimizer := self.state.optimizers.innermost(cleared)).updates:
            drops = self._unstepped.setdefault(optimizer, [])
            if len(drops) < _MANY:
                drops.append(drop)

    def _judge(self, stack: int, line: _Line) -> RawFinding | None:
        use = self._uses.get(stack)
        # A norm that is logged on every micro-batch does not make the dropped ones statistics.
        trains = line.plain and line.harmed > 0
        if (
            use is GradientUse.USED
            or (use is GradientUse.MEASURED and not trains)
            or line.dropped < _FEWEST
        ):
            return None
        if line.witness is None:
            never = self._never_trained(line.optimizer)
            return (
                self._describe_no_step(line.optimizer, line.first, line.dropped) if never else None
            )
        if not line.plain and use is None:
            return None
        enough = line.harmed >= _FEWEST or (self.state.finished and line.dropped >= _MANY)
        # With one update, only a loop that left its step outside can be told from a warm-up.
        enough &= line.harmed > 1 or (line.plain and line.optimizer.updates == 1)
        starves = line.starved >= max(_MANY, _SHARE_STARVED * line.updates)
        if (
            line.sustained
            or starves
            or (enough and line.harmed >= _SHARE_OF_UPDATES * line.updates)
        ):
            is_sure = line.plain or line.optimizer.is_builtin
            return self._describe(line, Severity.WARNING if is_sure else Severity.NOTE)
        if line.plain and line.harmed >= _FEWEST and line.at_boundaries:
            return self._describe(line, Severity.NOTE)
        return None

    def _never_trained(self, optimizer: Optimizer) -> bool:
        state = self.state
        stepped = union(o.parameters for o in state.optimizers.all() if o.updates or o.last_step)
        untouched = optimizer.parameters & state.parameters.compared & ~state.parameters.changed
        return (
            state.finished
            and bool(untouched)
            and not optimizer.parameters & (stepped | state.parameters.changed)
        )

    def _judge_unstepped(self, optimizer: Optimizer) -> Iterator[RawFinding]:
        """Its backward also serves another optimizer, or nothing ever clears its gradients."""
        drops = self._unstepped.get(optimizer, [])
        if len(drops) >= _MANY and not any(
            self._uses.get(d.source.call.event.stack) for d in drops
        ):
            yield self._describe_no_step(optimizer, drops[0], len(drops))
        else:
            piled_up = self.state.gradients.on(optimizer.parameters)
            count = sum(contribution.count for contribution in piled_up)
            for contribution in piled_up[-1:]:
                source = contribution.source
                if source and count >= _MANY and self._is_wasted(contribution, source):
                    drop = _Drop(contribution, source, source.call, None)
                    yield self._describe_no_step(optimizer, drop, count)

    def _dropping(self, drop: _Drop, what: str) -> list[RawEvidence]:
        names = self.state.parameters.names(drop.contribution.parameters)
        clues = [RawEvidence(drop.source.call, f"backward wrote the gradients of {names}")]
        if drop.clear is not None:
            clues.append(messages.clear_evidence(self.state, drop.clear, f"cleared them {what}"))
        return clues

    def _describe(self, line: _Line, severity: Severity) -> RawFinding:
        update, drop = line.witness, line.first
        assert update is not None
        clues, step = self._dropping(drop, "before any step"), messages.step(update.optimizer)
        clues += [
            RawEvidence(source.call, "backward started afresh") for source in update.sources[-1:]
        ]
        found = "used only what came after the clear" if update.sources else "found nothing"
        clues.append(RawEvidence(update.call, f"{step} {found}"))
        who = formatting.clear(self.state, drop.clear) if drop.clear else "a clear by hand"
        passes = formatting.plural(line.dropped, "backward pass", "backward passes")
        return RawFinding(
            severity,
            f"{who} threw away the gradients of {passes} before any step used them",
            drop.at,
            clues,
            "clear once for each update: right after the step, or before its first backward",
            drop.contribution.parameters | update.optimizer.parameters,
            count=line.harmed,
        )

    def _describe_no_step(self, optimizer: Optimizer, drop: _Drop, count: int) -> RawFinding:
        clues = self._dropping(drop, "unused")
        if optimizer.built is not None:
            built = f"the {optimizer.name} built here never stepped, and its weights never changed"
            clues.append(RawEvidence(optimizer.built, built))
        return RawFinding(
            Severity.WARNING,
            f"gradients are computed but never used: {messages.step(optimizer)} was never called",
            drop.source.call,
            clues,
            "call the optimizer's step() after backward",
            optimizer.parameters,
            count=count,
        )


def _is_within_one_step(source: BackwardPass, call: Call[Any] | None) -> bool:
    """A line search runs its closure many times, and keeps what it needs."""
    step = source.call.enclosing(events.Step)
    return step is not None and call is not None and call.enclosing(events.Step) is step


def _comes_from(contribution: Contribution, stack: int) -> bool:
    source = contribution.source
    return source is not None and source.call.event.stack == stack and not contribution.edited
