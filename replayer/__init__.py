"""Replays a trace's events to rebuild the state of training. Only `__all__` is public."""

from typing import TYPE_CHECKING

from ..traces._lazy import lazily

__all__ = [
    "CollectiveCall",
    "Event",
    "GradientSource",
    "GroupState",
    "LoaderState",
    "MemoryState",
    "ModelState",
    "OptimizerState",
    "ParameterState",
    "Place",
    "Snapshot",
    "graph_module",
    "iter_events",
    "state_at",
]

if TYPE_CHECKING:
    from .api import Event, iter_events, state_at
    from .reexecute.api import graph_module
    from .snapshot.types import (
        CollectiveCall,
        GradientSource,
        GroupState,
        LoaderState,
        MemoryState,
        ModelState,
        OptimizerState,
        ParameterState,
        Place,
        Snapshot,
    )
else:
    __getattr__ = lazily(
        __name__,
        dict.fromkeys(__all__, ".snapshot.types")
        | dict.fromkeys(("Event", "iter_events", "state_at"), ".api")
        | {"graph_module": ".reexecute.api"},
    )
