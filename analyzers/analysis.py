"""Analyzes a trace: replays it, runs every rule, and builds the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..replayer.engine.run import Process, Run
from ..replayer.locations import Locator
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace
from ..traces.summary import why_empty
from . import rules
from .engine.findings import Finding, Report, Severity
from .engine.merge import Merger
from .engine.processes import Workers, check_processes
from .engine.rule import RawFinding, RunRule
from .engine.runner import ProcessResult
from .filters.suppression import Scope, apply_scope
from .rules.run.crashed import Crashed


def analyze(
    trace: Trace,
    user_code: Sequence[str] = (),
    workers: Workers | None = None,
    on_read: Callable[[int], None] | None = None,
    scope: Scope | None = None,
) -> Report:
    """Run every rule over a trace, and return the report.

    `user_code` names installed packages that findings may point into, as if they were the user's
    own. `workers` replay the processes in parallel. `on_read` is called with each further number
    of bytes checked, for a progress bar. `scope` selects the rules and steps to report.

    The ignore comments that were recorded in the trace are obeyed. No source file is read, unless
    `scope` names a checkout. Raises `TracerecError` if nothing was recorded, or if the files are
    from different runs.
    """
    analysis = _Analysis(Run(trace), Locator(user_code))
    analysis.check_processes(workers, on_read)
    analysis.run.refuse_other_runs()
    analysis.check_run()
    analysis.check_crashes()
    report = analysis.report()
    if not report.ranks and not report.findings:
        reason = why_empty(analysis.run.recordings[0].end)
        raise TracerecError(f"nothing was recorded in {trace.files[0]}: {reason}")
    return apply_scope(report, scope or Scope())


class _Analysis:
    """The three stages of an analysis, each of which builds on the findings of those before."""

    def __init__(self, run: Run, locator: Locator) -> None:
        self.run = run
        self._merger = Merger(rules.ALL, locator, crash_rule=Crashed.id)
        self._coverage = _Coverage()
        # For each process whose failure has been explained, the finding that explains it.
        self._explained: dict[Process, Finding] = {}

    def check_processes(
        self, workers: Workers | None, on_read: Callable[[int], None] | None
    ) -> None:
        """Replay each process, with every `Rule` observing it."""
        for result in check_processes(self.run, rules.PROCESS_RULES, workers, on_read):
            self._coverage.add_process(result)
            for rule, raw in result.findings:
                finding = self._merger.add(rule, raw, result.process)
                if _explains_ending(raw, result.process):
                    self._explained[result.process] = finding

    def check_run(self) -> None:
        """Run every `RunRule`, and drop the findings whose cause was found on the same ranks."""
        for rule_type in rules.RUN_RULES:
            rule = rule_type(self.run, self._explained)
            self._coverage.add_run_rule(rule)
            causes = {cause.id for cause in rules.ALL if rule.id in cause.explains}
            # The rule reads `explained`, so it must finish before its own findings change that.
            for process, raw in list(rule.check()):
                involved = [process, *raw.involves]
                if not self._merger.has_error_or_warning(causes, involved):
                    finding = self._merger.add(rule.id, raw, process)
                    if raw.explains_death:
                        self._explained.update(dict.fromkeys(involved, finding))

    def check_crashes(self) -> None:
        """Attach each failure to the finding that explains it, or report it as `run/crashed`."""
        for crash in Crashed(self.run, self._explained).crashes():
            self._merger.add_crash(crash, self._explained.get(crash.process))
        for process, finding in self._explained.items():
            self._merger.mark_fatal(finding, process)
        if self.run.ranks:
            self._coverage.applied.add(Crashed.id)
        if any(process.ending.ended_at is None for process in self.run.processes):
            reason = "the trace does not show how every process ended"
            self._coverage.unobservable[Crashed.id] = reason

    def report(self) -> Report:
        findings = self._merger.findings()
        fired = {finding.rule for finding in findings if finding.severity is not Severity.NOTE}
        silent = [rule.id for rule in rules.ALL if rule.id not in fired]
        reasons = {rule: self._coverage.why_not_checked(rule) for rule in silent}
        return Report(
            findings,
            passed=[rule for rule, reason in reasons.items() if reason is None],
            not_checked={rule: reason for rule, reason in reasons.items() if reason is not None},
            ranks=len(self.run.ranks),
            steps=self.run.steps,
            losses=self.run.missing_data(),
            doubts=self.run.caveats(),
        )


@dataclass
class _Coverage:
    """Tracks which rules really checked the run, so that silence is not mistaken for a pass.

    A rule was checked if it applied to some rank and could observe enough on every rank. Where
    ranks give different reasons, the first is kept.
    """

    unobservable: dict[str, str] = field(default_factory=dict)
    not_applicable: dict[str, str] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)

    def add_process(self, result: ProcessResult) -> None:
        self.unobservable = result.unobservable | self.unobservable
        for rule, reason in result.not_applicable.items():
            if reason is None:
                self.applied.add(rule)
            else:
                self.not_applicable.setdefault(rule, reason)

    def add_run_rule(self, rule: RunRule) -> None:
        ranks = [process for process in rule.run.processes if process.rank is not None]
        if reason := rule.why_not_applicable():
            self.not_applicable[rule.id] = reason
        elif all(process.observed(*rule.probes) for process in ranks):
            self.applied.add(rule.id)
        else:
            reason = "on some rank a probe was off, or part of the trace is missing"
            self.unobservable[rule.id] = reason

    def why_not_checked(self, rule: str) -> str | None:
        if rule in self.unobservable:
            return self.unobservable[rule]
        if rule in self.applied:
            return None
        return self.not_applicable.get(rule, "no process trained")


def _explains_ending(raw: RawFinding, process: Process) -> bool:
    """Return whether the finding is about whatever ended the process."""
    failure = process.ending.failure
    raised_fatal_exception = failure is not None and raw.failure in failure.chain()
    return raw.explains_death or raised_fatal_exception
