import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer import formatting
from ....replayer.state.calls import Call
from ....replayer.state.memory import CUDA, HOST
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

_Shapes = tuple[tuple[int, ...], ...]

# The first steps allocate optimizer state and warm caches up.
_FIRST_STEP = 2

# A spike's input is this many times the usual, and it raises the peak by this share and this much.
_LARGER_INPUT = 2
_SHARE_OF_PEAK = 0.25
_LEAST_RISE = 64 << 20


@dataclass(eq=False)
class _Outlier:
    forward: Call[events.Forward]
    shapes: _Shapes
    usual: _Shapes
    before: dict[str, int]
    after: dict[str, int] = field(default_factory=dict)
    stays_large: bool = False


class Spike(Rule):
    """One step's peak is far above the rest, because of the shape of its batch.

    Padding to the longest sample lets a single one decide the size of a batch, and attention
    squares that. The job must be sized for the one step, or dies when it comes.

    ## Example

    ```python
    tokens = pad_sequence(texts, batch_first=True)
    ```

    Use instead:

    ```python
    tokens = pad_sequence([text[:longest] for text in texts], batch_first=True)
    ```

    ## Limits

    The input must be at least twice any before it, and the following steps must go back to smaller
    ones, so a curriculum is left alone. A peak of 64 MiB or less above the last is ignored.
    """

    probes = ("memory", "modules")
    reads_gradients = False
    explains = ("memory/out-of-memory",)

    def prepare(self) -> None:
        self._largest: dict[int, _Shapes] = {}  # by stack
        self._outliers: list[_Outlier] = []

    def on_input(self, shapes: events.InputShapes) -> None:
        forward = self.state.calls.innermost
        if forward is None or not isinstance(forward.event, events.Forward):
            return
        stack, size = forward.event.stack, _elements(shapes.shapes)
        usual = self._largest.get(stack)
        for outlier in self._outliers[-1:]:
            is_next = (
                outlier.forward.event.stack == stack and forward.step == outlier.forward.step + 1
            )
            outlier.stays_large |= is_next and _LARGER_INPUT * size > _elements(outlier.shapes)
        if usual and forward.step >= _FIRST_STEP and size >= _LARGER_INPUT * _elements(usual):
            self._outliers.append(
                _Outlier(forward, shapes.shapes, usual, dict(self.state.memory.peaks))
            )
        if usual is None or size > _elements(usual):
            self._largest[stack] = shapes.shapes

    def on_memory(self) -> None:
        for outlier in self._outliers[-1:]:
            if self.state.step <= outlier.forward.step + 1:
                outlier.after = dict(self.state.memory.peaks)

    def conclude(self) -> Iterator[RawFinding]:
        state = self.state
        for outlier in self._outliers[-1:]:
            fatal = _messages.exhausted(state) if state.step == outlier.forward.step else None
            for device in (CUDA, HOST):
                before, after = outlier.before.get(device, 0), outlier.after.get(device, 0)
                is_far = before and after - before >= max(_LEAST_RISE, _SHARE_OF_PEAK * before)
                if fatal == device:
                    yield _messages.mark_fatal(state, _describe(outlier, device))
                elif is_far and not outlier.stays_large and not fatal:
                    yield _describe(outlier, device)


def _elements(shapes: _Shapes) -> int:
    return sum(map(math.prod, shapes))


def _describe(outlier: _Outlier, device: str) -> RawFinding:
    shape, usual = (list(max(shapes, key=math.prod)) for shapes in (outlier.shapes, outlier.usual))
    clues = [
        RawEvidence(outlier.forward, f"the input was {shape}, where the largest so far was {usual}")
    ]
    before, after = outlier.before.get(device, 0), outlier.after.get(device, 0)
    if after > before:
        rise = f"the peak rose from {formatting.size(before)} to {formatting.size(after)}"
        clues.append(RawEvidence(outlier.forward, rise))
    message = f"one batch of shape {shape} sets the peak of {_messages.NAMES[device]}"
    fix = "truncate or split the longest samples, or batch by a budget of tokens"
    return RawFinding(Severity.WARNING, message, outlier.forward, clues, fix)
