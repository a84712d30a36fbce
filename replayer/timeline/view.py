"""What `tracerec replay` shows: timelines, and the state at the place that the user chose."""

import difflib
from dataclasses import dataclass, replace

from ...traces.errors import TracerecError
from ...traces.sources.trace import Trace
from ..engine.ranks import RankProcess, RankProcesses
from ..locations import Locator
from ..snapshot.seek import seek
from ..snapshot.types import ParameterState, Snapshot
from ..state.training_state import State
from .builder import TimelineBuilder
from .entries import Timeline
from .labels import CallLabels


@dataclass(frozen=True)
class RankTimeline:
    """What some ranks all did. `ending` is None if only one step was asked for."""

    ranks: tuple[int, ...]
    timeline: Timeline
    ending: str | None


@dataclass(frozen=True)
class TimelineView:
    """If it is `narrowed`, the snapshot holds only the parameters that were named."""

    timelines: list[RankTimeline]
    snapshot: Snapshot | None
    narrowed: bool
    locator: Locator
    missing_data: list[str]
    caveats: list[str]


def build_view(
    trace: Trace,
    locator: Locator,
    rank: int | None = None,
    step: int | None = None,
    parameter: str | None = None,
) -> TimelineView:
    trainers = RankProcesses(trace)
    if rank is None and step is None and parameter is None:
        courses = _merged([_course(trainer, locator) for trainer in trainers.all])
        return TimelineView(courses, None, False, locator, trainers.missing_data(), [])

    states: dict[TimelineBuilder, State] = {}

    def watch(state: State) -> TimelineBuilder:
        builder = TimelineBuilder(state, CallLabels(state, locator), step)
        states[builder] = state
        return builder

    chosen = trainers.of(rank)
    snapshot, builder = seek(chosen, step, watch)
    ending = states[builder].ending.describe() if step is None else None
    courses = [RankTimeline((snapshot.rank,), builder.close(), ending)]
    if parameter is not None:
        snapshot = replace(snapshot, parameters=_named(snapshot, parameter))
        courses = [] if step is None else courses
    doubts = []
    if len(chosen) > 1:
        which = "the last" if step is None else f"the last that reached step {step}"
        doubts.append(f"{len(chosen)} processes ran as rank {snapshot.rank}; this is {which}")
    return TimelineView(
        courses, snapshot, parameter is not None, locator, trainers.missing_data(), doubts
    )


def _course(trainer: RankProcess, locator: Locator) -> RankTimeline:
    state = trainer.new_state()
    builder = TimelineBuilder(state, CallLabels(state, locator))
    for _ in trainer.play(state, builder):
        pass
    return RankTimeline((trainer.rank,), builder.close(), state.ending.describe())


def _merged(courses: list[RankTimeline]) -> list[RankTimeline]:
    """One for all the ranks that did the same. A rank that did it twice appears twice."""
    merged: list[RankTimeline] = []
    for course in courses:
        for number, other in enumerate(merged):
            if replace(other, ranks=course.ranks) == course and course.ranks[0] not in other.ranks:
                merged[number] = replace(other, ranks=other.ranks + course.ranks)
                break
        else:
            merged.append(course)
    return merged


def _named(snapshot: Snapshot, name: str) -> tuple[ParameterState, ...]:
    """Those with this name or, failing that, with it among the parts of theirs."""
    parameters = snapshot.parameters
    found = [p for p in parameters if p.name == name]
    found = found or [p for p in parameters if f".{name}." in f".{p.name}."]
    # As the job spells it, behind the prefix of a wrapper such as DDP.
    found = found or [p for p in parameters if "." in p.name and name.endswith(f".{p.name}")]
    if found:
        return tuple(found)
    problem = f"rank {snapshot.rank} has no parameter {name!r} at step {snapshot.step}"
    nearest = difflib.get_close_matches(name, [p.name for p in parameters], n=1, cutoff=0)
    if not nearest:
        raise TracerecError(f"{problem}, nor any other; leave out --parameter")
    raise TracerecError(f"{problem}; the nearest name is {nearest[0]!r}")
