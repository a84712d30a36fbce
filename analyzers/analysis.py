"""Replays a trace before the rules, and merges what they find into one report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..replayer.engine.run import Process, Run
from ..replayer.locations import UNKNOWN, Locator
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace
from ..traces.summary import why_empty
from . import rules
from .engine import subjects
from .engine.findings import Evidence, Finding, Report, Severity
from .engine.processes import ProcessResult, Workers, verdicts
from .engine.rule import RawEvidence, RawFinding, RunRule
from .filters.suppression import Scope, apply_scope
from .rules.run.crashed import Crash, Crashed

# Of the ranks that failed because another did, so many are shown.
_CONSEQUENCES_SHOWN = 3


@dataclass
class _Checks:
    blind: dict[str, str] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)

    def add(self, verdict: ProcessResult) -> None:
        self.blind = verdict.blind | self.blind
        for rule, reason in verdict.idle.items():
            if reason is None:
                self.applied.add(rule)
            else:
                self.idle.setdefault(rule, reason)

    def add_run_rule(self, rule: RunRule) -> None:
        ranks = [process for process in rule.run.processes if process.rank is not None]
        if reason := rule.why_not_applicable():
            self.idle[rule.id] = reason
        elif all(process.observed(*rule.probes) for process in ranks):
            self.applied.add(rule.id)
        else:
            self.blind[rule.id] = "on some rank a probe was off, or part of the trace is missing"

    def why_not(self, rule: str) -> str | None:
        if rule in self.blind or rule in self.applied:
            return self.blind.get(rule)
        return self.idle.get(rule, "no process trained")


def analyze(
    trace: Trace,
    user_code: Sequence[str] = (),
    workers: Workers | None = None,
    on_read: Callable[[int], None] | None = None,
    scope: Scope | None = None,
) -> Report:
    """Obeys the ignore comments that the trace holds. Reads no source file, unless `scope` says."""
    run, merger, checks = Run(trace), _Merger(Locator(user_code)), _Checks()
    explained: dict[Process, Finding] = {}
    for verdict in verdicts(run, workers, on_read):
        checks.add(verdict)
        for rule, diagnosis in verdict.diagnoses:
            finding = merger.add(rule, diagnosis, verdict.process)
            if _explains_ending(diagnosis, verdict.process):
                explained[verdict.process] = finding

    run.refuse_other_runs()
    for rule_type in rules.RUN_RULES:
        run_rule = rule_type(run, explained)
        checks.add_run_rule(run_rule)
        for process, diagnosis in list(run_rule.check()):
            involved = [process, *diagnosis.involves]
            if not merger.has_alarm(run_rule.follows, involved):
                finding = merger.add(run_rule.id, diagnosis, process)
                explained |= dict.fromkeys(involved if diagnosis.explains_death else (), finding)

    for crash in Crashed(run, set(explained)).crashes():
        merger.add_crash(crash, explained.get(crash.process))
    for process, finding in explained.items():
        merger.mark_fatal(finding, process)

    findings = merger.findings()
    if not run.ranks and not findings:
        reason = why_empty(run.recordings[0].end)
        raise TracerecError(f"nothing was recorded in {trace.files[0]}: {reason}")
    if run.ranks:
        checks.applied.add(Crashed.id)
    if any(process.ending.ended_at is None for process in run.processes):
        checks.blind[Crashed.id] = "the trace does not show how every process ended"
    fired = {finding.rule for finding in findings if finding.severity is not Severity.NOTE}
    reasons = {rule.id: checks.why_not(rule.id) for rule in rules.ALL if rule.id not in fired}
    report = Report(
        findings,
        passed=[rule for rule, reason in reasons.items() if reason is None],
        not_checked={rule: reason for rule, reason in reasons.items() if reason is not None},
        ranks=len(run.ranks),
        steps=run.steps,
        losses=run.missing_data(),
        doubts=run.caveats(),
    )
    return apply_scope(report, scope or Scope())


def _explains_ending(diagnosis: RawFinding, process: Process) -> bool:
    failure = process.ending.failure
    return diagnosis.explains_death or (
        failure is not None and diagnosis.failure in failure.chain()
    )


def _hides_ending(cause: Finding) -> bool:
    """Whether the report would say nothing of the failure without it."""
    return cause.severity is not Severity.NOTE and not cause.rule.startswith("run/")


def _rank_of(process: Process) -> int:
    """A loader's worker goes by the rank that it serves."""
    inherited = process.variable("RANK") or ""
    is_number = inherited.isdecimal() and len(inherited) < 10
    return process.rank if process.rank is not None else int(inherited) if is_number else 0


