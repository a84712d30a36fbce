"""A whole run: its recordings, and its processes, each of which is replayed alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..traces import definitions, events
from ..traces.frames import SUPERVISOR_STREAM
from ..traces.reader import Stream, Trace
from .catalog import Catalog
from .ending import Ending
from .observer import Observer
from .replay import Replay
from .state import State

# A shell reports a command that died of signal N as this plus N.
_SHELL_SIGNAL_BASE = 128
_MOST_SIGNALS = 64
_RANKS_LISTED = 8


@dataclass(eq=False)
class Recording:
    """What one supervisor saw. `signals` were sent to the job from outside."""

    header: definitions.Recording | None = None
    end: events.RecordingEnd | None = None
    signals: list[int] = field(default_factory=list)
    endings: dict[int, Ending] = field(default_factory=dict)
    streams: list[Stream] = field(default_factory=list)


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
    device_memory: dict[int, events.DeviceMemory]

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        return f"process {self.definition.pid}" if self.definition else "a process"


class Run:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.processes: list[Process] = []
        self._losses = list(trace.losses)
        recordings: dict[int, Recording] = {}
        for stream in trace.streams:
            recording = recordings.setdefault(stream.recording, Recording())
            if stream.number == SUPERVISOR_STREAM:
                _read_supervisor(stream, recording)
                self._losses += [f"the supervisor's record: {loss}" for loss in stream.losses]
            else:
                recording.streams.append(stream)
        self.recordings = list(recordings.values())

    def replay(self, watch: Callable[[State], Observer]) -> Iterator[tuple[Process, State]]:
        """Replay each process before the observer that `watch` gives for it."""
        for recording in self.recordings:
            for stream in sorted(recording.streams, key=lambda stream: stream.number):
                state = State(Catalog(stream.definitions()))
                state.ending = recording.endings.get(stream.number) or state.ending
                Replay(state, watch(state)).run(stream.events())
                _take_status_from_shell(state.ending, recording)
                self.processes.append(process := _summarize(state, recording))
                self._losses += [f"{process.name}: {loss}" for loss in stream.losses]
                yield process, state

    @property
    def ranks(self) -> list[int]:
        return sorted({process.rank for process in self.processes if process.rank is not None})

    @property
    def steps(self) -> int:
        return max((process.steps for process in self.processes), default=0)

    def losses(self) -> list[str]:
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

    def doubts(self) -> list[str]:
        """Reasons to think that the recordings are not of one run."""
        run_ids = {r.header.run_id for r in self.recordings if r.header and r.header.run_id}
        if len(run_ids) > 1:
            return [f"these traces have different run ids ({', '.join(sorted(run_ids))})"]
        owners: dict[int, Recording] = {}
        for process in self.processes:
            if process.rank is not None:  # noqa: SIM102
                if owners.setdefault(process.rank, process.recording) is not process.recording:
                    return [
                        f"several recordings hold rank {process.rank}: they may be separate runs"
                    ]
        return []


def _read_supervisor(stream: Stream, recording: Recording) -> None:
    recording.header = Catalog(stream.definitions()).recording
    for time, event in stream.events():
        if isinstance(event, events.Resident):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.last_resident = event.resident
            ending.peak_resident = max(ending.peak_resident, event.resident)
        elif isinstance(event, events.ProcessEnd):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.status, ending.ended_at = event.status, ending.ended_at or time
        elif isinstance(event, events.Signal) and event.number not in recording.signals:
            recording.signals.append(event.number)
        elif isinstance(event, events.RecordingEnd):
            recording.end = event


def _take_status_from_shell(ending: Ending, recording: Recording) -> None:
    """A shell does not report its children's ends, but passes the last one's on as its own."""
    if not ending.vanished or recording.end is None:
        return
    status = recording.end.status
    if 0 < status - _SHELL_SIGNAL_BASE <= _MOST_SIGNALS:
        ending.status = _SHELL_SIGNAL_BASE - status
    elif status <= 0:
        ending.status = status


def _summarize(state: State, recording: Recording) -> Process:
    return Process(
        recording,
        state.catalog.process,
        rank=(state.rank or 0) if state.trains else None,
        world_size=state.world_size or 1,
        steps=state.step,
        ending=state.ending,
        libraries=state.catalog.libraries,
        probes=[probe for probe in state.catalog.probes if probe not in state.probes_off],
        probes_off=state.probes_off,
        windows=state.windows,
        device_memory=state.device_memory,
    )
