"""A whole run: its recordings, and its processes, each of which is replayed alone."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ...traces.errors import TracerecError
from ...traces.format.frames import SUPERVISOR_STREAM
from ...traces.format.reader import Stream
from ...traces.records import definitions, events
from ...traces.sources.trace import Trace
from ..state.calls import Location
from ..state.collectives import Collectives
from ..state.dataloaders import DataLoaders
from ..state.definitions import DefinitionTable
from ..state.exit_status import Ending
from ..state.memory import Memory
from ..state.replicas import Replicas
from ..state.training_state import State
from .observer import Observer
from .replay import Replay

# A shell reports a command that died of signal N as this plus N.
_SHELL_SIGNAL_BASE = 128
_MAX_SIGNALS = 64
_RANKS_LISTED = 8
_Observer = TypeVar("_Observer", bound=Observer)
_LOADS = (events.LoadWeights, events.LoadOptimizerState)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")

# A rise in memory counts towards a death if it came within so many microseconds of it.
_LAST_MOMENTS = 3_000_000


@dataclass(eq=False)
class Recording:
    """What one supervisor saw. `signals` were sent to the job from outside."""

    header: definitions.Recording | None = None
    end: events.RecordingEnd | None = None
    signals: list[int] = field(default_factory=list)
    silence: events.Silence | None = None  # the last
    silences: list[int] = field(default_factory=list)  # the times of all
    endings: dict[int, Ending] = field(default_factory=dict)
    streams: list[Stream] = field(default_factory=list)

    def for_stream(self, stream: Stream) -> "Recording":
        """A copy with only what that stream's replay needs."""
        ending = self.endings.get(stream.number)
        return replace(self, endings={stream.number: ending} if ending else {}, streams=[])


@dataclass(eq=False)
class Process:
    """What is left of a process once it has been replayed. It has a `rank` only if it trained."""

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
    memory: Memory
    collectives: Collectives
    replicas: Replicas
    loads: dict[type, tuple[int, Location]]  # of weights and of optimizer state: how many, the last
    has_gaps: bool

    def variable(self, name: str) -> str | None:
        return dict(self.definition.environment).get(name) if self.definition else None

    def observed(self, *probes: str) -> bool:
        """Whether these probes were on from start to end."""
        return not self.has_gaps and set(self.probes).issuperset(probes)

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        if self.data.worker is not None:
            owner = f" of rank {rank}" if (rank := self.variable("RANK")) else ""
            return f"worker {self.data.worker.id}{owner}"
        return f"process {self.definition.pid}" if self.definition else "a process"


class Run:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.processes: list[Process] = []
        self._losses = list(trace.missing_data)
        recordings: dict[int, Recording] = {}
        for stream in trace.streams:
            recording = recordings.setdefault(stream.recording, Recording())
            if stream.number == SUPERVISOR_STREAM:
                _read_supervisor(stream, recording)
                self._losses += [f"the supervisor's record: {loss}" for loss in stream.missing_data]
            else:
                recording.streams.append(stream)
        self.recordings = list(recordings.values())

    def streams(self) -> list[tuple[Recording, Stream]]:
        """One for each process."""
        return [
            (recording, stream)
            for recording in self.recordings
            for stream in sorted(recording.streams, key=lambda stream: stream.number)
        ]

    def replay(self, watch: Callable[[State], Observer]) -> Iterator[tuple[Process, State]]:
        """Replay each process before the observer that `watch` gives for it."""
        for recording, stream in self.streams():
            process, state = replay_process(recording, stream, watch)
            self.add(process)
            yield process, state

    def add(self, process: Process) -> None:
        self.processes.append(process)
        self._losses += [f"{process.name}: {loss}" for loss in process.stream.missing_data]

    @staticmethod
    def replay_again(process: Process, watch: Callable[[State], _Observer]) -> _Observer:
        """Replay one process again, for the evidence that its summary has no room for."""
        state = State(DefinitionTable(process.stream.definitions()))
        Replay(state, observer := watch(state)).run(process.stream.events())
        return observer

    def attempts(self) -> list[dict[int, Process]]:
        """The ranks that ran together. A restart, or a second job in one script, is another."""
        found: dict[tuple[object, ...], dict[int, Process]] = defaultdict(dict)
        met: Counter[tuple[object, ...]] = Counter()
        apart = bool(self.caveats())
        for process in sorted(
            self.processes, key=lambda p: p.definition.started if p.definition else 0
        ):
            if process.rank is not None and process.collectives.generation:
                restart = process.variable("TORCHELASTIC_RESTART_COUNT")
                key = (process.recording if apart else None, restart, process.world_size)
                met[(*key, process.rank)] += 1
                found[(*key, met[(*key, process.rank)])][process.rank] = process
        return [dict(sorted(ranks.items())) for ranks in found.values()]

    def refuse_other_runs(self) -> None:
        """Raises if the recordings are plainly of different runs."""
        run_ids = {r.header.run_id for r in self.recordings if r.header and r.header.run_id}
        jobs = {p.variable(name) for p in self.processes for name in _JOB_VARIABLES} - {None}
        is_several = len(self.recordings) > 1
        for kind, names in (("run ids", run_ids), ("scheduler jobs", () if run_ids else jobs)):
            if is_several and len(names) > 1:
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
        """Everything that is missing. Final once every process has been replayed."""
        losses = list(self._losses)
        for recording in self.recordings:
            if recording.header is None and recording.end is None:
                losses.append("a supervisor's record is missing")
            elif recording.end and (lost := recording.end.streams - len(recording.streams)) > 0:
                losses.append(
                    f"the records of {lost} of {recording.end.streams} processes are lost"
                )
        ranks = set(self.ranks)
        world_size = max((p.world_size for p in self.processes if p.rank is not None), default=0)
        if (count := world_size - len(ranks)) > 0:
            first = [
                r for r in range(min(world_size, len(ranks) + _RANKS_LISTED)) if r not in ranks
            ]
            listed = ", ".join(map(str, first)) + (", ..." if count > len(first) else "")
            losses.append(
                f"{count} of {world_size} ranks recorded nothing here ({listed}); "
                "if they ran on other hosts, pass those traces too"
            )
        return list(dict.fromkeys(losses))

    def caveats(self) -> list[str]:
        """Reasons to think that the recordings are not of one run."""
        owners: dict[tuple[int, str | None], Recording] = {}
        for process in self.processes:
            if process.rank is not None:
                key = (process.rank, process.variable("TORCHELASTIC_RESTART_COUNT"))
                if owners.setdefault(key, process.recording) is not process.recording:
                    return [f"several recordings hold rank {key[0]}: they may be separate runs"]
        return []


