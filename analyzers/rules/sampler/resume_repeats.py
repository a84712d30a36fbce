from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Resumption, Save
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

_MIN_BATCHES = 2

# A loader that looks ahead has taken its second batch when the first is trained on.
_LAST_POSITION_OF_A_START = 2


class ResumeRepeats(RunRule):
    """After loading a checkpoint, training reads again what it had just consumed.

    A checkpoint from the middle of an epoch restores the weights but not the loader. With the same
    seed, the new pass starts with the same batches. A job that is preempted often trains on the
    start of its data many times, and may never reach the end.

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

    The run that saved and the run that resumed must be analyzed together, and use `torch.save` and
    `torch.load` on a file of the same name.
    """

    probes = ("loaders", "indices", "checkpoints")

    def why_not_applicable(self) -> str | None:
        resumed = any(
            r.has_weights and r.then for p in self.run.processes for r in p.data.resumptions
        )
        return None if resumed else "no training went on from a checkpoint"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        saves = [(p, file, save) for p in self.run.processes for file, save in p.data.saves]
        for process in self.run.processes:
            for resumption in process.data.resumptions:
                earlier = [
                    (saver, save)
                    for saver, file, save in saves
                    if (saver.rank, file) == (process.rank, resumption.file)
                    and save.time <= resumption.time
                ]
                if earlier and resumption.has_weights:
                    saver, save = max(reversed(earlier), key=lambda pair: pair[1].time)
                    if diagnosis := _judge(saver, save, resumption):
                        yield process, diagnosis


def _judge(saver: Process, save: Save, resumption: Resumption) -> RawFinding | None:
    if resumption.then is None or save.taken < _MIN_BATCHES:
        return None
    loader, again = resumption.then
    before = save.during.indices
    was_last = before is not None and before.done and save.taken >= before.batches
    length = loader.samplers[0][0].length if loader.samplers else None
    starts = (again.first_trained or 0) <= min(_LAST_POSITION_OF_A_START, save.taken)
    if (
        was_last
        or save.taken == length
        or not starts
        or not again.repeats(save.during, _MIN_BATCHES)
    ):
        return None
    batches = formatting.plural(save.taken, "batch", "batches")
    clues = [
        RawEvidence(save.at, f"the checkpoint was saved {batches} into an epoch", saver),
        RawEvidence(resumption.at, "it was loaded"),
        RawEvidence(again.began, "training began that epoch again, in the same order"),
    ]
    message = f"after resuming, training repeats the {batches} that the checkpoint had already seen"
    fix = "save the loader's position with the checkpoint, and skip that far on resuming"
    return RawFinding(Severity.WARNING, message, again.began, clues, fix)
