"""Replays a rank as far as one step."""

from collections.abc import Callable
from typing import TypeVar

from ...traces.errors import TracerecError
from ..engine.observer import Broadcast, Observer
from ..engine.ranks import RankProcess
from ..state.training_state import State
from .builder import Snapshots
from .types import Snapshot

_Observer = TypeVar("_Observer", bound=Observer)


def seek(
    trainers: list[RankProcess], step: int | None, watch: Callable[[State], _Observer]
) -> tuple[Snapshot, _Observer]:
    """In the last of a rank's processes that reached the step. With no step, at its end."""
    furthest = 0
    for trainer in reversed(trainers):
        state = trainer.new_state()
        snapshots, observer = Snapshots(state, trainer.rank, step), watch(state)
        for _ in trainer.play(state, Broadcast([snapshots, observer])):
            if step is not None and state.step > step:
                break
        if snapshots.taken is not None:
            return snapshots.taken, observer
        if step in (None, state.step):
            return snapshots.take(state.step, finished=False), observer
        if step is not None and 0 <= step < state.step:
            raise TracerecError(
                f"step {step} of rank {trainer.rank} lies in a part of the trace that is missing; "
                "`tracerec replay` without --step shows the steps that are intact"
            )
        furthest = max(furthest, state.step)
    raise TracerecError(
        f"rank {trainers[0].rank} has no step {step}; choose one from 0 to {furthest}"
    )
