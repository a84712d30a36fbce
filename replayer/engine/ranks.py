"""Finds the process behind each rank, and replays one in chunks.

Chunks let a caller stop early, or follow two processes side by side.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from ...traces.errors import TracerecError
from ...traces.format.block import Timed
from ...traces.format.reader import Stream
from ...traces.records import definitions, events
from ...traces.sources.trace import Trace
from ...traces.summary import why_empty
from ..state.calls import TRAINING_CALLS
from ..state.definitions import DefinitionTable
from ..state.training_state import State, rank_from_environment
from . import reorder_async
from .observer import Observer
from .recording import Recording, infer_status_from_shell
from .replay import Replay
from .run import Run

# The number of events that `play` applies between two pauses, if it has a `tap`.
_CHUNK_SIZE = 256

# The events that make `State.trains` true.
_SIGNS_OF_TRAINING = {*get_args(events.CallEvent), events.SamplerPass} - {events.LoadWeights}


@dataclass(frozen=True, eq=False)
class RankProcess:
    """A process that trained.

    A rank has several if the job was restarted, or if the command ran several jobs.
    """

    rank: int
    world_size: int
    recording: Recording
    stream: Stream
    started: int
    first_event_time: int

    def new_state(self, table: DefinitionTable | None = None) -> State:
        """Return the state before the first event. Pass `table` if it has been read already."""
        state = State(table or DefinitionTable(self.stream.definitions()))
        if (ending := self.recording.endings.get(self.stream.number)) is not None:
            state.ending = replace(ending, open_calls=[], other_threads=[])
        return state

    def play(
        self,
        state: State,
        observer: Observer,
        tap: Callable[[Iterable[Timed]], Iterable[Timed]] | None = None,
    ) -> Iterator[None]:
        """Replay the process, yielding after each chunk of events.

        With `tap`, no step is folded, and each chunk passes through it for the caller to see.
        """
        replay = Replay(state, observer)
        for block in reorder_async.blocks_in_order(self.stream):
            if tap is None:
                replay.fold(block)
                yield
                continue
            for start in range(0, len(block), _CHUNK_SIZE):
                replay.advance(tap(block[start : start + _CHUNK_SIZE]))
                yield
        replay.finish()
        infer_status_from_shell(state.ending, self.recording)


class RankProcesses:
    """All of a trace's processes that trained, ordered by rank and then by start time."""

    def __init__(self, trace: Trace) -> None:
        self._run = run = Run(trace)
        run.refuse_other_runs()
        found = (
            identify(recording, stream, DefinitionTable(stream.definitions()))
            for recording in run.recordings
            for stream in recording.streams
        )
        self.all = sorted(filter(None, found), key=lambda process: (process.rank, process.started))
        if not self.all:
            if missing := self._damage():
                raise TracerecError(
                    f"no training is left intact in {trace.files[0]} ({missing[0]}); copy it again"
                )
            reason = why_empty(run.recordings[0].end)
            raise TracerecError(f"nothing was recorded in {trace.files[0]}: {reason}")
        self.ranks = sorted({process.rank for process in self.all})
        self.world_size = max(process.world_size for process in self.all)

    def of(self, rank: int | None) -> list[RankProcess]:
        """Return the processes of a rank, by default of the lowest."""
        rank = self.ranks[0] if rank is None else rank
        if rank not in self.ranks:
            first, last = self.ranks[0], self.ranks[-1]
            held = f"only rank {first}" if first == last else f"ranks from {first} to {last}"
            raise TracerecError(
                f"the trace has no rank {rank}; it holds {held}. Choose one of those, or pass "
                "the other hosts' traces too"
            )
        return [process for process in self.all if process.rank == rank]

    def missing_data(self) -> list[str]:
        """Describe what is missing from the parts of the trace that have been read so far."""
        missing = self._damage()
        if (absent := self.world_size - len(self.ranks)) > 0:
            missing.append(
                f"{absent} of {self.world_size} ranks recorded nothing here; "
                "if they ran on other hosts, pass those traces too"
            )
        return list(dict.fromkeys(missing))

    def _damage(self) -> list[str]:
        names = {process.stream: f"rank {process.rank}" for process in self.all}
        streams = (stream for recording in self._run.recordings for stream in recording.streams)
        lost = [
            f"{names.get(s, 'a process')}: {problem}" for s in streams for problem in s.missing_data
        ]
        return self._run.missing_data() + lost


def identify(recording: Recording, stream: Stream, table: DefinitionTable) -> RankProcess | None:
    """Return the rank that a process trained as, or None if it did not train.

    A job may have a thousand ranks, so this reads no more of a stream than it must: until the
    process has joined its group and begun to train or, if it uses no group, until its first step
    has ended.
    """
    rank, world_size = rank_from_environment(table)
    uses_group = bool(table.all(definitions.ProcessGroup))
    first_event_time, trains, has_joined, is_worker = 0, False, False, False
    for time, event in stream.events():
        first_event_time = first_event_time or time
        trains |= type(event) in _SIGNS_OF_TRAINING
        if isinstance(event, events.Rank):
            (rank, world_size), has_joined = event, True
        elif isinstance(event, events.Worker):
            is_worker = True
        trains_in_group = has_joined and type(event) in TRAINING_CALLS
        step_ended = isinstance(event, events.StepEnd)
        if trains_in_group or (step_ended and (has_joined or not uses_group)):
            break
    if is_worker or not trains:
        return None
    started = table.process.started if table.process else 0
    return RankProcess(rank or 0, world_size or 1, recording, stream, started, first_event_time)