class _Merger:
    """One finding for each rule and line, however many ranks and call paths lead there."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._findings: dict[tuple[str, str, int], Finding] = {}
        self._counts: dict[tuple[tuple[str, str, int], int], int] = {}
        self._failing: set[tuple[str, str, int]] = set()

    def add(self, rule: str, diagnosis: RawFinding, process: Process) -> Finding:
        rank = _rank_of(process)
        stacks = (moment.stack for moment in (diagnosis.at, *(c.at for c in diagnosis.evidence)))
        location = next((self._locator.line(stack) for stack in stacks if stack), UNKNOWN)
        key = (rule, location.file, location.line)
        count = self._counts[key, rank] = self._counts.get((key, rank), 0) + diagnosis.count
        evidence = [self._evidence(clue, rank) for clue in diagnosis.evidence if clue.at.stack]
        evidence += [
            Evidence(location, rank, diagnosis.at.step, f"as a result, {consequence}")
            for consequence in dict.fromkeys(diagnosis.consequences)
        ]
        new = Finding(
            rule,
            diagnosis.severity,
            diagnosis.message,
            location,
            [rank],
            diagnosis.at.step,
            count,
            evidence,
            diagnosis.fix,
        )
        finding = self._findings.setdefault(key, new)
        # The story is told by the rank that is surest, that it brought down, or that met it first.
        fails = diagnosis.failure is not None
        told = (finding.severity, key not in self._failing, finding.step, finding.ranks[0])
        if (new.severity, not fails, new.step, rank) < told:
            finding.severity, finding.message, finding.fix = new.severity, new.message, new.fix
            finding.evidence = new.evidence
        finding.subjects |= subjects.layers(rule, diagnosis, process, self._locator)
        if diagnosis.count > 1:
            last = math.inf if diagnosis.last_step is None else diagnosis.last_step
            finding.until = max(finding.until, last)
        finding.until = max(finding.until, new.step)
        if fails:
            self._failing.add(key)
        finding.ranks = sorted({*finding.ranks, rank, *map(_rank_of, diagnosis.involves)})
        finding.step, finding.count = min(finding.step, new.step), max(finding.count, count)
        return finding

    def has_alarm(self, rules: Sequence[str], processes: list[Process]) -> bool:
        ranks = set(map(_rank_of, processes))
        return any(
            finding.rule in rules
            and finding.severity is not Severity.NOTE
            and ranks & {*finding.ranks}
            for finding in self._findings.values()
        )

    def add_crash(self, crash: Crash, cause: Finding | None) -> None:
        finding = cause or self.add(Crashed.id, crash.diagnosis, crash.process)
        self._add_consequences(finding, crash.consequences)
        if cause is None:
            finding.fatal = finding.severity is not Severity.NOTE
            finding.subjects.add(subjects.death(crash.diagnosis, crash.process))
        elif cause.ending is None and _hides_ending(cause):
            # A hang that was then interrupted is a failure, though an interruption alone is not.
            diagnosis = replace(crash.diagnosis, severity=Severity.ERROR)
            cause.ending = _Merger(self._locator).add(Crashed.id, diagnosis, crash.process)
            cause.ending.fatal, cause.ending.ranks = True, cause.ranks
            cause.ending.subjects.add(subjects.death(diagnosis, crash.process))

    @staticmethod
    def mark_fatal(cause: Finding, process: Process) -> None:
        if cause.severity is Severity.NOTE or not process.ending.failed:
            return
        cause.fatal = True
        if cause.ending is None and _hides_ending(cause):
            message = f"{process.name} {process.ending.describe()}"
            cause.ending = replace(cause, rule=Crashed.id, message=message, evidence=[])

    def _add_consequences(
        self, finding: Finding, consequences: list[tuple[Process, RawEvidence]]
    ) -> None:
        shown = [pair for pair in consequences if pair[1].at.stack][:_CONSEQUENCES_SHOWN]
        for number, (process, clue) in enumerate(shown, 1):
            if number == len(shown) and (others := len(consequences) - len(shown)):
                clue = clue._replace(note=f"{clue.note}; {others} more failed after it")
            finding.evidence.append(self._evidence(clue, _rank_of(process)))

    def findings(self) -> list[Finding]:
        return sorted(self._findings.values(), key=lambda finding: finding.order)

    def _evidence(self, clue: RawEvidence, rank: int) -> Evidence:
        stack, note = clue.at.stack, clue.note
        rank = rank if clue.process is None else _rank_of(clue.process)
        if library := self._locator.library(stack):
            note += f" (in {library.file}:{library.line})"
        return Evidence(self._locator.line(stack), rank, clue.at.step, note)
