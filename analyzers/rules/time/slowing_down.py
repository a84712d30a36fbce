"""Finds steps that take longer and longer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.timing import Phase
from ....replayer.step_times import RankTimes, median
from ...engine.facts import Fact
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _loss

# The run is cut into this many parts, and each must be slower than the last by the first factor. A
# neighbour on the machine, or a new phase of training, makes a single stair.
_PARTS, _RISE = 5, 1.05

# From the first part to the last.
_FACTOR, _WARNING_FACTOR = 1.5, 3.0


class SlowingDown(RunRule):
    """Steps take longer and longer, though they make the same calls.

    Something that the job goes through in every step is growing: a list, a tensor that is
    concatenated to, or a graph that is never cut. The finding names the line whose time grows most.

    It is a warning if steps have become three times as long and a minute was lost, and the time
    grows outside the forward and backward, where longer inputs would explain it.

    ## Example

    ```python
    history.append(loss.item())
    log(sum(history) / len(history))
    ```

    Use instead:

    ```python
    total, count = total + loss.item(), count + 1
    log(total / count)
    ```

    ## Limits

    - A curriculum of ever longer inputs gets a note too.
    - Times are the host's, so on a device the line may be the one that waits for it.
    """

    needs = (Fact.UPDATES,)

    def why_not_applicable(self) -> str | None:
        return _loss.why_too_short(self.run.processes)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for group in self.run.groups():
            for times in _loss.timed(self, group):
                if finding := _describe(times):
                    yield times.process, finding


def _describe(times: RankTimes) -> RawFinding | None:
    parts = [replace(times, samples=part) for part in _loss.parts(times, _PARTS)]
    # A rank that only waits for a slowing peer is not the one to report.
    durations = [part.median() - part.median(Phase.PEERS) for part in parts]
    first, last, process = parts[0], parts[-1], times.process
    lost = sum(durations) / _PARTS - durations[0]
    calls = [median(each.calls for each in part.samples) for part in (first, last)]
    is_rising = all(after >= _RISE * before for before, after in pairwise(durations))
    is_slower = last.median() >= _FACTOR * first.median() and calls[1] <= calls[0]
    if not (is_rising and is_slower and _loss.counts(lost, process)):
        return None
    places = dict.fromkeys(p for each in last.samples for p in each.places if p.stack)
    if (place := max(places, key=lambda p: last.at(p) - first.at(p), default=None)) is None:
        return None
    at, time = _loss.locate(place, parts[1].samples[0].step), formatting.seconds
    is_in_model = place.phase in (Phase.FORWARD, Phase.BACKWARD)
    is_large = durations[-1] >= _WARNING_FACTOR * durations[0] and not is_in_model
    grew = f"grew from {time(first.at(place))} to {time(last.at(place))}"
    return RawFinding(
        _loss.severity(lost, process, is_large),
        f"steps get ever slower, from {time(first.median())} to {time(last.median())}",
        at,
        [RawEvidence(at, f"the time in {_loss.describe(place)} {grew}{_loss.clock_of(process)}")],
        "find what grows there from step to step, and bound it or keep a running total",
    )
