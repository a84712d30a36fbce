from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process, origin_of
from ....replayer.state.checkpoints import Resumption, Save
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

# Repeating a single batch does no harm, and it could come first again by chance.
_MIN_BATCHES = 2

# An epoch starts from its beginning if training begins by this batch. It is not 1, because a loader
# that prefetches has already taken its second batch when the first is trained on.
_MAX_START_POSITION = 2


class ResumeRepeats(RunRule):
    """After resuming from a checkpoint, training repeats batches that it has already seen.

    A checkpoint from the middle of an epoch restores the weights, but not the loader's position.
    With the same seed, the resumed epoch starts with the same batches. A job that is preempted
    often trains many times on the start of its data, and may never reach the end.

    ## Example

    ```python
    step = load_checkpoint(model, optimizer)
    for batch in loader:
        ...
    ```

    Use instead:

    ```python
    step = load_checkpoint(model, optimizer)
    for batch in itertools.islice(loader, step % len(loader), None):
        ...
    ```

    ## Limits

    - The run that saved and the run that resumed must be analyzed together: pass both traces.
    - Both must use `torch.save` and `torch.load`, on a file of the same name.
    """

    needs = (Fact.CHECKPOINTS, Fact.INDICES)

    def why_not_applicable(self) -> str | None:
        resumptions = (
            each for process in self.run.processes for each in process.checkpoints.resumptions
        )
        if not any(each.has_weights and each.then for each in resumptions):
            return "no DataLoader went on from a checkpoint"
        return None if any(self._pairs()) else "the run that saved the checkpoint is not here"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for saver, save, process, resumption in self._pairs():
            if finding := _check_resumption(saver, save, resumption):
                yield process, finding

    def _pairs(self) -> Iterator[tuple[Process, Save, Process, Resumption]]:
        """Yield each resumption after the save that it read, both with their processes."""
        for process in self.run.processes:
            for resumption in process.checkpoints.resumptions:
                peers = [each for each in self.run.processes if each.rank == process.rank]
                if resumption.has_weights and (origin := origin_of(resumption, peers)):
                    yield *origin, process, resumption


def _check_resumption(saver: Process, save: Save, resumption: Resumption) -> RawFinding | None:
    """Return a finding if training restarted the epoch during which the checkpoint was saved."""
    if resumption.then is None or save.during is None or save.taken < _MIN_BATCHES:
        return None
    loader, epoch = resumption.then
    indices = save.during.indices
    had_drawn_all = indices is not None and indices.done and save.taken >= indices.batches
    length = loader.samplers[0][0].length if loader.samplers else None
    if had_drawn_all or save.taken == length:
        return None  # it was saved at the end of an epoch, so starting a new one is right
    starts_over = (epoch.first_trained or 0) <= _MAX_START_POSITION
    if not starts_over or not epoch.repeats(save.during, _MIN_BATCHES):
        return None
    batches = formatting.plural(save.taken, "batch", "batches")
    evidence = [
        RawEvidence(save.at, f"the checkpoint was saved {batches} into an epoch", saver),
        RawEvidence(resumption.at, "it was loaded"),
        RawEvidence(epoch.began, "training began that epoch again, in the same order"),
    ]
    message = f"after resuming, training repeats the {batches} that the checkpoint had already seen"
    fix = "save the loader's position with the checkpoint, and skip that far on resuming"
    return RawFinding(Severity.WARNING, message, epoch.began, evidence, fix)
