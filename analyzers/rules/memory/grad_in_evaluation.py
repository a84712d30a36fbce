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
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# A forward that runs before more than this fraction of the backward passes is part of training.
_MAX_BACKWARD_FRACTION = 0.8


@dataclass(eq=False)
class _RepeatedForward:
    """A call site that ran several forwards with gradients enabled and no backward in between."""

    forward: Call[events.Forward]
    loader: Loader | None  # the loader whose batch it was given
    graphs_alive: int = 0  # the most that were alive at once, of those tracked
    graphs_tracked: int = 0
    count: int = 0


class GradInEvaluation(Rule):
    """Evaluation runs with gradients enabled, so it builds autograd graphs that pile up.

    `model.eval()` does not turn autograd off. Without `torch.no_grad()`, each validation batch
    saves its activations for a backward that never comes. Keeping the outputs, or adding up the
    losses, keeps all of those activations alive, so validation needs far more memory than training.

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

    - A forward counts as evaluation only if the model is in eval mode, or if its batch comes from a
      loader that is never used for training.
    - Graphs that are freed at once only waste time, and are reported as a note.
    """

    needs = (Fact.EVALUATION, Fact.BACKWARDS, Fact.GRAPH_LIFETIMES, Fact.EVERY_CALL)
    call_types = (events.Forward,)
    explains = ("memory/graph-retained", "memory/growth", "memory/out-of-memory")

    def prepare(self) -> None:
        # A call site is identified by its stack id.
        self._repeated: dict[int, _RepeatedForward] = {}
        self._training_sites: set[int] = set()  # those whose output a backward may have used
        self._sites_since_backward: set[int] = set()
        self._backwards_after: Counter[int] = Counter()  # how many backwards each site preceded
        self._last_forward: Call[events.Forward] | None = None

    def on_call(self, call: Call[Any]) -> None:
        if call.event.grad_enabled:
            self._last_forward = call
            self._sites_since_backward.add(call.event.stack)

    def on_backward(self, backward: BackwardPass) -> None:
        if (last := self._last_forward) is not None:
            self._training_sites.add(last.event.stack)
            # If the model is still in eval mode, all those graphs may have been built for this
            # backward, as when computing saliency maps.
            if not last.event.training:
                self._training_sites |= self._sites_since_backward
        self._backwards_after.update(self._sites_since_backward)
        self._sites_since_backward = set()

    def on_window(self, window: Window) -> None:
        if self._repeated:
            for forward, use in forward_outputs.output_uses(window).items():
                if use is OutputUse.TRAINS:
                    self._training_sites.add(forward.event.stack)

    def on_graphs_alive(self, count: events.GraphsAlive, at: Location) -> None:
        if not count.across_steps and self._last_forward is not None and count.marked:
            repeated = self._repeated.setdefault(
                count.stack, _RepeatedForward(self._last_forward, self.state.data.last_loader)
            )
            repeated.graphs_alive = max(repeated.graphs_alive, count.alive)
            repeated.graphs_tracked = count.marked
            repeated.count += 1

    def conclude(self) -> Iterator[RawFinding]:
        for site, repeated in self._repeated.items():
            if self._is_evaluation(site, repeated):
                yield self._describe(repeated)

    def _is_evaluation(self, site: int, repeated: _RepeatedForward) -> bool:
        # With a single backward in the run, having preceded it says nothing.
        backwards = max(2, self.state.backward_passes)
        runs_in_most_steps = self._backwards_after[site] > _MAX_BACKWARD_FRACTION * backwards
        if runs_in_most_steps or site in self._training_sites:
            return False
        in_eval_mode = not repeated.forward.event.training
        reads_held_out_data = repeated.loader is not None and not repeated.loader.trains
        return in_eval_mode or (reads_held_out_data and bool(self._training_sites))

    def _describe(self, repeated: _RepeatedForward) -> RawFinding:
        state, forward, last = self.state, repeated.forward, self._last_forward
        name = state.module_name(forward.event.module)
        piles_up = repeated.graphs_alive == repeated.graphs_tracked
        outcome = "no backward used it"
        if piles_up:
            outcome = f"those of the {repeated.graphs_alive} batches before were still alive"
        evidence = [
            RawEvidence(
                forward, f"{name} was evaluated outside torch.no_grad(), and built a graph"
            ),
            RawEvidence(forward, outcome),
        ]
        finding = RawFinding(
            Severity.WARNING if piles_up else Severity.NOTE,
            f"{name} is evaluated without no_grad, so it builds graphs that "
            + ("pile up" if piles_up else "nothing uses"),
            forward,
            evidence,
            "evaluate under torch.no_grad() or torch.inference_mode()",
            count=repeated.count,
        )
        ran_last = last is not None and last.event.stack == forward.event.stack
        if piles_up and ran_last and _messages.exhausted_device(state):
            _messages.mark_fatal(state, finding)
        return finding
