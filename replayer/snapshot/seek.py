"""Replays a rank as far as one step."""

from collections.abc import Callable
from typing import TypeVar

from ...traces.errors import TracerecError
from ..engine.observer import Broadcast, Observer
from ..engine.ranks import RankProcess
from ..state.training_state import State
from .builder import SnapshotBuilder
from .types import Snapshot

_Observer = TypeVar("_Observer", bound=Observer)


def seek(
    processes: list[RankProcess], step: int | None, watch: Callable[[State], _Observer]
) -> tuple[Snapshot, _Observer]:
    """Replay a rank to the end of `step`, and return the snapshot and the observer from `watch`.

    Of the rank's processes, this uses the last that reached the step. With no step, it replays the
    last process to its end.
    """
    furthest = 0
    for process in reversed(processes):
        state = process.new_state()
        builder, observer = SnapshotBuilder(state, process.rank, step), watch(state)
        for _ in process.play(state, Broadcast([builder, observer])):
            if step is not None and state.step > step:
                break
        if builder.snapshot is not None:
            return builder.snapshot, observer
        if step in (None, state.step):
            return builder.build(state.step, finished=False), observer
        if step is not None and 0 <= step < state.step:
            raise TracerecError(
                f"step {step} of rank {process.rank} lies in a part of the trace that is missing; "
                "`tracerec replay` without --step shows the steps that are intact"
            )
        furthest = max(furthest, state.step)
    raise TracerecError(
        f"rank {processes[0].rank} has no step {step}; choose one from 0 to {furthest}"
    )
