"""Finds random streams that start over during training."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer.state.calls import Call, Location
from ....replayer.state.definitions import Mask
from ....replayer.state.op_window import BackwardPass, Window, behind
from ....traces.records import events
from ...engine import randomness
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import Pattern, Recurrence
from ...engine.rule import RawEvidence, RawFinding, Rule


@dataclass(eq=False)
class _Stream:
    """The states in which one line's seeding left a generator for the training of some weights."""

    # By state: the first step that found it, and that step's loss.
    first_steps: dict[int, tuple[int, float | None]] = field(default_factory=dict)
    repeats: Recurrence[tuple[Location, int]] = field(default_factory=Recurrence)
    last_state: int = 0
    is_drawn_from: bool = False
    is_seeded: bool = False  # which, unlike setting a state, resets every device's generator too


class Reseeded(Rule):
    """A random generator is put back in the same state, so training draws the same numbers again.

    `torch.manual_seed` seeds the global generator, even when it is called only for the generator
    that it returns. If an evaluation or a preview does that, every later epoch has the same order,
    the same dropout masks and the same noise.

    ## Example

    ```python
    noise = torch.randn(shape, generator=torch.manual_seed(0))
    ```

    Use instead:

    ```python
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    ```

    ## Limits

    - The global generators of torch, NumPy and Python are followed, for a line's first 16 calls.
    - Training must draw from the generator. A seed that is set anew for each model, or after each
      load of weights, starts a new run.
    - A state that is put back within one step, for common random numbers, is not reported.
    - A job with no loader that only makes the same inputs anew in each step gets a note.
    """

    needs = (Fact.SEEDS, Fact.BACKWARDS, Fact.UPDATES, Fact.MODELS)
    explains = ("sampler/same-order", "sampler/workers-duplicate")
    call_types = (events.LoadWeights,)
    event_types = (events.GeneratorState,)

    def prepare(self) -> None:
        self._streams: dict[tuple[str, int, Mask, object], _Stream] = {}
        self._latest: dict[str, _Stream] = {}  # by generator
        self._in_backward: list[events.GeneratorState] = []
        self._loads = 0
        self._loss_is_random = self._model_is_random = False

    def why_not_applicable(self) -> str | None:
        is_seeded_twice = any(each.repeats.occasions for each in self._streams.values())
        return None if is_seeded_twice else "no line seeded a generator again during training"

    def on_call(self, call: Call[Any]) -> None:
        self._loads += 1

    def on_event(self, event: Any) -> None:
        self._in_backward.append(event)

    def on_backward(self, backward: BackwardPass) -> None:
        state = self.state
        run = (self._loads, *(each.id for each in state.optimizers.holding(backward.written)))
        for event in self._in_backward:
            key = (event.generator, event.stack, backward.written, run)
            if not event.stack and (stream := self._latest.get(event.generator)):
                stream.is_drawn_from |= event.state != stream.last_state
            elif event.stack and self.has_room(self._streams, key):
                stream = self._latest[event.generator] = self._streams.setdefault(key, _Stream())
                self._record(stream, event, backward.loss)
        self._in_backward.clear()

    def _record(self, stream: _Stream, event: events.GeneratorState, loss: float | None) -> None:
        step, is_first = self.state.step, not stream.first_steps
        stream.last_state, stream.is_seeded = event.state, event.seed is not None
        earlier, earlier_loss = stream.first_steps.setdefault(event.state, (step, loss))
        is_new_run = loss is not None and loss == earlier_loss  # so the weights were reset too
        at = Location(self.state.definitions.stack(event.stack), step, self.state.order)
        if not is_first:
            stream.repeats.record((at, earlier) if earlier < step and not is_new_run else None)

    def on_window(self, window: Window) -> None:
        if not self._model_is_random:
            ops = (op for backward in window.passes for op in behind(backward))
            drawing = list(filter(randomness.draws, ops))
            self._loss_is_random |= bool(drawing)
            self._model_is_random = any(op.within(events.Forward) for op in drawing)

    def conclude(self) -> Iterator[RawFinding]:
        for (generator, *_), stream in self._streams.items():
            is_used = self._loss_is_random and generator == events.TORCH_GENERATOR
            is_used &= stream.is_seeded
            repeats = stream.repeats
            is_habit = repeats.pattern >= Pattern.INTERMITTENT or repeats.count == repeats.occasions
            if repeats.example is None or not is_habit or not (stream.is_drawn_from or is_used):
                continue
            at, earlier = repeats.example
            note = f"after this call, step {at.step:,} found it as step {earlier:,} had"
            may_define_data = not (
                stream.is_drawn_from or self._model_is_random or self.state.data.training
            )
            yield RawFinding(
                Severity.NOTE if may_define_data else Severity.WARNING,
                f"{generator} is put back in the same state, so its draws in training repeat",
                at,
                [RawEvidence(at, note)],
                "give this code a generator of its own, or restore the state after it",
                count=repeats.count,
            )
