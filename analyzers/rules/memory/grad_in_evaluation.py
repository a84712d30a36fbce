from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....replayer.opgraph import forward_outputs
from ....replayer.opgraph.forward_outputs import OutputUse
from ....replayer.state.calls import Call, Location
from ....replayer.state.dataloaders import Loader
from ....replayer.state.op_window import BackwardPass, Window
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# A line that runs before more than this share of the backward passes is part of training.
_SHARE_OF_PASSES = 0.8


@dataclass(eq=False)
class _Line:
    forward: Call[events.Forward]
    loader: Loader | None
    alive: int = 0
    marked: int = 0
    count: int = 0


class GradInEvaluation(Rule):
    """Forwards that no backward follows build graphs, and those pile up.

    `model.eval()` does not turn autograd off. Without `torch.no_grad()`, each validation batch
    saves its activations, and keeping the outputs or adding up the losses keeps them all.
    Validation then needs far more memory than training.

    ## Example

    ```python
    model.eval()
    scores = [model(x) for x, _ in validation_loader]
    ```

    Use instead:

    ```python
    model.eval()
    with torch.no_grad():
        scores = [model(x) for x, _ in validation_loader]
    ```

    ## Limits

    The model must be in eval mode or be reading a loader that never trains. Graphs that are freed
    at once only waste time, and get a note.
    """

    probes = ("lifetimes", "backward", "modules")
    call_types = (events.Forward,)
    reads_gradients = False
    needs_every_call = True
    explains = ("memory/graph-retained", "memory/growth", "memory/out-of-memory")

    def prepare(self) -> None:
        self._lines: dict[int, _Line] = {}
        self._used: set[int] = set()  # the lines whose forward came last before a backward
        self._unused: set[int] = set()  # since the last backward
        self._preceding: Counter[int] = Counter()  # the backward passes that each line ran before
        self._last: Call[events.Forward] | None = None

    def why_not_applicable(self) -> str | None:
        return None if self.state.counts[events.Forward] else "no forward ran"

    def on_call(self, call: Call[Any]) -> None:
        if isinstance(call.event, events.Forward) and call.event.grad_enabled:
            self._last = call
            self._unused.add(call.event.stack)

    def on_backward(self, backward: BackwardPass) -> None:
        last = self._last
        if last is not None:
            self._used.add(last.event.stack)
            # With the model still in eval mode, this may be the backward that they were built for.
            self._used |= self._unused if not last.event.training else set()
        self._preceding.update(self._unused)
        self._unused = set()

    def on_window(self, window: Window) -> None:
        if self._lines:
            fates = forward_outputs.output_uses(window).items()
            self._used.update(call.event.stack for call, fate in fates if fate is OutputUse.TRAINS)

    def on_graphs_alive(self, count: events.GraphsAlive, at: Location) -> None:
        if not count.across_steps and self._last is not None and count.marked:
            line = self._lines.setdefault(
                count.stack, _Line(self._last, self.state.data.last_loader)
            )
            line.alive, line.marked = max(line.alive, count.alive), count.marked
            line.count += 1

    def conclude(self) -> Iterator[RawFinding]:
        for stack, line in self._lines.items():
            if self._preceding[stack] > _SHARE_OF_PASSES * max(2, self.state.backward_passes):
                continue
            is_held_out = line.loader is not None and not line.loader.trains
            if stack not in self._used and (
                not line.forward.event.training or (is_held_out and self._used)
            ):
                yield self._describe(line)

    def _describe(self, line: _Line) -> RawFinding:
        state, forward = self.state, line.forward
        name, piles_up = state.module_name(forward.event.module), line.alive == line.marked
        fate = (
            f"those of the {line.alive} batches before were still alive"
            if piles_up
            else "no backward used it"
        )
        clues = [
            RawEvidence(
                forward, f"{name} was evaluated outside torch.no_grad(), and built a graph"
            ),
            RawEvidence(forward, fate),
        ]
        diagnosis = RawFinding(
            Severity.WARNING if piles_up else Severity.NOTE,
            f"{name} is evaluated without no_grad, so it builds graphs that "
            + ("pile up" if piles_up else "nothing uses"),
            forward,
            clues,
            "evaluate under torch.no_grad() or torch.inference_mode()",
            count=line.count,
        )
        is_last = self._last is not None and self._last.event.stack == forward.event.stack
        if piles_up and is_last and _messages.exhausted(state):
            _messages.mark_fatal(state, diagnosis)
        return diagnosis
