"""Analyzes a run while its trace grows, replaying each event once."""

import os
import pickle
from collections.abc import Sequence

from ..replayer.engine.recording import Recording
from ..replayer.engine.run import ProcessReplay, Run
from ..replayer.locations import Locator
from ..replayer.state.training_state import State
from ..traces.errors import TracerecError
from ..traces.format.reader import Stream
from ..traces.sources.growing import GrowingTrace
from . import rules
from .analysis import Analysis
from .engine.findings import Finding, Report
from .engine.runner import ProcessResult, RuleRunner
from .filters.suppression import Scope, apply_scope


class _Check:
    """The rules of one process. It keeps only their result once the process is known to be over."""

    def __init__(self, recording: Recording, stream: Stream) -> None:
        runner = RuleRunner(rules.ALL)
        replay = ProcessReplay(recording, stream, runner.start)
        self.running: tuple[ProcessReplay, RuleRunner] | None = (replay, runner)
        self._result: ProcessResult | None = None

    def result(self) -> ProcessResult:
        if self.running is not None:
            (replay, runner), self.running = self.running, None
            self._result = runner.result(replay.finish())
        assert self._result is not None
        return self._result


class LiveAnalysis:
    def __init__(self, trace: GrowingTrace, user_code: Sequence[str], scope: Scope) -> None:
        self.trace = trace
        self._run, self._locator, self._scope = Run(trace), Locator(user_code), scope
        self._checks: dict[Stream, _Check] = {}

    @property
    def is_over(self) -> bool:
        """Whether every recording that has begun has ended."""
        return bool(self._run.recordings) and all(each.end for each in self._run.recordings)

    def states(self) -> list[State]:
        """Return the present state of each process that trains."""
        replays = (check.running[0] for check in self._checks.values() if check.running)
        return [r.state for r in replays if r.state.trains and r.state.data.worker is None]

    def advance(self) -> bool:
        """Replay what has been written since the last call, and return whether there was any."""
        self.trace.poll()
        self._run.update()
        has_moved = False
        for recording, stream in self._run.streams():
            if stream not in self._checks and stream.size:  # and so has its first definitions
                self._checks[stream] = _Check(recording, stream)
            if (check := self._checks.get(stream)) is not None and check.running is not None:
                state = (replay := check.running[0]).state
                order = state.order
                replay.advance()
                has_moved |= state.order != order
                if stream.closed and state.ending.status is not None and not state.trains:
                    check.result()
        return has_moved

    def final_findings(self) -> list[Finding]:
        """Return the findings so far that would stand however the run went on.

        Concluding changes the rules' state, so it is done in a fork.
        """
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                findings = self._scoped(self._analysis().report()).findings
                with open(writing, "wb") as pipe:
                    pickle.dump([finding for finding in findings if finding.is_final], pipe)
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
        # If the child failed, `finish` will fail in the same way, and say why.
        return pickle.loads(answer) if answer else []

    def finish(self) -> Report:
        """Return the report that `analyze` gives for the trace as it stands."""
        self.advance()
        self.trace.close()
        if not self._run.recordings:
            raise TracerecError("there is no trace yet; check the path, or start `tracerec run`")
        for recording, stream in self._run.streams():
            if stream not in self._checks:
                self._checks[stream] = _Check(recording, stream)
        return self._scoped(self._analysis().finish())

    def _analysis(self) -> Analysis:
        analysis = Analysis(self._run, self._locator)
        checks = (self._checks.get(stream) for _, stream in self._run.streams())
        analysis.add_processes(check.result() for check in checks if check)
        return analysis

    def _scoped(self, report: Report) -> Report:
        return apply_scope(report, self._scope)
