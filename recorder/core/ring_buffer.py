"""A process's ring buffer: a memory-mapped file that the process fills and the supervisor drains.

Appending is a memory copy with no system call, and the pages belong to the kernel, so what a
process has written survives even SIGKILL. Compression and file output happen in the supervisor,
where they cost the job nothing.

The file holds a header and two rings of encoded rows, one for definitions and one for events. No
lock is shared between the processes: only the writer moves a ring's end, and only the reader its
start. The end moves after the row is in place, so a process that is killed at any moment leaves
whole rows behind. The start moves after the rows are in the trace file, so if the supervisor is
killed, `tracerec recover` still finds them here.
"""

import ctypes
import mmap
import os
from pathlib import Path

from .process_ids import ProcessId

SUFFIX = ".journal"

# The supervisor drains ten times a second; the busiest op window fills this in about three seconds.
_RINGS_SIZE = 12 << 20  # a third of it for definitions
_HEADER_SIZE = 4096

# A DataLoader worker's buffer is this many times smaller: it records little, and a host may have
# hundreds of workers.
_SMALL_DIVISOR = 32

# The header's 64-bit words. Each is written by one side only.
_DEFINITIONS_END, _DEFINITIONS_START, _EVENTS_END, _EVENTS_START, _DROPPING, _STALL_REPORT_END = (
    range(6)
)
_STREAM = 6


class Ring:
    """A queue of bytes with one writer and one reader.

    `end` and `start` say which words of the header hold its positions. Positions only grow, and are
    taken modulo the size.
    """

    def __init__(self, memory: memoryview, header: memoryview, end: int, start: int) -> None:
        self._memory = memory
        self._size = len(memory)
        self._header = header
        self._end_word = end
        self._start_word = start
        self._read_position = header[start]

    @property
    def is_mostly_free(self) -> bool:
        return 2 * (self._header[self._end_word] - self._header[self._start_word]) <= self._size

    @property
    def is_read(self) -> bool:
        return self._read_position == self._header[self._end_word]

    def addresses(self) -> tuple[int, int, int, int]:
        """Return the ring's address and size, and the addresses of its end and its start.

        The C core appends through these, and holds the ring so that they stay valid.
        """
        memory, header = (
            ctypes.addressof(ctypes.c_char.from_buffer(view))
            for view in (self._memory, self._header)
        )
        return memory, self._size, header + 8 * self._end_word, header + 8 * self._start_word

    def append(self, rows: bytes) -> bool:
        """Append the rows and return True, or write nothing and return False if they do not fit."""
        header, size, length = self._header, self._size, len(rows)
        end = header[self._end_word]
        if end + length - header[self._start_word] > size:
            return False
        offset = end % size
        room = size - offset
        if length <= room:
            self._memory[offset : offset + length] = rows
        else:
            self._memory[offset:] = rows[:room]
            self._memory[: length - room] = rows[room:]
        header[self._end_word] = end + length
        return True

    def read(self) -> bytes:
        """Return the rows that are new to this reader. They take up room until `release`."""
        start, end = self._read_position, self._header[self._end_word]
        offset = start % self._size
        rows = bytes(self._memory[offset : offset + end - start])
        rows += self._memory[: end - start - len(rows)]
        self._read_position = end
        return rows

    def release(self) -> None:
        self._header[self._start_word] = self._read_position


class RingBuffer:
    """Maps an existing file, whose name begins with the `ProcessId` of its writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.process = ProcessId.from_file_name(path.name)
        with path.open("r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self._header = header = memory[:_HEADER_SIZE].cast("Q")
        split = _HEADER_SIZE + (len(memory) - _HEADER_SIZE) // 3
        self.definitions = Ring(
            memory[_HEADER_SIZE:split], header, _DEFINITIONS_END, _DEFINITIONS_START
        )
        self.events = Ring(memory[split:], header, _EVENTS_END, _EVENTS_START)

    @classmethod
    def create(cls, folder: str, small: bool = False) -> "RingBuffer":
        """Create this process's file, which the supervisor sees only once it has its full size."""
        # The pid alone is not unique: a process may exec another Python.
        draft = Path(folder, f"{ProcessId.of(os.getpid())}-{os.urandom(4).hex()}")
        size = _HEADER_SIZE + _RINGS_SIZE // (_SMALL_DIVISOR if small else 1)
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Reserved now, because a full disk under a sparse map is a SIGBUS later.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
            elif os.write(descriptor, bytes(size)) != size:
                raise OSError("no room for a ring buffer")
        finally:
            os.close(descriptor)
        buffer = cls(draft)
        buffer.path = draft.rename(draft.with_suffix(SUFFIX))
        return buffer

    @property
    def is_read(self) -> bool:
        return self.definitions.is_read and self.events.is_read

    @property
    def has_room(self) -> bool:
        return self.definitions.is_mostly_free and self.events.is_mostly_free

    def release(self) -> None:
        """Free the rows that have been read. Call this only once they are in the trace file."""
        self.definitions.release()
        self.events.release()

    @property
    def stream(self) -> int:
        """The number of this buffer's stream in the trace, or 0 before it has one."""
        return self._header[_STREAM]

    @stream.setter
    def stream(self, number: int) -> None:
        self._header[_STREAM] = number

    @property
    def dropping(self) -> bool:
        """Whether events have been dropped since the last one in the ring."""
        return bool(self._header[_DROPPING])

    @dropping.setter
    def dropping(self, value: bool) -> None:
        self._header[_DROPPING] = value

    @property
    def end(self) -> int:
        return self._header[_EVENTS_END]

    @property
    def stall_report_end(self) -> int:
        """The position at which the last stall report ended.

        The supervisor asked for those events, so it must not take them for progress of the job.
        """
        return self._header[_STALL_REPORT_END]

    def mark_stall_report(self) -> None:
        self._header[_STALL_REPORT_END] = self.end
