"""A whole run: its recordings, and its processes, which are replayed one at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...traces.errors import TracerecError
from ...traces.format.block import Block
from ...traces.format.frames import SUPERVISOR_STREAM
from ...traces.format.reader import Position, Stream
from ...traces.records import definitions
from ...traces.sources.trace import Trace
from ..state.checkpoints import Checkpoints, Resumption, Save
from ..state.collectives import Collectives
from ..state.dataloaders import DataLoaders
from ..state.definitions import DefinitionTable
from ..state.exit_status import Ending
from ..state.memory import Memory
from ..state.replicas import Replicas
from ..state.timing import Timing
from ..state.training_state import State
from . import attempts
from .observer import Broadcast, Observer
from .recording import Recording, SupervisorReader, infer_status_from_shell
from .reorder_async import Reorderer, blocks_in_order
from .replay import Replay

_MAX_RANKS_LISTED = 8
_Observer = TypeVar("_Observer", bound=Observer)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


class EventId(NamedTuple):
    """An event of a stream. `order` is its number there, or 0 if that is not known."""

    recording: int
    stream: int
    order: int


@dataclass(eq=False)
class Process:
    """The summary of a replayed process, small enough to keep for every rank.

    `rank` is None if the process did not train.
    """

    recording: Recording
    definition: definitions.Process | None
    rank: int | None
    world_size: int
    steps: int
    ending: Ending
    libraries: dict[str, str]
    probes: list[str]
    probes_off: dict[str, str]
    windows: int
    stream: Stream
    data: DataLoaders
    checkpoints: Checkpoints
    memory: Memory
    collectives: Collectives
    replicas: Replicas
    timing: Timing
    non_finite_step: int | None
    uses_device: bool
    has_gaps: bool

    def variable(self, name: str) -> str | None:
        """Return a recorded environment variable of the process."""
        return dict(self.definition.environment).get(name) if self.definition else None

    def event_id(self, order: int) -> EventId:
        return EventId(self.stream.recording, self.stream.number, order)

    def observed(self, *probes: str) -> bool:
        """Whether these probes were on from start to end."""
        return not self.has_gaps and set(self.probes).issuperset(probes)

    def as_member(self) -> attempts.Member:
        started = self.definition.started if self.definition else 0
        return attempts.Member(self.rank or 0, started, self.ending.ended_at or math.inf)

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        if self.data.worker is not None:
            owner = f" of rank {rank}" if (rank := self.variable("RANK")) else ""
            return f"worker {self.data.worker.id}{owner}"
        return f"process {self.definition.pid}" if self.definition else "a process"


class Run:
    """The recordings in a trace, and the processes that have been replayed so far."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.processes: list[Process] = []
        self.recordings: list[Recording] = []
        self._by_id: dict[int, Recording] = {}
        self._supervisors: dict[Stream, SupervisorReader] = {}
        self._streams_seen = 0
        self.update()

    def update(self) -> None:
        """Take in the streams that the trace has gained, and what their supervisors have added."""
        new, self._streams_seen = self.trace.streams[self._streams_seen :], len(self.trace.streams)
        for stream in new:
            if (recording := self._by_id.get(stream.recording)) is None:
                recording = self._by_id[stream.recording] = Recording()
                self.recordings.append(recording)
            if stream.number == SUPERVISOR_STREAM:
                self._supervisors[stream] = SupervisorReader(stream, recording)
            else:
                recording.streams.append(stream)
        for reader in self._supervisors.values():
            reader.advance()

    def streams(self) -> list[tuple[Recording, Stream]]:
        """Return the stream of each process, with the recording that it belongs to."""
        return [
            (recording, stream)
            for recording in self.recordings
            for stream in sorted(recording.streams, key=lambda stream: stream.number)
        ]

    def replay(self, watch: Callable[[State], Observer]) -> Iterator[tuple[Process, State]]:
        """Replay each process in turn, with the observer that `watch` builds from its state."""
        for recording, stream in self.streams():
            replay = ProcessReplay(recording, stream, watch)
            self.processes.append(replay.finish())
            yield self.processes[-1], replay.state

    @staticmethod
    def replay_again(process: Process, watch: Callable[[State], _Observer]) -> _Observer:
        """Replay a process again, to collect evidence that its summary has no room for."""
        state = State(DefinitionTable(process.stream.definitions()))
        replay = Replay(state, Broadcast([observer := watch(state)]))
        for block in blocks_in_order(process.stream):
            replay.fold(block)
        replay.finish()
        return observer

    def attempts(self) -> list[dict[int, Process]]:
        """Group the processes by the ranks that ran together, each group keyed by rank.

        A restart, or a second job in one script, makes another group.
        """
        jobs: dict[tuple[object, int], list[Process]] = defaultdict(list)
        may_be_separate_runs = bool(self.caveats())
        for process in self.processes:
            if process.rank is not None and process.collectives.has_joined:
                recording = process.recording if may_be_separate_runs else None
                jobs[recording, process.world_size].append(process)
        found = [
            [processes[index] for index in indices]
            for processes in jobs.values()
            for indices in attempts.match([process.as_member() for process in processes])
        ]
        return [{p.rank or 0: p for p in sorted(each, key=Process.as_member)} for each in found]

    def groups(self) -> list[list[Process]]:
        """Return every process that trained, each with those that it ran together with."""
        alone = (p for p in self.processes if p.rank is not None and not p.collectives.has_joined)
        return [*(list(ranks.values()) for ranks in self.attempts()), *([p] for p in alone)]

    def refuse_other_runs(self) -> None:
        """Raise `TracerecError` if the recordings clearly belong to different runs."""
        run_ids = {r.header.run_id for r in self.recordings if r.header and r.header.run_id}
        jobs = {p.variable(name) for p in self.processes for name in _JOB_VARIABLES} - {None}
        has_several_recordings = len(self.recordings) > 1
        for kind, names in (("run ids", run_ids), ("scheduler jobs", () if run_ids else jobs)):
            if has_several_recordings and len(names) > 1:
                raise TracerecError(
                    f"these traces are of different runs, with the {kind} "
                    f"{', '.join(sorted(map(str, names)))}; analyze each run's files apart"
                )

    @property
    def ranks(self) -> list[int]:
        return sorted({process.rank for process in self.processes if process.rank is not None})

    @property
    def steps(self) -> int:
        return max((process.steps for process in self.processes), default=0)

    def missing_data(self) -> list[str]:
        """Describe everything that is missing. This is complete once all processes are replayed."""
        missing = list(self.trace.missing_data)
        for stream in self._supervisors:
            stream.check_end()
            missing += [f"the supervisor's record: {problem}" for problem in stream.missing_data]
        for process in self.processes:
            missing += [f"{process.name}: {problem}" for problem in process.stream.missing_data]
        for recording in self.recordings:
            if recording.header is None and recording.end is None:
                missing.append("a supervisor's record is missing")
            elif recording.end and (lost := recording.end.streams - len(recording.streams)) > 0:
                missing.append(
                    f"the records of {lost} of {recording.end.streams} processes are lost"
                )
        ranks = set(self.ranks)
        world_size = max((p.world_size for p in self.processes if p.rank is not None), default=0)
        if (count := world_size - len(ranks)) > 0:
            first = [
                r for r in range(min(world_size, len(ranks) + _MAX_RANKS_LISTED)) if r not in ranks
            ]
            listed = ", ".join(map(str, first)) + (", ..." if count > len(first) else "")
            missing.append(
                f"{count} of {world_size} ranks recorded nothing here ({listed}); "
                "if they ran on other hosts, pass those traces too"
            )
        return list(dict.fromkeys(missing))

    def caveats(self) -> list[str]:
        """Return any reason to suspect that the recordings belong to different runs."""
        owners: dict[tuple[int, str | None], Process] = {}
        for process in self.processes:
            if process.rank is not None:
                key = (process.rank, process.variable("TORCHELASTIC_RESTART_COUNT"))
                if _may_be_of_separate_runs(owners.setdefault(key, process), process):
                    return [f"several recordings hold rank {key[0]}: they may be separate runs"]
        return []


