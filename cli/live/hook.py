"""Runs the user's `--on-finding` command, and never waits for it while the job runs."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

from ...analyzers.engine.findings import Report
from .. import terminal
from ..reports.findings import json as json_report

_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.05


class Hook:
    def __init__(self, command: str | None) -> None:
        self._command = command
        self._running: dict[subprocess.Popen[bytes], float] = {}  # each with its deadline
        self._has_warned = False

    def send(self, report: Report) -> None:
        """Start the command for each finding. The shell sees only the user's own text."""
        for document in json_report.render_findings(report) if self._command else ():
            with tempfile.TemporaryFile() as stdin:
                stdin.write(document.encode())
                stdin.seek(0)
                process = subprocess.Popen(
                    self._command or "",
                    shell=True,
                    stdin=stdin,
                    stdout=sys.stderr,
                    start_new_session=True,
                )
            self._running[process] = time.monotonic() + _TIMEOUT_SECONDS

    def check(self) -> None:
        for process, deadline in list(self._running.items()):
            if process.poll() is None and time.monotonic() >= deadline:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                self._warn(f"was ended after {_TIMEOUT_SECONDS:g} s")
            if process.returncode is not None:
                del self._running[process]
                if process.returncode:
                    self._warn(f"exited with status {process.returncode}")

    def finish(self) -> None:
        while self._running:
            time.sleep(_POLL_SECONDS)
            self.check()

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            terminal.log(f"warning: the --on-finding command {what}")
