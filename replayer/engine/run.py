"""A whole run: its recordings, and its processes, which are replayed one at a time."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ...traces.errors import TracerecError
from ...traces.format.frames import SUPERVISOR_STREAM
from ...traces.format.reader import Stream
from ...traces.records import definitions, events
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
from .replay import Replay

# A shell reports a command that died of signal N as this plus N.
_SHELL_SIGNAL_BASE = 128
_MAX_SIGNAL_NUMBER = 64
_MAX_RANKS_LISTED = 8
_Observer = TypeVar("_Observer", bound=Observer)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")

# A rise in memory may explain a death only if it came in the last three seconds.
_LAST_RISE_MICROSECONDS = 3_000_000


@dataclass(eq=False)
class Recording:
    """What one supervisor, that is one `tracerec run`, saw of its processes.

    `signals` were sent to the job from outside. `endings` are keyed by stream number.
    """

    header: definitions.Recording | None = None
    end: events.RecordingEnd | None = None
    signals: list[int] = field(default_factory=list)
    silence: events.Silence | None = None  # the latest period in which no process made progress
    silences: list[int] = field(default_factory=list)  # the times of all such periods
    endings: dict[int, Ending] = field(default_factory=dict)
    streams: list[Stream] = field(default_factory=list)

    def for_stream(self, stream: Stream) -> "Recording":
        """Return a copy with only what that stream's replay needs."""
        ending = self.endings.get(stream.number)
        return replace(self, endings={stream.number: ending} if ending else {}, streams=[])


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
        self._trace = trace
        self.processes: list[Process] = []
        self._missing_data = list(trace.missing_data)
        recordings: dict[int, Recording] = {}
        for stream in trace.streams:
            recording = recordings.setdefault(stream.recording, Recording())
            if stream.number == SUPERVISOR_STREAM:
                _read_supervisor(stream, recording)
                self._missing_data += [
                    f"the supervisor's record: {problem}" for problem in stream.missing_data
                ]
            else:
                recording.streams.append(stream)
        self.recordings = list(recordings.values())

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
            process, state = replay_process(recording, stream, watch)
            self.add(process)
            yield process, state

    def add(self, process: Process) -> None:
        """Add a process that has been replayed, here or in a worker."""
        self.processes.append(process)
        self._missing_data += [
            f"{process.name}: {problem}" for problem in process.stream.missing_data
        ]

    @staticmethod
    def replay_again(process: Process, watch: Callable[[State], _Observer]) -> _Observer:
        """Replay a process again, to collect evidence that its summary has no room for."""
        state = State(DefinitionTable(process.stream.definitions()))
        Replay(state, Broadcast([observer := watch(state)])).run(process.stream.events())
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
        missing = list(self._missing_data)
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


def replay_process(
    recording: Recording, stream: Stream, watch: Callable[[State], Observer]
) -> tuple[Process, State]:
    """Replay one process to its end, and return its summary and its final state."""
    state = State(DefinitionTable(stream.definitions()))
    state.ending = recording.endings.get(stream.number) or state.ending
    Replay(state, watch(state)).run(stream.events())
    infer_status_from_shell(state.ending, recording)
    since, until = state.time_of_last_call, state.ending.ended_at or math.inf
    state.ending.last_call_time, state.ending.quiet = since, until - since
    state.ending.stalled = any(since < time <= until for time in recording.silences)
    return _summarize(state, recording, stream), state


def _read_supervisor(stream: Stream, recording: Recording) -> None:
    """Fill in a recording from its supervisor's stream."""
    recording.header = DefinitionTable(stream.definitions()).recording
    limit, kills, is_new_kill = None, 0, False
    recent: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
    for time, event in stream.events():
        if isinstance(event, events.Resident):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.last_resident = event.resident
            recent[event.stream].append((time, event.resident))
            _drop_before(time - _LAST_RISE_MICROSECONDS, recent[event.stream])
            ending.peak_resident = max(ending.peak_resident, event.resident)
        elif isinstance(event, events.ProcessEnd):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.status, ending.ended_at = event.status, ending.ended_at or time
            ending.memory_limit, ending.kernel_killed = limit, ending.kernel_killed or is_new_kill
            is_new_kill = False
            if sizes := recent.pop(event.stream, None):
                _drop_before(time - _LAST_RISE_MICROSECONDS, sizes)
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


def _drop_before(time: int, sizes: deque[tuple[int, int]]) -> None:
    """Drop the samples before `time`, except the last, which was still current then."""
    while len(sizes) > 1 and sizes[1][0] <= time:
        sizes.popleft()


def infer_status_from_shell(ending: Ending, recording: Recording) -> None:
    """Infer the exit status of a process that a shell script started.

    A shell does not report how its children ended, but exits with the status of the last one.
    """
    if not ending.vanished or recording.end is None:
        return
    status = recording.end.status
    if 0 < status - _SHELL_SIGNAL_BASE <= _MAX_SIGNAL_NUMBER:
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
