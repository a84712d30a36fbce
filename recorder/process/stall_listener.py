"""Reports the stack of every thread when the supervisor sees that the job has stalled.

The supervisor cannot ask by a signal: that would interrupt the job's system calls, and a Python
handler does not run while the main thread waits in a collective, which is where most jobs hang.
Instead a thread blocks in `open` on a named pipe beside the ring buffer, which uses no CPU and
holds no file descriptor. The supervisor wakes it by opening the other end. The thread needs the
GIL to report, so a job that hangs while it holds the GIL gives no stacks.
"""

import contextlib
import os
import sys
import threading

from ...traces.records.events import Stall, ThreadStack
from ..core import notices
from ..core.event_writer import EventWriter
from ..core.guard import Recorder
from ..core.ring_buffer import RingBuffer
from ..core.stacks import StackTable
from ..core.threads import start_hidden_thread

PROBE = "stalls"

_MAX_THREADS = 32


def request_stacks(buffer: RingBuffer) -> bool:
    """Wake a process's listener, from the supervisor. Return False if it has none."""
    try:
        os.close(os.open(pipe_path(buffer), os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def pipe_path(buffer: RingBuffer) -> str:
    return str(buffer.path.with_suffix(".pipe"))


class StallListener:
    """Starts the listening thread, once the process has a ring buffer.

    A process's first extra thread slows every `malloc` and makes `fork` less safe. So unless the
    user passed an option about stalls, the thread starts only when the job has threads of its own,
    as distributed jobs do.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pending_buffer: RingBuffer | None = None
        recorder.writer.on_open = recorder.callback(PROBE, self._on_open)

    def start(self, even_if_single_threaded: bool = False) -> None:
        """Start the thread, unless it runs already or should not yet."""
        buffer = self._pending_buffer
        if buffer is None or buffer.process.pid != os.getpid():
            return
        if not (even_if_single_threaded or _has_threads()):
            return
        self._pending_buffer = None
        os.mkfifo(pipe_path(buffer), 0o600)
        start_hidden_thread(self._listen, buffer)

    def _on_open(self, buffer: RingBuffer) -> None:
        self._pending_buffer = buffer
        self.start(self._recorder.settings.expects_stalls)

    def _listen(self, buffer: RingBuffer) -> None:
        with contextlib.suppress(OSError):
            while True:
                with open(pipe_path(buffer), "rb", buffering=0) as pipe:
                    pipe.read()
                self._recorder.guard(PROBE, self._report_stall, buffer)

    def _report_stall(self, buffer: RingBuffer) -> None:
        writer, stacks = self._recorder.writer, self._recorder.stacks
        main = threading.main_thread().ident
        frame = sys._current_frames().get(main or 0)
        writer.emit(Stall(stacks.of_frame(frame) if frame else 0))
        record_other_threads(writer, stacks, main)
        self._recorder.publish(notices.Stalled())
        buffer.mark_stall_report()


def record_other_threads(writer: EventWriter, stacks: StackTable, excluded: int | None) -> None:
    """Record the stack of every thread but the one whose identifier is `excluded`."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in list(sys._current_frames().items())[:_MAX_THREADS]:
        if ident != excluded and (stack := stacks.of_frame(frame)):
            writer.emit(ThreadStack(names.get(ident, ""), stack))


def _has_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except OSError:
        return True
