"""Replays one rank again, for how far it had got in its loop at some of its collectives."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....replayer.engine.observer import Observer
from ....replayer.foldable import is_within
from ....replayer.state.calls import TRAINING_CALLS, Call
from ....replayer.state.collectives import GroupKey
from ....replayer.state.definitions import Stack
from ....replayer.state.training_state import State
from ....traces.records import events

_MAX_SKIPS = 256
_MAX_EPOCHS = 4096


class Skip(NamedTuple):
    """An iteration in which no backward ran, and the last call that it did make."""

    iteration: int
    last_call: Call[Any]


class EpochEnd(NamedTuple):
    """The last `next` of a pass over a loader, and the step in which the pass ended."""

    batch: Call[events.Batch]
    step: int
    is_exhausted: bool


@dataclass(eq=False)
class Progress:
    """How far a rank had got in its training loop when it issued a collective.

    For a rank that never issued it, `call` is None and the rest describes the end of its trace.
    `previous` is the outermost call before the collective's, and `backward` the last such pass.
    """

    call: Call[events.Collective] | None
    previous: Call[Any] | None = None
    backward: Call[events.Backward] | None = None
    epoch: int | None = None  # the passes begun over the training loader, if there is one
    is_loader_exhausted: bool = False
    epoch_ends: list[EpochEnd] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)  # the first
    skip_count: int = 0

    @property
    def is_training(self) -> bool:
        """Whether the collective is part of a step, and not of logging or validation."""
        enclosing = [self.call.enclosing(kind) for kind in TRAINING_CALLS] if self.call else []
        return any(call and getattr(call.event, "grad_enabled", True) for call in enclosing)


class _Loop:
    """The iterations that begin at one line: with a batch or, for lack of a loader, a forward."""

    def __init__(self) -> None:
        self.iterations = self.skip_count = 0
        self.awaits_backward = False
        self.skips: list[Skip] = []
        self.epoch_ends: list[EpochEnd] = []
        self.batch: Call[events.Batch] | None = None  # the latest of a pass that has not ended

    def end_iteration(self, last_call: Call[Any] | None) -> None:
        if self.awaits_backward and last_call is not None:
            self.skip_count += 1
            if len(self.skips) < _MAX_SKIPS:
                self.skips.append(Skip(self.iterations, last_call))
        self.awaits_backward = False

    def end_epoch(self, step: int, is_exhausted: bool) -> None:
        if self.batch is not None and len(self.epoch_ends) < _MAX_EPOCHS:
            self.epoch_ends.append(EpochEnd(self.batch, step, is_exhausted))
        self.batch, self.awaits_backward = None, False


class ProgressCollector(Observer):
    """Records a rank's `Progress` at each of some positions in a group's collectives."""

    event_types = (events.LoaderEnd,)

    def __init__(self, state: State, key: GroupKey, positions: range) -> None:
        self.by_position: dict[int, Progress] = {}
        self._state, self._key, self._positions = state, key, positions
        # A script may build a new loader for each epoch, so these go by the line that built it.
        self._loops: dict[Stack | int, _Loop] = defaultdict(_Loop)
        self._passes: Counter[Stack] = Counter()
        self._forward_loop = self._batch_loop = _Loop()
        self._previous: Call[Any] | None = None
        self._current: Call[Any] | None = None

    def on_call(self, call: Call[Any]) -> None:
        if call.parent is None:
            self._previous, self._current = self._current, call
            self._follow_loop(call)
        elif isinstance(call.event, events.Batch | events.Backward):
            self._follow_loop(call)
        group = self._state.collectives.groups.get(self._key)
        if (
            group
            and group.recent[-1] is call
            and is_within(group.history.count - 1, self._positions)
        ):
            self.by_position[group.history.count - 1] = self.progress(call)

    def _follow_loop(self, call: Call[Any]) -> None:
        event = call.event
        if isinstance(event, events.Backward):
            for loop in self._loops.values():
                loop.awaits_backward = False
        elif isinstance(event, events.LoaderPass):
            built = self._state.data.loader(event.loader).built.stack
            self._loops[built].end_epoch(call.step, is_exhausted=False)
            self._passes[built] += 1
        elif isinstance(event, events.Batch):
            self._batch_loop = self._begin(self._state.data.loader(event.loader).built.stack)
            self._batch_loop.batch = call
        elif isinstance(event, events.Forward) and event.grad_enabled:
            self._forward_loop = self._begin(event.stack)

    def _begin(self, key: Stack | int) -> _Loop:
        loop = self._loops[key]
        loop.end_iteration(self._previous)
        loop.iterations, loop.awaits_backward = loop.iterations + 1, True
        return loop

    def on_event(self, event: Any) -> None:
        self._batch_loop.end_epoch(self._state.step, is_exhausted=True)

    def progress(self, call: Call[events.Collective] | None) -> Progress:
        """Return the rank's progress at the point that the replay has reached."""
        state, loader = self._state, self._state.data.training
        loop = self._loops[loader.built.stack] if loader else self._forward_loop
        progress = Progress(call, self._previous if call else self._current)
        progress.backward = state.last_backward.call if state.last_backward else None
        progress.skips, progress.skip_count = loop.skips[:], loop.skip_count
        if loader is not None and loader.current is not None:
            progress.epoch = self._passes[loader.built.stack]
            progress.is_loader_exhausted = loader.current.ended
            progress.epoch_ends = loop.epoch_ends[:]
        return progress
