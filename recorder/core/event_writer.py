"""Writes a process's definitions and events to its ring buffer.

A definition gives an id to something that events refer to, such as a stack or a parameter. Writing
must never block the job, so when the supervisor falls behind and a ring is full, events are dropped
and one `Gap` later marks the place. Definitions are never dropped, because later events would be
unreadable without them: they wait in a list until there is room.

The backlog is whatever must be written before the next event: waiting definitions, or a `Gap`.
While there is none and the same thread writes again, `emit` is a single append. Everything else
takes the slower `_emit_after_backlog`, which also writes a `Thread` event when the thread has
changed, so that events need not carry a thread id.
"""

import itertools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable

from ...traces.format import clock
from ...traces.records.definitions import ParameterSet, Process
from ...traces.records.events import Gap, Thread
from ...traces.records.kinds import Record
from . import privacy, status_files
from .bounded import put_bounded
from .ring_buffer import RingBuffer

DROPPED = "events were dropped because the ring buffer was full"

# A mixture of experts makes new parameter sets at every step. An evicted set is simply defined
# again.
_MAX_CACHED_SETS = 1024


class _CurrentThread(threading.local):
    event: Thread | None = None


class EventWriter:
    """Encodes and appends records. Every caller must hold the recorder's lock.

    The first event creates the ring buffer, so a process that only imports torch leaves no stream.
    Definitions are kept after they are written, because a forked child goes on using their ids and
    must write them to a ring buffer of its own.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.newest_id = 0
        self.on_open: Callable[[RingBuffer], None] = lambda buffer: None
        self._is_worker = False
        self._definitions: list[bytes] = []
        self._sets: dict[tuple[int, ...], int] = {}
        self.start_process()

    def start_process(self) -> None:
        """Start a new stream: when the recorder is loaded, and again in a forked child."""
        self._encoder = clock.TimedEncoder()
        self._buffer: RingBuffer | None = None
        self._started = clock.now()
        self._definitions_written = 0
        self._dropping = False
        self._has_backlog = True
        self._local = _CurrentThread()
        self._thread_ids = itertools.count(1)
        self._last_thread: Thread | None = None

    def start_worker(self) -> None:
        """Prepare a DataLoader worker, which needs only a small buffer and no earlier definitions.

        Call this before the worker writes anything.
        """
        self._is_worker = True
        self._definitions, self._sets = [], {}

    @property
    def is_open(self) -> bool:
        return self._buffer is not None

    def new_id(self) -> int:
        self.newest_id += 1
        return self.newest_id

    def define(self, definition: Record) -> None:
        """Queue a definition, to be written before the next event."""
        self._definitions.append(self._encoder.encode(definition))
        self._has_backlog = True

    def parameter_set(self, parameters: Iterable[int]) -> int:
        """Return the id of a set of parameter ids, defining it if needed. The empty set is 0."""
        members = tuple(parameters)
        if not members:
            return 0
        if (known := self._sets.get(members)) is not None:
            return known
        new = self.new_id()
        put_bounded(self._sets, members, new, _MAX_CACHED_SETS)
        self.define(ParameterSet(new, _ranges(members)))
        return new

    def emit(self, event: Record) -> None:
        """Write an event with the current time, or drop it if there is no room."""
        buffer = self._buffer or self._open()
        is_same_thread = self._local.event is self._last_thread is not None
        if is_same_thread and not self._has_backlog:
            if not buffer.events.append(self._encoder.stamp(event)):
                self._has_backlog = self._dropping = buffer.dropping = True
        else:
            self._emit_after_backlog(buffer, event)

    def _emit_after_backlog(self, buffer: RingBuffer, event: Record) -> None:
        if self._definitions_written < len(self._definitions):
            self._write_definitions(buffer)
        if self._dropping and not self._end_gap(buffer):
            return
        thread = self._local.event or self._identify_thread()
        rows = b"" if thread is self._last_thread else self._encoder.stamp(thread)
        if buffer.events.append(rows + self._encoder.stamp(event)):
            self._last_thread = thread
        else:
            self._dropping = buffer.dropping = True
        self._has_backlog = self._dropping or self._definitions_written < len(self._definitions)

    def _open(self) -> RingBuffer:
        status_files.announce_buffer(self._folder, os.getpid())
        buffer = self._buffer = RingBuffer.create(self._folder, self._is_worker)
        process = Process(
            pid=os.getpid(),
            parent=os.getppid(),
            host=platform.node(),
            arguments=privacy.redact(map(str, sys.argv)),
            python=platform.python_version(),
            started=self._started,
            environment=privacy.allowed_environment(),
        )
        buffer.definitions.append(self._encoder.encode(process))
        self.on_open(buffer)
        return buffer

    def _write_definitions(self, buffer: RingBuffer) -> None:
        """Write as many waiting definitions as fit. The rest wait for the next event."""
        for row in self._definitions[self._definitions_written :]:
            if not buffer.definitions.append(row):
                return
            self._definitions_written += 1

    def _end_gap(self, buffer: RingBuffer) -> bool:
        """Write a `Gap` and stop dropping events, if the ring is at least half empty.

        Waiting for that much room means that a slow supervisor causes one gap, and not thousands.
        """
        if not buffer.events.is_mostly_free:
            return False
        self._encoder.restart()
        buffer.events.append(self._encoder.stamp(Gap(DROPPED)))
        self._last_thread = None
        self._dropping = buffer.dropping = False
        return True

    def _identify_thread(self) -> Thread:
        # Not current_thread(), which would list autograd's threads among the job's own.
        ident = threading.get_ident()
        name = next((thread.name for thread in threading.enumerate() if thread.ident == ident), "")
        is_main = ident == threading.main_thread().ident
        self._local.event = Thread(0 if is_main else next(self._thread_ids), name)
        return self._local.event


def _ranges(members: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Compress ids into sorted, half-open ranges."""
    ranges: list[tuple[int, int]] = []
    for member in sorted(set(members)):
        if ranges and ranges[-1][1] == member:
            ranges[-1] = (ranges[-1][0], member + 1)
        else:
            ranges.append((member, member + 1))
    return tuple(ranges)
