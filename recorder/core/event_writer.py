"""Writes a process's definitions and events to its ring buffer.

A definition gives an id to something that events refer to, such as a stack or a parameter. Writing
must never block the job, so when the supervisor falls behind and a ring is full, events are dropped
and one `Gap` later marks the place. Definitions are never dropped, because later events would be
unreadable without them: they wait in a list until there is room.

The core appends an event by itself while there is no backlog, which is whatever must be written
first: waiting definitions, or a `Gap`. Otherwise it calls `catch_up`, as it also does when the
thread has changed. A `Thread` event is then written, so that events need not carry a thread id.
"""

import itertools
import os
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from ...traces.format import clock
from ...traces.format.codec import Encoder
from ...traces.records.definitions import KindWritten, ParameterSet, Process
from ...traces.records.events import Gap, Thread, Unseen
from ...traces.records.kinds import NUMBERS, Record
from . import limits, privacy, status_files
from .python_core import Core
from .ring_buffer import RingBuffer

DROPPED = "events were dropped because the ring buffer was full"


class _CurrentThread(threading.local):
    row: bytes | None = None


class EventWriter:
    """Encodes records, and passes them to the core. Every caller must hold the recorder's lock.

    The first event creates the ring buffer, so a process that only imports torch leaves no stream.
    Definitions are kept after they are written, because a forked child goes on using their ids and
    must write them to a ring buffer of its own.
    """

    def __init__(self, core: Core, folder: str) -> None:
        self._core = core
        self._folder = folder
        self._ids = itertools.count(1)
        self.encode = Encoder().encode
        self.on_open: Callable[[RingBuffer], None] = lambda buffer: None
        self._is_worker = False
        self._definitions: dict[Hashable, bytes] = {}
        self._sets: dict[tuple[int, ...], int] = {}
        core.catch_up, core.on_full = self.catch_up, self.start_dropping
        self.start_process()

    def start_process(self) -> None:
        """Start a new stream: when the recorder is loaded, and again in a forked child."""
        self._buffer: RingBuffer | None = None
        self._started = clock.now()
        self._waiting = deque(self._definitions.values())
        self._local = _CurrentThread()
        self._thread_ids = itertools.count(1)
        self._kinds: set[type] = set()
        self._unseen: set[str] = set()

    def start_worker(self) -> None:
        """Prepare a DataLoader worker, which needs only a small buffer and no earlier definitions.

        Call this before the worker writes anything.
        """
        self._is_worker = True
        self._definitions, self._waiting, self._sets = {}, deque(), {}
        self._kinds.clear()

    @property
    def is_open(self) -> bool:
        return self._buffer is not None

    def new_id(self) -> int:
        return next(self._ids)

    def define(self, definition: Record) -> None:
        """Queue a definition, to be written before the next event. It replaces one with its id."""
        row = self._definitions[type(definition), definition[0]] = self.encode(definition)
        self._waiting.append(row)
        self._core.has_backlog = True
        self._list_kind(type(definition))

    def forget(self, kind: type, id: int) -> None:
        """Stop keeping a definition that a forked child will not refer to."""
        self._definitions.pop((kind, id), None)

    def parameter_set(self, parameters: Iterable[int]) -> int:
        """Return the id of a set of parameter ids, defining it if needed. The empty set is 0."""
        members = tuple(parameters)
        if not members:
            return 0
        if (known := self._sets.get(members)) is not None:
            return known
        new = self.new_id()
        if len(self._sets) >= limits.MAX_PARAMETER_SETS:
            self.forget(ParameterSet, self._sets.pop(next(iter(self._sets))))
        self._sets[members] = new
        self.define(ParameterSet(new, _ranges(members)))
        return new

    def emit(self, event: Record) -> None:
        """Write an event with the current time, or drop it if there is no room."""
        self._core.write(self.encode(event), type(event) not in clock.UNTIMED)
        self.note_written(type(event))

    def note_written(self, kind: type) -> None:
        """Note that an event of this kind has just been written, here or by the core."""
        if kind not in self._kinds:
            self._list_kind(kind)
            self.catch_up()  # there may be no next event

    def unseen(self, subject: str, reason: str) -> None:
        """Record that something could not be observed, the first time that it happens."""
        if subject not in self._unseen:
            self._unseen.add(subject)
            self.emit(Unseen(subject, reason))

    def catch_up(self) -> bool:
        """Write what must come before the next event. Return False if that has to be dropped."""
        core, buffer = self._core, self._buffer or self._open()
        while self._waiting and buffer.definitions.append(self._waiting[0]):
            self._waiting.popleft()
        if buffer.dropping and not self._end_gap(buffer):
            return False
        if core.last_thread is not core.thread:
            if not core.append(self._local.row or self._identify_thread(), True):
                self.start_dropping()
                return False
            core.last_thread = core.thread
        core.has_backlog = bool(self._waiting)
        return True

    def start_dropping(self) -> None:
        assert self._buffer is not None
        self._core.has_backlog = self._buffer.dropping = True

    def _list_kind(self, kind: type) -> None:
        if kind not in self._kinds:
            self._kinds.add(kind)
            self._waiting.append(self.encode(KindWritten(NUMBERS[kind])))

    def _open(self) -> RingBuffer:
        status_files.announce_buffer(self._folder, os.getpid())
        buffer = RingBuffer.create(self._folder, self._is_worker)
        self._core.attach(buffer.events)
        self._buffer = buffer
        process = Process(
            pid=os.getpid(),
            parent=os.getppid(),
            host=platform.node(),
            arguments=privacy.redact(map(str, sys.argv)),
            python=platform.python_version(),
            started=self._started,
            environment=privacy.allowed_environment(),
            core=self._core.name,
        )
        buffer.definitions.append(self.encode(process))
        self._list_kind(Process)
        self.on_open(buffer)
        return buffer

    def _end_gap(self, buffer: RingBuffer) -> bool:
        """Write a `Gap` and stop dropping events, if the ring is at least half empty.

        Waiting for that much room means that a slow supervisor causes one gap, and not thousands.
        """
        if not buffer.events.is_mostly_free:
            return False
        self._core.restart_clock()
        self._core.append(self.encode(Gap(DROPPED)), True)
        self._core.last_thread = None
        buffer.dropping = False
        return True

    def _identify_thread(self) -> bytes:
        # Not current_thread(), which would list autograd's threads among the job's own.
        ident = threading.get_ident()
        name = next((thread.name for thread in threading.enumerate() if thread.ident == ident), "")
        is_main = ident == threading.main_thread().ident
        self._local.row = self.encode(Thread(0 if is_main else next(self._thread_ids), name))
        return self._local.row


def _ranges(members: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Compress ids into sorted, half-open ranges."""
    ranges: list[tuple[int, int]] = []
    for member in sorted(set(members)):
        if ranges and ranges[-1][1] == member:
            ranges[-1] = (ranges[-1][0], member + 1)
        else:
            ranges.append((member, member + 1))
    return tuple(ranges)
