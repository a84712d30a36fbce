from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# Fewer bytes of host memory seldom decide whether a job fits, and get only a note.
_MIN_HOST_BYTES_FOR_WARNING = 256 << 20


class DeadWeight(Rule):
    """A checkpoint stays in memory after it was loaded, and is never used again.

    `load_state_dict` copies the tensors. The dictionary from `torch.load` stays alive as long as
    its variable does: often for the whole run, and often on the GPU that it was saved from. A job
    that trained without trouble then runs out of memory when it resumes.

    ## Example

    ```python
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    train(model)
    ```

    Use instead:

    ```python
    checkpoint = torch.load(path, map_location="cpu")
    model.load_state_dict(checkpoint["model"])
    del checkpoint
    train(model)
    ```

    ## Limits

    - Only checkpoints of at least 16 MiB that came from `torch.load` are tracked. One counts as
      unused if it is still alive, and was not seen to be read, eight steps later.
    - Less than 256 MiB of host memory is reported as a note.
    - Nothing is reported if weights are loaded again later, since the checkpoint may be kept to
      roll back to.
    """

    needs = (Fact.CHECKPOINTS, Fact.CHECKPOINT_USE, Fact.MODELS)
    is_about_layers = True
    needs_whole_run = True

    def why_not_applicable(self) -> str | None:
        ages = (self.state.step - each.at.step for each in self.state.checkpoints.resumptions)
        is_judged = max(ages, default=0) >= events.STEPS_UNTIL_CHECKPOINT_IS_JUDGED
        return None if is_judged else "the run ended soon after its checkpoint was loaded"

    def prepare(self) -> None:
        # Each with the location of its `torch.load`, and of the last `load_state_dict` before it.
        self._checkpoints: list[tuple[events.UnusedCheckpoint, Location, Location]] = []

    def on_unused_checkpoint(self, unused: events.UnusedCheckpoint, at: Location) -> None:
        if (load := self.state.last.get(events.LoadWeights)) is not None:
            self._checkpoints.append((unused, at, load))

    def conclude(self) -> Iterator[RawFinding]:
        last_load = self.state.last.get(events.LoadWeights)
        for unused, at, load in self._checkpoints:
            if load is last_load:
                yield _describe(self.state, unused, Location(at.stack, load.step, 0), load)


def _describe(
    state: State, unused: events.UnusedCheckpoint, at: Location, load: Location
) -> RawFinding:
    memory, size = _messages.memory_name(state, unused.device), formatting.size(unused.size)
    evidence = [
        RawEvidence(at, "torch.load read the checkpoint"),
        RawEvidence(load, "load_state_dict copied from it"),
        RawEvidence(at, f"{unused.steps} steps later {size} of it were alive, and unread"),
    ]
    is_small = unused.device == "cpu" and unused.size < _MIN_HOST_BYTES_FOR_WARNING
    return RawFinding(
        Severity.NOTE if is_small else Severity.WARNING,
        f"a loaded checkpoint keeps {size} of {memory} that nothing uses",
        at,
        evidence,
        "del the checkpoint once it is loaded, and pass map_location='cpu'",
    )
