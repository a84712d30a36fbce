"""The analysis of `run --watch`, in a process of its own so that it never holds up the recording.

It writes a byte to its stdout when the job should be stopped, and ends when its stdin does.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from ...traces.errors import NothingRecorded, TracerecError
from .. import terminal


class Watcher:
    """The supervisor's side. `has_stopping_finding` is final once it is finished."""

    def __init__(self, trace: Path, stop_on: str | None, on_finding: str | None) -> None:
        self._arguments = json.dumps([str(trace.absolute()), stop_on, on_finding])
        self._process: subprocess.Popen[bytes] | None = None
        self.has_stopping_finding = False

    def should_stop(self) -> bool:
        """The first call starts the process, by when the trace's file is the new one."""
        if self._process is None:
            # In a session of its own, the signals that end the job leave it to report on that.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdout is not None
        if not self.has_stopping_finding and _is_readable(self._process.stdout.fileno()):
            self.has_stopping_finding = bool(os.read(self._process.stdout.fileno(), 1))
        return self.has_stopping_finding

    def finish(self) -> None:
        """Wait for the findings that needed the whole run."""
        self.should_stop()
        assert self._process is not None
        try:
            self.has_stopping_finding |= bool(self._process.communicate()[0])
        finally:
            self._process.kill()


def _is_readable(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


def _main(trace: str, stop_on: str | None, on_finding: str | None) -> None:
    # Imported here, so that the supervisor does not pay for importing the analyzers.
    from ...analyzers.engine.findings import Report, is_generic
    from ...analyzers.report_text import render_findings
    from .. import config
    from ..run_analysis import AnalysisCommand
    from .follower import Follower
    from .hook import Hook

    hook, mildest = Hook(on_finding), config.FAIL_ON[stop_on or "never"]

    has_stopped = False

    def announce(report: Report) -> None:
        nonlocal has_stopped
        if has_stopped:  # that the job was then interrupted is no news
            news = [f for f in report.findings if not is_generic(f.rule) or f.fatal]
            report = replace(report, findings=news)
        if not report.findings:
            return
        with contextlib.suppress(OSError):
            color = terminal.wants_color(sys.stderr)
            print(render_findings(report, color), end="\n\n", file=sys.stderr, flush=True)
            if mildest is not None and any(f.severity <= mildest for f in report.findings):
                has_stopped = True
                os.write(sys.stdout.fileno(), b"!")
        hook.send(report)

    def should_end() -> bool:
        hook.check()
        return _is_readable(sys.stdin.fileno())

    try:
        Follower([Path(trace)], AnalysisCommand(config.load()), announce).follow(should_end)
    except NothingRecorded:
        pass  # the supervisor says so
    except Exception as error:
        reason = error if isinstance(error, TracerecError) else repr(error)
        terminal.log(f"warning: the run is no longer watched: {reason}")
    hook.finish()


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
