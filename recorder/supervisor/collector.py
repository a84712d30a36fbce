"""Drains the ring buffers into the trace, and watches their processes from outside."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ...traces.format.clock import TimedEncoder
from ...traces.format.writer import StreamWriter, TraceWriter
from ...traces.records.definitions import KindWritten, Recording
from ...traces.records.events import Gap, OutOfMemoryKills, ProcessEnd, RecordingEnd, Resident
from ...traces.records.kinds import NUMBERS, Record
from ..core import ring_buffer, status_files
from ..core.event_writer import DROPPED
from ..core.process_ids import ProcessId
from ..process import stall_listener
from ..process.rss import is_running, resident_bytes
from . import buffer_folder
from .memory_limit import Cgroup

# If the supervisor is killed too, the trace file lacks about this much of the run.
_FLUSH_SECONDS = 1.0

# Events this soon after a request for stacks may be part of the stall report, and not progress.
_STALL_REPORT_SECONDS = 1.0

# Resident memory is recorded again when it has changed by this fraction.
_RESIDENT_CHANGE_FRACTION = 0.01


@dataclass
class _Source:
    """A process's ring buffer, and its stream in the trace."""

    buffer: ring_buffer.RingBuffer
    stream: StreamWriter
    resident: int = 0
    end: int = 0  # the position of the event ring when it was last drained
    asked_at: float | None = None  # when its stacks were last requested


