"""Answers the supervisor when nothing has moved, with where every thread stands.

A signal would interrupt the job's system calls, and its handler would not run inside a collective.
So a bare thread waits to open a named pipe, which costs no time and holds no descriptor.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING

from ...traces.records.events import Stall, ThreadStack
from ..core.ring_buffer import Journal

if TYPE_CHECKING:
    from ..core.guard import Recorder

PROBE = "stalls"

_MAX_THREADS = 32


def ask(journal: Journal) -> bool:
    """In the supervisor. False if nobody listens."""
    try:
        os.close(os.open(bell(journal), os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def bell(journal: Journal) -> str:
    return str(journal.path.with_suffix(".bell"))


class Listener:
    """A process's first extra thread slows every `malloc` and makes `fork` less safe. So unless the
    user asked about stalls, this waits until the job has threads of its own, as distributed ones
    do.
    """

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._waiting: Journal | None = None

    def on_open(self, journal: Journal) -> None:
        self._waiting = journal
        self.start(self._recorder.settings.expects_stalls)

    def start(self, even_if_alone: bool = False) -> None:
        journal = self._waiting
        if journal is None or journal.pid != os.getpid() or not (even_if_alone or _has_threads()):
            return
        self._waiting = None
        os.mkfifo(bell(journal), 0o600)
        # The new thread inherits this mask, so that no signal is ever delivered to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(_wait, (self._recorder, journal))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except OSError:
        return True


def record_other_threads(recorder: "Recorder", *excluded: int | None) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in list(sys._current_frames().items())[:_MAX_THREADS]:
        if ident not in excluded and (stack := recorder.stacks.of_frame(frame)):
            recorder.ledger.emit(ThreadStack(names.get(ident, ""), stack))


def _wait(recorder: "Recorder", journal: Journal) -> None:
    with contextlib.suppress(OSError):
        while True:
            with open(bell(journal), "rb", buffering=0) as pipe:
                pipe.read()
            recorder.guard(PROBE, _answer, recorder, journal)


def _answer(recorder: "Recorder", journal: Journal) -> None:
    main = threading.main_thread().ident
    frame = sys._current_frames().get(main or 0)
    recorder.ledger.emit(Stall(recorder.stacks.of_frame(frame) if frame else 0))
    record_other_threads(recorder, main)
    recorder.notify(recorder.at_stall)
    journal.note_answer()
