"""What the rules about time share: when a loss of time counts, and how it is worded."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ....replayer.state.timing import Phase, Place
from ....replayer.step_times import RankTimes, Split, split_steps
from ...engine.findings import Severity
from ...engine.rule import RunRule

MIN_STEPS = 24

# Shared machines are noisy, so less than this is never reported: in a step, and in the whole run.
_MIN_SECONDS_PER_STEP, _MIN_SECONDS = 0.005, 2.0

# Nobody minds losing less, whatever share of a short run that is.
_MIN_SECONDS_FOR_WARNING = 60.0

HOST_TIME = "the trace has only the host's times, and a device works on while the host waits"


def counts(per_step: float, process: Process) -> bool:
    """Return whether losing this many seconds in a typical step is worth a finding."""
    return (
        per_step >= _MIN_SECONDS_PER_STEP and per_step * process.timing.kept.steps >= _MIN_SECONDS
    )


def severity(per_step: float, process: Process, is_large_and_steady: bool) -> Severity:
    is_long = per_step * process.timing.kept.steps >= _MIN_SECONDS_FOR_WARNING
    is_proved = is_large_and_steady and is_long and not process.uses_device
    return Severity.WARNING if is_proved else Severity.NOTE


def clock_of(process: Process) -> str:
    return ", by the host's clock" if process.uses_device else ""


def describe(place: Place) -> str:
    if place.phase is Phase.OTHER:
        return "the job's own code after this call"
    return "data loading" if place.phase is Phase.DATA else f"the {place.phase.value}"


def locate(place: Place | None, step: int) -> Location:
    return Location(place.stack if place else (), step, 0)


def timed(rule: RunRule, processes: Sequence[Process]) -> Iterator[RankTimes]:
    """Yield the times of those of some ranks that ran long enough to be judged."""
    for times in split_steps(processes):
        if times.process.observed(*rule.probes) and len(times.samples) >= MIN_STEPS:
            yield times


def parts(times: RankTimes, count: int) -> list[list[Split]]:
    """Cut a rank's sampled steps into equal parts, in order."""
    ends = [len(times.samples) * number // count for number in range(count + 1)]
    return [times.samples[start:end] for start, end in pairwise(ends)]


def why_too_short(processes: Sequence[Process]) -> str | None:
    """Return why no loss of time could have been reported of any of these."""
    timings = [process.timing for process in processes]
    if any(t.kept.steps >= MIN_STEPS and t.kept.total >= _MIN_SECONDS * 1e6 for t in timings):
        return None
    return f"it needs {MIN_STEPS} steps outside op windows, and {_MIN_SECONDS:g} seconds of them"
