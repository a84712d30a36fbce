from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.state.calls import Location
from ....traces.records import events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# Less than this, on the host, seldom decides whether a job fits.
_WASTEFUL_ON_HOST = 256 << 20


class DeadWeight(Rule):
    """A checkpoint stays in memory after it was loaded, and is never touched again.

    `load_state_dict` copies. The dictionary from `torch.load` lives on for as long as its variable
    does, often for the whole run, and often on the GPU that it was saved from. A job that trained
    well then runs out of memory when it resumes.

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

    Only what `torch.load` returned is followed, from 16 MiB, for eight steps. Under 256 MiB on the
    host it is a note. If weights are loaded again later, it may be a snapshot to go back to.
    """

    probes = ("checkpoints", "modules", "windows")
    reads_gradients = False
    needs_whole_run = True

    def why_not_applicable(self) -> str | None:
        return None if self.state.data.resumptions else "no checkpoint was loaded"

    def prepare(self) -> None:
        self._found: list[tuple[events.UnusedCheckpoint, Location, Location]] = []

    def on_unused_checkpoint(self, unused: events.UnusedCheckpoint, at: Location) -> None:
        if (load := self.state.last.get(events.LoadWeights)) is not None:
            self._found.append((unused, at, load))

    def conclude(self) -> Iterator[RawFinding]:
        for unused, at, load in self._found:
            if load is self.state.last.get(events.LoadWeights):
                kind, size = (
                    _messages.NAMES.get(unused.device, "memory"),
                    formatting.size(unused.size),
                )
                at = Location(at.stack, load.step, 0)
                clues = [
                    RawEvidence(at, "torch.load read the checkpoint"),
                    RawEvidence(load, "load_state_dict copied from it"),
                    RawEvidence(
                        at, f"{unused.steps} steps later {size} of it were alive, and unread"
                    ),
                ]
                is_small = unused.device == "cpu" and unused.size < _WASTEFUL_ON_HOST
                yield RawFinding(
                    Severity.NOTE if is_small else Severity.WARNING,
                    f"a loaded checkpoint keeps {size} of {kind} that nothing uses",
                    at,
                    clues,
                    "del the checkpoint once it is loaded, and pass map_location='cpu'",
                )