class Collector:
    """Writes the trace: a stream for each process, and one of the supervisor's own.

    `last_progress` is the time at which any process last wrote an event of its own accord.
    """

    def __init__(self, file: BinaryIO, buffer_dir: str, recording: Recording) -> None:
        self._buffer_dir = buffer_dir
        self._writer = TraceWriter(file)
        self._own = self._writer.open_stream()
        buffer_folder.label(buffer_dir, self._writer.recording)
        self._encoder = TimedEncoder()
        self._kinds: set[type] = set()
        self._sources: dict[str, _Source] = {}
        self._awaiting_status: dict[int, ProcessId] = {}  # by stream
        self._flushed = self.last_progress = time.monotonic()
        self._cgroup = Cgroup()
        self._earlier_kills = self._cgroup.kills()
        self._own.append(definitions=self._encoder.encode(recording))
        self.record(self._cgroup.limit())
        self._own.flush()

    @property
    def streams(self) -> int:
        return self._writer.streams - 1

    @property
    def running(self) -> int:
        """The number of processes that are known to be running."""
        return sum(source.buffer.process.is_local for source in self._sources.values())

    def pids(self) -> list[int]:
        """Return the recorded processes that are running, and that can be signalled from here."""
        processes = (source.buffer.process for source in self._sources.values())
        return [each.pid for each in processes if each.is_local and is_running(each.pid)]

    def ask_for_stacks(self) -> None:
        for source in self._sources.values():
            if stall_listener.request_stacks(source.buffer):
                source.asked_at = time.monotonic()

    def record(self, event: Record) -> None:
        """Add an event to the supervisor's own stream."""
        self._own.append(events=self._encoder.stamp(event))
        if type(event) not in self._kinds:
            self._kinds.add(type(event))
            self._own.append(definitions=self._encoder.encode(KindWritten(NUMBERS[type(event)])))

    def move_to(self, file: BinaryIO, event_frames: dict[int, int]) -> None:
        """Continue in a trimmed copy of the trace file."""
        self._writer.move_to(file, event_frames)

    def poll(self) -> None:
        """Drain every ring buffer, and close the streams of processes that have ended."""
        self._find_buffers()
        for name, source in list(self._sources.items()):
            # Asked before draining: a process found dead has nothing more to write.
            running = buffer_folder.is_running(self._buffer_dir, source.buffer.process)
            self._drain(source)
            if not running:
                self._close(name)
            elif source.buffer.process.is_local:
                self._sample_resident(source)
        self._read_statuses()
        if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self._flush()

    def end_running(self, status: int) -> None:
        """Close every stream. This process's gets `status`, and any other that runs gets 0."""
        self.poll()
        for name, source in list(self._sources.items()):
            pid = source.buffer.process.pid
            status_files.post_status(self._buffer_dir, pid, status if pid == os.getpid() else 0)
            self._close(name)

    def finish(self, status: int) -> RecordingEnd:
        """Drain the buffers a last time, and end the recording with the command's exit status.

        The streams of processes that outlive the command stay open, and so read as cut short.
        """
        self.poll()
        for name, source in list(self._sources.items()):
            if not source.buffer.process.is_local:  # a container ends with its first process
                self._close(name)
        marks = (
            status_files.STARTED_PYTHON,
            status_files.IMPORTED_TORCH,
            status_files.ON_OTHER_HOST,
        )
        reached = (status_files.read(self._buffer_dir, mark) is not None for mark in marks)
        end = RecordingEnd(status, self.streams, *reached)
        self.record(end)
        self._flush()
        self._own.close()
        return end

    def _find_buffers(self) -> None:
        try:
            names = os.listdir(self._buffer_dir)
        except FileNotFoundError:
            return  # a cleaner of temporary files took the folder; open buffers still work
        for name in sorted(names):
            if name.endswith(ring_buffer.SUFFIX) and name not in self._sources:
                opened = ring_buffer.RingBuffer(Path(self._buffer_dir, name))
                source = self._sources[name] = _Source(opened, self._writer.open_stream())
                opened.stream = source.stream.id

    def _drain(self, source: _Source) -> None:
        end, now = source.buffer.end, time.monotonic()
        is_reporting_stall = (
            source.asked_at is not None and now - source.asked_at < _STALL_REPORT_SECONDS
        )
        if end != source.end and not is_reporting_stall:
            source.end = end
            if end != source.buffer.stall_report_end:
                self.last_progress = now
        if source.buffer.is_read:
            return
        # Events first, so that every definition they use has been written by then.
        events = source.buffer.events.read()
        source.stream.append(source.buffer.definitions.read(), events)
        # A small ring buffer would fill before the next periodic flush.
        if source.stream.is_flushed or not source.buffer.has_room:
            _flush_source(source)

    def _sample_resident(self, source: _Source) -> None:
        resident = resident_bytes(source.buffer.process.pid)
        if (
            resident
            and abs(resident - source.resident) > source.resident * _RESIDENT_CHANGE_FRACTION
        ):
            source.resident = resident
            self.record(Resident(source.stream.id, resident))

    def _close(self, name: str) -> None:
        source = self._sources.pop(name)
        if source.buffer.dropping:
            source.stream.append(events=self._encoder.encode(Gap(DROPPED)))
        source.stream.close()
        self._writer.release_stream(source.stream)
        source.buffer.path.unlink(missing_ok=True)
        Path(stall_listener.pipe_path(source.buffer)).unlink(missing_ok=True)
        if (kills := self._cgroup.kills() - self._earlier_kills) > 0:
            self.record(OutOfMemoryKills(kills))
        status = buffer_folder.status_of(self._buffer_dir, source.buffer.process)
        self.record(ProcessEnd(source.stream.id, status))
        if status is None:
            self._awaiting_status[source.stream.id] = source.buffer.process

    def _read_statuses(self) -> None:
        """Record exit statuses that arrive late, since a parent may reap its child at any time.

        This second `ProcessEnd` event completes the first.
        """
        for stream, process in list(self._awaiting_status.items()):
            if (status := buffer_folder.status_of(self._buffer_dir, process)) is not None:
                self.record(ProcessEnd(stream, status))
                del self._awaiting_status[stream]

    def _flush(self) -> None:
        for source in self._sources.values():
            _flush_source(source)
        self._own.flush()
        self._flushed = time.monotonic()


def _flush_source(source: _Source) -> None:
    source.stream.flush()
    source.buffer.release()