def origin_of(resumption: Resumption, savers: Iterable[Process]) -> tuple[Process, Save] | None:
    """Return the save that a resumption read: the last before it to a file of the same name."""
    earlier = [
        (saver, save)
        for saver in savers
        for save in saver.checkpoints.saves
        if save.file == resumption.file and save.time <= resumption.time
    ]
    return max(reversed(earlier), key=lambda pair: pair[1].time, default=None)


def _may_be_of_separate_runs(one: Process, other: Process) -> bool:
    """Return whether two processes with the same rank are not explained by a restart.

    A restart may move a rank to another host, whose recording was running all along.
    """
    if one.recording is other.recording:
        return False
    first, second = sorted((one, other), key=Process.as_member)
    ended, header = first.ending.ended_at, second.recording.header
    if ended is None or header is None or first.world_size == 1:
        return True
    return not header.started < ended <= second.as_member().started


class ProcessReplay:
    """Replays one process, as far as its stream has been written."""

    def __init__(
        self, recording: Recording, stream: Stream, watch: Callable[[State], Observer]
    ) -> None:
        self._recording, self._stream = recording, stream
        self._definitions, self._events = Position(), Position()
        self._reorderer = Reorderer(stream.kinds_read)
        self.state = state = State(DefinitionTable(stream.definitions(self._definitions)))
        state.ending = recording.endings.setdefault(stream.number, state.ending)
        self._replay = Replay(state, watch(state))

    def advance(self) -> None:
        if new := list(self._stream.definitions(self._definitions)):
            self.state.definitions.extend(new)
            self.state.parameters.find_engine()
        for block in self._stream.blocks(self._events):
            self._replay.fold(self._reorderer.add(block))

    def finish(self) -> Process:
        """Replay the rest, and return the process's summary."""
        self.advance()
        self._stream.check_end()
        self._replay.fold(self._reorderer.add(Block.of(()), is_last=True))
        self._replay.finish()
        state, recording = self.state, self._recording
        infer_status_from_shell(state.ending, recording)
        since, until = state.time_of_last_call, state.ending.ended_at or math.inf
        state.ending.last_call_time, state.ending.quiet = since, until - since
        state.ending.stalled = any(since < time <= until for time in recording.silences)
        return _summarize(state, recording, self._stream)


def _summarize(state: State, recording: Recording, stream: Stream) -> Process:
    return Process(
        recording,
        state.definitions.process,
        rank=(state.rank or 0) if state.trains else None,
        world_size=state.world_size or 1,
        steps=state.step,
        ending=state.ending,
        libraries=state.definitions.libraries,
        probes=[probe for probe in state.definitions.probes if probe not in state.probes_off],
        probes_off=state.probes_off,
        windows=state.windows,
        stream=stream,
        data=state.data,
        checkpoints=state.checkpoints,
        memory=state.memory,
        collectives=state.collectives,
        replicas=state.replicas,
        timing=state.timing,
        non_finite_step=state.non_finite_step,
        uses_device=any(
            parameter.device not in ("cpu", "meta")
            for parameter in state.definitions.all(definitions.Parameter)
        ),
        has_gaps=state.gaps > 0,
    )
