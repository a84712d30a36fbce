"""Replays a trace before the rules, and merges what they find into one report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..replayer.run import Process, Run
from ..replayer.state import State
from ..traces.errors import TracerecError
from ..traces.reader import Trace
from ..traces.summary import why_empty
from . import rules
from .findings import Evidence, Finding, Report, Severity
from .locations import UNKNOWN, Locator
from .panel import Panel
from .rule import Clue, Diagnosis
from .rules.crashed import Crashed

# Of the ranks that failed because another did, so many are shown.
_CONSEQUENCES_SHOWN = 3


@dataclass
class _Checks:
    blind: dict[str, str] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)

    def add(self, panel: Panel) -> None:
        self.blind = panel.blindness() | self.blind
        for rule, reason in panel.idleness().items():
            if reason is None:
                self.applied.add(rule)
            else:
                self.idle.setdefault(rule, reason)

    def why_not(self, rule: str) -> str | None:
        if rule in self.blind or rule in self.applied:
            return self.blind.get(rule)
        return self.idle.get(rule, "no process trained")


def analyze(trace: Trace, user_code: Sequence[str] = ()) -> Report:
    run, merger, checks = Run(trace), _Merger(Locator(user_code)), _Checks()
    explained: dict[Process, Finding] = {}
    panels: dict[State, Panel] = {}

    def watch(state: State) -> Panel:
        return panels.setdefault(state, Panel(rules.PROCESS_RULES, state))

    for process, state in run.replay(watch):
        panel = panels.pop(state)
        if process.rank is not None:
            checks.add(panel)
        for rule, diagnosis in panel.diagnoses():
            finding = merger.add(rule.id, diagnosis, process)
            if _explains_ending(diagnosis, process):
                explained[process] = finding

    for crash in Crashed(run, set(explained)).crashes():
        finding = explained.get(crash.process) or merger.add(
            Crashed.id, crash.diagnosis, crash.process
        )
        merger.add_consequences(finding, crash.consequences)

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
    return Report(
        findings,
        passed=[rule for rule, reason in reasons.items() if reason is None],
        not_checked={rule: reason for rule, reason in reasons.items() if reason is not None},
        ranks=len(run.ranks),
        steps=run.steps,
        losses=run.losses(),
        doubts=run.doubts(),
    )


def _explains_ending(diagnosis: Diagnosis, process: Process) -> bool:
    failure = process.ending.failure
    return diagnosis.explains_death or (
        failure is not None and diagnosis.failure in failure.chain()
    )


class _Merger:
    """One finding for each rule and line, however many ranks and call paths lead there."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._findings: dict[tuple[str, str, int], Finding] = {}
        self._counts: dict[tuple[tuple[str, str, int], int], int] = {}
        self._failing: set[tuple[str, str, int]] = set()

    def add(self, rule: str, diagnosis: Diagnosis, process: Process) -> Finding:
        rank = process.rank or 0
        stacks = (moment.stack for moment in (diagnosis.at, *(c.moment for c in diagnosis.clues)))
        location = next((self._locator.line(stack) for stack in stacks if stack), UNKNOWN)
        key = (rule, location.file, location.line)
        count = self._counts[key, rank] = self._counts.get((key, rank), 0) + diagnosis.count
        evidence = [self._evidence(clue, rank) for clue in diagnosis.clues if clue.moment.stack]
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
        if fails:
            self._failing.add(key)
        finding.ranks = sorted({*finding.ranks, rank})
        finding.step, finding.count = min(finding.step, new.step), max(finding.count, count)
        return finding

    def add_consequences(self, finding: Finding, consequences: list[tuple[Process, Clue]]) -> None:
        shown = [pair for pair in consequences if pair[1].moment.stack][:_CONSEQUENCES_SHOWN]
        for number, (process, clue) in enumerate(shown, 1):
            if number == len(shown) and (others := len(consequences) - len(shown)):
                clue = clue._replace(note=f"{clue.note}; {others} more failed after it")
            finding.evidence.append(self._evidence(clue, process.rank or 0))

    def findings(self) -> list[Finding]:
        """Root causes first."""

        def order(finding: Finding) -> tuple[bool, bool, Severity, int]:
            is_note, is_generic = finding.severity is Severity.NOTE, finding.rule.startswith("run/")
            return is_note, is_generic, finding.severity, finding.step

        return sorted(self._findings.values(), key=order)

    def _evidence(self, clue: Clue, rank: int) -> Evidence:
        stack, note = clue.moment.stack, clue.note
        if library := self._locator.library(stack):
            note += f" (in {library.file}:{library.line})"
        return Evidence(self._locator.line(stack), rank, clue.moment.step, note)
