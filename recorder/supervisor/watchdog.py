"""Notices when the job makes no progress: requests its stacks, and on a timeout ends it.

It also ends a job on request.
"""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from ...traces.records.events import Signal, Silence
from ...traces.signals import signal_in_trace
from .collector import Collector

# How long the processes get to write their stacks, and then to obey SIGTERM.
_STALL_REPORT_SECONDS = 2.0
_GRACE_SECONDS = 10.0

# `check` runs ten times a second. If it was kept from that for this long, the job was suspended
# along with the supervisor, as by Ctrl-Z, `scontrol suspend` or `docker pause`.
_MIN_SUSPENSION_SECONDS = 0.5


class Watchdog:
    def __init__(
        self,
        job: "subprocess.Popen[bytes]",
        collector: Collector,
        stall_after: float,
        timeout: float | None,
        should_stop: Callable[[], bool],
    ) -> None:
        self._job = job
        self._collector = collector
        self._stall_after = stall_after
        self._timeout = timeout
        # The `last_progress` of the stall that has been recorded, so that each is recorded once.
        self._reported_progress = 0.0
        self._signals: list[tuple[float, int]] = []
        self._last_check = time.monotonic()
        self._should_stop = should_stop
        self.timed_out = self.was_stopped = False

    def check(self) -> None:
        """Record a new stall, or send the next signal that is due after a timeout."""
        collector, now = self._collector, time.monotonic()
        if (pause := now - self._last_check) >= _MIN_SUSPENSION_SECONDS:
            self._leave_out(pause, now)
        self._last_check = now
        silent = now - collector.last_progress
        if self.timed_out or self.was_stopped:
            while self._signals and now >= self._signals[0][0]:
                self._send(self._signals.pop(0)[1])
        elif self._should_stop():
            self.was_stopped = True
            collector.record(Signal(signal_in_trace(signal.SIGTERM)))
            self._signals = [(now, signal.SIGTERM), (now + _GRACE_SECONDS, signal.SIGKILL)]
        elif self._timeout is not None and silent >= self._timeout:
            self.timed_out = True
            collector.record(Silence(silent, ends_job=True))
            collector.ask_for_stacks()
            start = now + _STALL_REPORT_SECONDS
            self._signals = [(start, signal.SIGTERM), (start + _GRACE_SECONDS, signal.SIGKILL)]
        elif silent >= self._stall_after and self._reported_progress != collector.last_progress:
            self._reported_progress = collector.last_progress
            collector.record(Silence(silent, ends_job=False))
            collector.ask_for_stacks()

    def finish(self) -> None:
        """If the job was ended, kill the processes that remain, such as the children of a shell."""
        if self.timed_out or self.was_stopped:
            self._send(signal.SIGKILL)

    def _leave_out(self, pause: float, now: float) -> None:
        """Move every deadline on by the time in which the job could not run."""
        collector = self._collector
        was_reported = self._reported_progress == collector.last_progress
        collector.last_progress = min(now, collector.last_progress + pause)
        if was_reported:
            self._reported_progress = collector.last_progress
        self._signals = [(due + pause, number) for due, number in self._signals]

    def _send(self, number: int) -> None:
        self._job.send_signal(number)
        for pid in self._collector.pids():
            if pid != self._job.pid:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
