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
    """A timeline that these ranks share. `ending` is None if only one step was asked for."""

    ranks: tuple[int, ...]
    timeline: Timeline
    ending: str | None


@dataclass(frozen=True)
class TimelineView:
    """Everything that one `tracerec replay` command shows.

    If `narrowed` is true, the snapshot holds only the parameters that the user named.
    """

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
    """Return the timelines of all ranks or, given any option, one rank's timeline and state."""
    processes = RankProcesses(trace)
    if rank is None and step is None and parameter is None:
        timelines = _merged([_timeline_of(process, locator) for process in processes.all])
        return TimelineView(timelines, None, False, locator, processes.missing_data(), [])

    states: dict[TimelineBuilder, State] = {}

    def watch(state: State) -> TimelineBuilder:
        builder = TimelineBuilder(state, CallLabels(state, locator), step)
        states[builder] = state
        return builder

    chosen = processes.of(rank)
    snapshot, builder = seek(chosen, step, watch)
    ending = states[builder].ending.describe() if step is None else None
    timelines = [RankTimeline((snapshot.rank,), builder.close(), ending)]
    if parameter is not None:
        snapshot = replace(snapshot, parameters=_named(snapshot, parameter))
        timelines = [] if step is None else timelines
    caveats = []
    if len(chosen) > 1:
        which = "the last" if step is None else f"the last that reached step {step}"
        caveats.append(f"{len(chosen)} processes ran as rank {snapshot.rank}; this is {which}")
    return TimelineView(
        timelines, snapshot, parameter is not None, locator, processes.missing_data(), caveats
    )


def _timeline_of(process: RankProcess, locator: Locator) -> RankTimeline:
    state = process.new_state()
    builder = TimelineBuilder(state, CallLabels(state, locator))
    for _ in process.play(state, builder):
        pass
    return RankTimeline((process.rank,), builder.close(), state.ending.describe())


def _merged(timelines: list[RankTimeline]) -> list[RankTimeline]:
    """Merge the ranks whose timelines are equal. A rank that ran twice appears twice."""
    merged: list[RankTimeline] = []
    for timeline in timelines:
        for number, other in enumerate(merged):
            did_the_same = replace(other, ranks=timeline.ranks) == timeline
            if did_the_same and timeline.ranks[0] not in other.ranks:
                merged[number] = replace(other, ranks=other.ranks + timeline.ranks)
                break
        else:
            merged.append(timeline)
    return merged


def _named(snapshot: Snapshot, name: str) -> tuple[ParameterState, ...]:
    """Return the parameters with this name or, failing that, with this name in their path."""
    parameters = snapshot.parameters
    found = [p for p in parameters if p.name == name]
    found = found or [p for p in parameters if f".{name}." in f".{p.name}."]
    # The user may include the prefix of a wrapper such as DDP, as the job spells it.
    found = found or [p for p in parameters if "." in p.name and name.endswith(f".{p.name}")]
    if found:
        return tuple(found)
    problem = f"rank {snapshot.rank} has no parameter {name!r} at step {snapshot.step}"
    nearest = difflib.get_close_matches(name, [p.name for p in parameters], n=1, cutoff=0)
    if not nearest:
        raise TracerecError(f"{problem}, nor any other; leave out --parameter")
    raise TracerecError(f"{problem}; the nearest name is {nearest[0]!r}")
