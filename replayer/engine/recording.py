"""What one supervisor saw of its processes."""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from ...traces.format.reader import Position, Stream
from ...traces.records import definitions, events
from ...traces.records.kinds import Record
from ..state.definitions import DefinitionTable
from ..state.exit_status import Ending

# A shell reports a command that died of signal N as this plus N.
_SHELL_SIGNAL_BASE = 128
_MAX_SIGNAL_NUMBER = 64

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


class SupervisorReader:
    """Fills in a recording from its supervisor's stream, as far as that has been written."""

    def __init__(self, stream: Stream, recording: Recording) -> None:
        self._stream, self._recording, self._position = stream, recording, Position()
        self._limit: events.MemoryLimit | None = None
        self._kills, self._is_new_kill = 0, False
        self._recent: dict[int, deque[tuple[int, int]]] = defaultdict(deque)

    def advance(self) -> None:
        recording = self._recording
        recording.header = recording.header or DefinitionTable(self._stream.definitions()).recording
        for time, event in self._stream.events_from(self._position):
            self._apply(time, event)

    def _apply(self, time: int, event: Record) -> None:
        recording = self._recording
        if isinstance(event, events.Resident):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.last_resident = event.resident
            self._recent[event.stream].append((time, event.resident))
            _drop_before(time - _LAST_RISE_MICROSECONDS, self._recent[event.stream])
            ending.peak_resident = max(ending.peak_resident, event.resident)
        elif isinstance(event, events.ProcessEnd):
            ending = recording.endings.setdefault(event.stream, Ending())
            ending.status, ending.ended_at = event.status, ending.ended_at or time
            ending.memory_limit = self._limit
            ending.kernel_killed |= self._is_new_kill
            self._is_new_kill = False
            if sizes := self._recent.pop(event.stream, None):
                _drop_before(time - _LAST_RISE_MICROSECONDS, sizes)
                ending.last_rise = sizes[-1][1] - sizes[0][1]
        elif isinstance(event, events.MemoryLimit):
            self._limit = event
        elif isinstance(event, events.OutOfMemoryKills):
            self._kills, self._is_new_kill = event.kills, event.kills > self._kills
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
