"""Passes signals on to the job, once each.

The job shares the supervisor's process group, so that the terminal and SIGKILL reach it as they
would without a supervisor. A signal sent to the group, or by a scheduler to every process,
therefore must not be passed on, while one sent to the supervisor alone must. A sentinel process in
the group tells the two apart: it blocks these signals, and /proc shows which are pending for it.
"""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from types import FrameType, TracebackType

RELAYED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
)

# A scheduler signals a job's processes one by one. This is time for it to reach the sentinel.
_BROADCAST_SECONDS = 0.05


class SignalRelay:
    """Catches the `RELAYED` signals while it is entered, and holds them for `relay`."""

    def __enter__(self) -> "SignalRelay":
        self._received: list[int] = []
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._sentinel = _Sentinel()
        # A signal that is ignored, as under nohup, must stay ignored so that the job inherits that.
        watched = [number for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers = {n: signal.signal(n, self._receive) for n in (*watched, signal.SIGCHLD)}
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._sentinel.stop()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    def sleep(self, seconds: float) -> None:
        """Sleep, but wake early on a signal or when a child exits."""
        if select.select([self._wake_reader], [], [], seconds)[0]:
            os.read(self._wake_reader, 4096)

    def relay(self, job: "subprocess.Popen[bytes]") -> Iterator[int]:
        """Pass on the signals that the job did not get itself, and yield all that were received."""
        if not self._received:
            return
        time.sleep(_BROADCAST_SECONDS)
        received, self._received = self._received, []
        broadcast = self._sentinel.received()
        if broadcast:
            previous, self._sentinel = self._sentinel, _Sentinel()
            previous.stop()
        for number in dict.fromkeys(received):
            if number not in broadcast or not _shares_group(job):
                job.send_signal(number)
            yield number

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGCHLD:
            self._received.append(number)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")


class _Sentinel:
    """A `cat` with the signals blocked. It reads a pipe, so it ends when the supervisor does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            self._process = subprocess.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
            )
        except OSError:
            pass
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def received(self) -> set[int]:
        """Return the signals that were sent to the whole process group."""
        if self._process is not None:
            with contextlib.suppress(OSError), open(f"/proc/{self._process.pid}/status") as status:
                for line in status:
                    if line.startswith("ShdPnd:"):
                        pending = int(line.split()[1], 16)
                        return {number for number in RELAYED if pending >> (number - 1) & 1}
        # With no sentinel, only the terminal's keys are known to have gone to the whole group.
        return {signal.SIGINT, signal.SIGQUIT} if _in_foreground() else set()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


def _shares_group(job: "subprocess.Popen[bytes]") -> bool:
    try:
        return os.getpgid(job.pid) == os.getpgrp()
    except OSError:
        return True


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
