"""Finds a job that spends most of its steps waiting for batches."""

from collections import Counter
from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.timing import Phase, Place
from ....replayer.step_times import RankTimes
from ...engine.facts import Fact
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _loss

# The share of the sampled steps' time. Workers deliver in bursts, which a median would miss.
_SHARE, _WARNING_SHARE = 0.5, 0.9

# The share must hold in each of this many parts of the run, and so cannot come from one stall.
_PARTS = 3


class SlowLoader(RunRule):
    """The job spends more than half of its time waiting for its DataLoader.

    The model stands idle meanwhile. It is a warning at nine tenths of the time, and a minute in
    all.

    ## Example

    ```python
    loader = DataLoader(images_to_decode, batch_size=256)
    ```

    Use instead:

    ```python
    loader = DataLoader(images_to_decode, batch_size=256, num_workers=8, persistent_workers=True)
    ```

    ## Limits

    - Only the time inside a DataLoader's `iter` and `next` counts.
    - Times are the host's. A device may be busy while the host waits, so there it is a note.
    """

    needs = (Fact.LOADERS, Fact.UPDATES)

    def why_not_applicable(self) -> str | None:
        if not (readers := self._readers()):
            return "no DataLoader fed the training"
        return _loss.why_too_short(readers)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for process in self._readers():
            for times in _loss.timed(self, [process]):
                if finding := _describe(times):
                    yield process, finding

    def _readers(self) -> list[Process]:
        return [process for process in self.run.processes if process.data.training is not None]


def _describe(times: RankTimes) -> RawFinding | None:
    process, samples = times.process, times.samples
    parts = _loss.parts(times, _PARTS)
    sums = [(sum(s.of(Phase.DATA) for s in p), sum(s.duration for s in p)) for p in parts]
    share = min(waited / total if total else 0 for waited, total in sums)
    waited, total = (sum(each) / len(samples) for each in zip(*sums, strict=True))
    by_place = sum((each.places for each in samples), Counter[Place]())
    place = next((p for p, _ in by_place.most_common() if p.phase is Phase.DATA), None)
    if share < _SHARE or not _loss.counts(waited, process) or place is None:
        return None
    at, time = _loss.locate(place, samples[0].step), formatting.seconds
    here = f"{time(by_place[place] / len(samples))} of it here"
    evidence = [RawEvidence(at, f"a step takes {time(total)} on average, and {here}")]
    fix = "raise num_workers, or decode and transform the records once, ahead of training"
    for loader in process.data.loaders.values():
        calls = [loader.first_read, *(epoch.began for epoch in loader.first_passes)]
        if loader.definition and any(call and call.stack == place.stack for call in calls):
            workers = formatting.plural(loader.definition.workers, "worker")
            evidence.insert(0, RawEvidence(loader.built, f"the loader has {workers}"))
            if loader.definition.workers and loader.passes > 1:
                fix = (
                    f"set persistent_workers=True if the wait is at each epoch's start; else {fix}"
                )
            break
    return RawFinding(
        _loss.severity(waited, process, share >= _WARNING_SHARE),
        f"{waited / total:.0%} of the time goes to waiting for batches{_loss.clock_of(process)}",
        at,
        evidence,
        fix,
    )
