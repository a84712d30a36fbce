import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

_Shapes = tuple[tuple[int, ...], ...]

# Earlier steps allocate optimizer state and warm up caches, which also raises the peak.
_WARM_UP_STEPS = 2

# An outlier has this many times the elements of the largest input before it.
_MIN_INPUT_RATIO = 2

# An outlier is a spike if it raises the peak by both this fraction and this many bytes.
_MIN_RISE_FRACTION = 0.25
_MIN_RISE_BYTES = 64 << 20


@dataclass(eq=False)
class _Outlier:
    """A forward whose input was far larger than any that its call site had been given before."""

    forward: Call[events.Forward]
    shapes: _Shapes
    previous_largest: _Shapes
    # The process's peak memory by device, before the forward and after its step.
    peaks_before: dict[str, int]
    peaks_after: dict[str, int] = field(default_factory=dict)
    stays_large: bool = False  # the next step's input was about as large

    def peaks(self, device: str) -> tuple[int, int]:
        return self.peaks_before.get(device, 0), self.peaks_after.get(device, 0)


class Spike(Rule):
    """One step needs far more memory than the others, because its batch is much larger.

    When a batch is padded to its longest sample, a single long sample decides the size of the whole
    batch, and attention grows with the square of that length. The job must then be sized for that
    one step, or it runs out of memory when the step comes.

    ## Example

    ```python
    tokens = pad_sequence(texts, batch_first=True)
    ```

    Use instead:

    ```python
    tokens = pad_sequence([text[:longest] for text in texts], batch_first=True)
    ```

    ## Limits

    - The input must be at least twice as large as any before it, and the next step must go back to
      a smaller one, so a curriculum of growing lengths is not reported.
    - Unless the job ran out of memory, the peak must rise by at least 25% and 64 MiB.
    - Only the last such batch in each process is examined.
    """

    needs = (Fact.FORWARDS, Fact.MEMORY)
    min_updates = _WARM_UP_STEPS + 1
    explains = ("memory/out-of-memory",)

    def prepare(self) -> None:
        self._largest_input: dict[int, _Shapes] = {}  # by the forward's stack id
        self._outlier: _Outlier | None = None  # the latest

    def on_input(self, shapes: events.InputShapes) -> None:
        forward = self.state.calls.innermost
        if forward is None or not isinstance(forward.event, events.Forward):
            return
        stack, size = forward.event.stack, _elements(shapes.shapes)
        if (outlier := self._outlier) is not None and outlier.forward.event.stack == stack:
            is_next_step = forward.step == outlier.forward.step + 1
            if is_next_step and _MIN_INPUT_RATIO * size > _elements(outlier.shapes):
                outlier.stays_large = True
        largest = self._largest_input.get(stack)
        is_warm = forward.step >= _WARM_UP_STEPS
        if largest and is_warm and size >= _MIN_INPUT_RATIO * _elements(largest):
            self._outlier = _Outlier(forward, shapes.shapes, largest, dict(self.state.memory.peaks))
        if largest is None or size > _elements(largest):
            self._largest_input[stack] = shapes.shapes

    def on_memory(self) -> None:
        if self._outlier is not None and self.state.step <= self._outlier.forward.step + 1:
            self._outlier.peaks_after = dict(self.state.memory.peaks)

    def conclude(self) -> Iterator[RawFinding]:
        state, outlier = self.state, self._outlier
        if outlier is None:
            return
        if state.step == outlier.forward.step and (device := _messages.exhausted_device(state)):
            yield _messages.mark_fatal(state, _describe(state, outlier, device))
        elif not outlier.stays_large:
            for device in self.state.memory.device_types:
                before, after = outlier.peaks(device)
                if before and after - before >= max(_MIN_RISE_BYTES, _MIN_RISE_FRACTION * before):
                    yield _describe(state, outlier, device)


def _elements(shapes: _Shapes) -> int:
    return sum(map(math.prod, shapes))


def _describe(state: State, outlier: _Outlier, device: str) -> RawFinding:
    shape = list(max(outlier.shapes, key=math.prod))
    previous = list(max(outlier.previous_largest, key=math.prod))
    note = f"the input was {shape}, where the largest so far was {previous}"
    evidence = [RawEvidence(outlier.forward, note)]
    before, after = outlier.peaks(device)
    if after > before:
        rise = f"the peak rose from {formatting.size(before)} to {formatting.size(after)}"
        evidence.append(RawEvidence(outlier.forward, rise))
    message = f"one batch of shape {shape} sets the peak of {_messages.memory_name(state, device)}"
    fix = "truncate or split the longest samples, or batch by a budget of tokens"
    return RawFinding(Severity.WARNING, message, outlier.forward, evidence, fix)
