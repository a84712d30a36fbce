"""Follows a growing trace, and announces each of its findings once."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...analyzers.engine.findings import Finding, Report
from ...analyzers.live import LiveAnalysis
from ...traces.sources.growing import GrowingTrace
from ..run_analysis import AnalysisCommand

_POLL_SECONDS = 0.25

# A finding is announced when two looks this far apart have both seen it. The ranks' streams are
# written one after another, and a later one may show where a fault really began.
_SECONDS_BETWEEN_LOOKS = 1.5


class Follower:
    """`announce` is given a report that has only the new findings."""

    def __init__(
        self, paths: Sequence[Path], command: AnalysisCommand, announce: Callable[[Report], None]
    ) -> None:
        self._paths, self._command, self._announce = paths, command, announce
        self.analysis = self._start()
        self._announced: set[object] = set()
        self._seen_once: set[object] = set()
        self._next_look, self._has_news = 0.0, False

    def follow(self, should_end: Callable[[], bool]) -> Report:
        """Go on until the run is over or `should_end`, and return the whole report."""
        while True:
            if self.analysis.trace.is_replaced:
                self.analysis.trace.close()
                self.analysis = self._start()
            self._has_news |= self.analysis.advance()
            if should_end():
                break
            if time.monotonic() >= self._next_look and (self._has_news or self._seen_once):
                self._look()
            time.sleep(_POLL_SECONDS)
        report = self._command.without_baseline(self.analysis.finish())
        self._announce_new(report)
        return report

    def _start(self) -> LiveAnalysis:
        config = self._command.config
        return LiveAnalysis(GrowingTrace(self._paths), config.user_code, config.scope)

    def _look(self) -> None:
        ranks = len({state.rank for state in self.analysis.states()})
        report = Report(self.analysis.final_findings(), [], {}, ranks, steps=0)
        findings = self._command.without_baseline(report).findings
        confirmed = [finding for finding in findings if _key(finding) in self._seen_once]
        self._announce_new(replace(report, findings=confirmed))
        self._seen_once = set(map(_key, findings)) - self._announced
        self._next_look, self._has_news = time.monotonic() + _SECONDS_BETWEEN_LOOKS, False

    def _announce_new(self, report: Report) -> None:
        if new := [finding for finding in report.findings if _key(finding) not in self._announced]:
            self._announced.update(map(_key, new))
            self._announce(replace(report, findings=new))


def _key(finding: Finding) -> object:
    return finding.rule, finding.severity, finding.location.file, finding.location.line
