"""Chooses the process and the op window to measure, and says what the result leaves out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...traces.errors import TracerecError
from ...traces.summary import why_empty
from ..engine.run import Process, Run
from ..state.memory import HOST
from .from_window import read_windows
from .lifetimes import Block, Category, Lifetimes, Stage
from .profile import Peak, Profile

_RECORD_AGAIN = "record with `tracerec run --ops 1:3`"
_CUT_SHORT = ("a gap", "the end of the trace", "the op limit")


class Query(NamedTuple):
    """The user's options. `capacity` asks for the largest batch that fits in that many bytes."""

    rank: int | None = None
    batch_size: int | None = None
    capacity: int | None = None
    recorded_batch_size: int | None = None

    @property
    def predicts(self) -> bool:
        return self.batch_size is not None or self.capacity is not None


@dataclass(eq=False)
class Estimate:
    """The answer to a query.

    `peak` is at the batch size that was asked for. Any entry in `caveats` makes it a lower bound.
    """

    query: Query
    process: Process
    profile: Profile
    peak: Peak
    largest_batch: int | None
    caveats: list[str]


def estimate_peak(run: Run, query: Query) -> Estimate:
    """Return the peak memory of one rank of a run that has been replayed."""
    process = _choose_process(run, query.rank)
    profiles = (Profile(w, query.recorded_batch_size) for w in read_windows(process.stream))
    profile = max((p for p in profiles if p.window.operations), key=_preference, default=None)
    profile = profile or Profile(_model_state(process))
    if query.predicts and profile.scaling is None:
        has_ops = bool(profile.window.operations)
        cause = "no input of a forward is in the op window" if has_ops else "it has no op window"
        raise TracerecError(f"cannot predict from this trace: {cause}; {_RECORD_AGAIN}")
    return Estimate(
        query,
        process,
        profile,
        profile.peak(query.batch_size),
        None if query.capacity is None else profile.largest_batch(query.capacity),
        list(_caveats(profile.window, process)),
    )


def _choose_process(run: Run, rank: int | None) -> Process:
    if not run.ranks:
        why = why_empty(run.recordings[0].end if run.recordings else None)
        raise TracerecError(f"the trace holds no training: {why}")
    if rank is not None and rank not in run.ranks:
        held = f"{run.ranks[0]} to {run.ranks[-1]}" if len(run.ranks) > 1 else f"{run.ranks[0]}"
        raise TracerecError(f"the trace has no rank {rank}; choose from those it has: {held}")
    # After a restart, several processes have had the rank.
    wanted = run.ranks[0] if rank is None else rank
    holders = (process for process in run.processes if process.rank == wanted)
    return max(holders, key=lambda process: (process.windows > 0, process.steps))


def _preference(profile: Profile) -> tuple[bool, int]:
    """Return a sort key that prefers a full window with a backward, and then a higher peak."""
    window = profile.window
    return (window.full and (window.has_backward or window.failed), profile.recorded_peak)


def _model_state(process: Process) -> Lifetimes:
    """Return the model's own state, as added up after the first step, for a run with no window."""
    found = Lifetimes(full=False, stages=[Stage(0, 0, "")])
    uses = process.memory.uses.values()
    if use := min(uses, key=lambda use: use.device == HOST, default=None):
        sizes = {
            Category.PARAMETERS: use.parameters,
            Category.GRADIENTS: use.gradients,
            Category.OPTIMIZER_STATE: use.optimizer_state,
        }
        found.blocks = [Block(None, size, use.device, (), kind) for kind, size in sizes.items()]
    return found


def _caveats(window: Lifetimes, process: Process) -> Iterator[str]:
    """Yield each reason why the real peak may be higher than this window's."""
    if not window.operations:
        yield f"with no op window, only the model's own state is known; {_RECORD_AGAIN}"
        return
    if not window.full:
        yield f"a default window sees neither backward nor idle tensors; {_RECORD_AGAIN}"
    elif not window.has_inventory:
        yield "tensors that no op in the window touched were not recorded"
    has_only_first_step = window.stages[0].step == 0 and window.updates == 1
    if window.failed:
        yield "an op failed, and what it and later ops would have allocated is missing"
    elif window.closed_by in _CUT_SHORT or (window.has_backward and not window.updates):
        yield f"the window closed early, at {window.closed_by}"
    elif window.full and not window.has_backward and process.steps:
        yield f"the window held no backward when it closed, at {window.closed_by}"
    elif window.full and has_only_first_step and _adds_state(window):
        yield f"later steps hold the optimizer's state throughout, unlike step 0; {_RECORD_AGAIN}"
    if window.has_wrappers:
        yield "sparse tensors and wrappers such as DTensor hide their storage, and are not counted"
    if window.compiled:
        yield "what compiled code allocates is not recorded"


def _adds_state(window: Lifetimes) -> bool:
    """Whether the optimizer allocated its state inside the window."""
    return any(b.from_op and b.category is Category.OPTIMIZER_STATE for b in window.blocks)
