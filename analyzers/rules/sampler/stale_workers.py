"""Finds changes to a dataset that its persistent workers never see."""

from typing import Any

from ....replayer.state.calls import Call
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class StaleWorkers(Rule):
    """The job changes its dataset between epochs, but persistent workers keep their old copies.

    A worker gets its copy of the dataset when it starts. With `persistent_workers=True` that is
    once, so a later `set_epoch`, a new image size or a switch of augmentation has no effect.

    ## Example

    ```python
    loader = DataLoader(dataset, num_workers=4, persistent_workers=True)
    dataset.epoch = epoch
    ```

    Use instead:

    ```python
    loader = DataLoader(dataset, num_workers=4)
    dataset.epoch = epoch
    ```

    ## Limits

    - Only numbers, flags and strings are compared, up to four attributes deep, and only those that
      the dataset's or a transform's own methods read when they fetch.
    """

    needs = (Fact.LOADERS, Fact.WORKERS)
    call_types = (events.LoaderPass,)
    event_types = (events.WorkersReused,)

    def prepare(self) -> None:
        self._reuse: events.WorkersReused | None = None

    def why_not_applicable(self) -> str | None:
        return None if self._reuse else "no loader kept its workers for a second epoch"

    def on_event(self, event: Any) -> None:
        self._reuse = event

    def on_call(self, call: Call[Any]) -> None:
        if not (self._reuse and self._reuse.stale and self._reuse.loader == call.event.loader):
            return
        loader, name = self.state.data.loader(call.event.loader), self._reuse.stale
        at = loader.built if loader.built.stack else call
        evidence = [
            RawEvidence(
                loader.first_passes[0].began, "the workers got their copies of the dataset"
            ),
            RawEvidence(call, f"they were used again, though {name} had changed"),
        ]
        message = f"the loader's persistent workers never see the change to {name}"
        fix = "drop persistent_workers, or keep the value in shared memory"
        self.report(at.stack, RawFinding(Severity.WARNING, message, at, evidence, fix))