def replay_process(
    recording: Recording, stream: Stream, watch: Callable[[State], Observer]
) -> tuple[Process, State]:
    state = State(DefinitionTable(stream.definitions()))
    state.ending = recording.endings.get(stream.number) or state.ending
    Replay(state, watch(state)).run(stream.events())
    take_status_from_shell(state.ending, recording)
    since, until = state.time_of_last_call, state.ending.ended_at or math.inf
    state.ending.stalled = any(since < time <= until for time in recording.silences)
    return _summarize(state, recording, stream), state


def _read_supervisor(stream: Stream, recording: Recording) -> None:
    recording.header = DefinitionTable(stream.definitions()).recording
    limit, kills, is_new_kill = None, 0, False
    recent: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
    for time, event in stream.events():
        if isinstance(event, events.Resident):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.last_resident = event.resident
            recent[event.stream].append((time, event.resident))
            _forget_before(time - _LAST_MOMENTS, recent[event.stream])
            ending.peak_resident = max(ending.peak_resident, event.resident)
        elif isinstance(event, events.ProcessEnd):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.status, ending.ended_at = event.status, ending.ended_at or time
            ending.memory_limit, ending.kernel_killed = limit, ending.kernel_killed or is_new_kill
            is_new_kill = False
            if sizes := recent.pop(event.stream, None):
                _forget_before(time - _LAST_MOMENTS, sizes)
                ending.last_rise = sizes[-1][1] - sizes[0][1]
        elif isinstance(event, events.MemoryLimit):
            limit = event
        elif isinstance(event, events.OutOfMemoryKills):
            kills, is_new_kill = event.kills, event.kills > kills
        elif isinstance(event, events.Silence):
            recording.silence = event
            recording.silences.append(time)
        elif isinstance(event, events.Signal) and event.number not in recording.signals:
            recording.signals.append(event.number)
        elif isinstance(event, events.RecordingEnd):
            recording.end = event


def _forget_before(time: int, sizes: deque[tuple[int, int]]) -> None:
    """The last size from before then stays, since it still held."""
    while len(sizes) > 1 and sizes[1][0] <= time:
        sizes.popleft()


def take_status_from_shell(ending: Ending, recording: Recording) -> None:
    """A shell does not report its children's ends, but passes the last one's on as its own."""
    if not ending.vanished or recording.end is None:
        return
    status = recording.end.status
    if 0 < status - _SHELL_SIGNAL_BASE <= _MAX_SIGNALS:
        ending.status = _SHELL_SIGNAL_BASE - status
    elif status <= 0:
        ending.status = status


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
        memory=state.memory,
        collectives=state.collectives,
        replicas=state.replicas,
        loads={k: (state.counts[k], state.last[k]) for k in _LOADS if k in state.last},
        has_gaps=state.gaps > 0,
    )
