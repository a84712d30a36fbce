"""Merges the raw findings of all processes into the findings of the report.

Every rank runs the same script, so one faulty line gives a raw finding on each rank, and often
several on one rank, through different call paths. The user should read about the line once. Raw
findings of one rule at one line of the user's code therefore become one finding, which has all
their ranks, the earliest step, and the highest count on any rank.

The message, the fix and the evidence cannot be combined, since a mixture of several ranks' events
would describe something that never happened. All three are taken from one raw finding: the most
severe; among those, one that raised an exception, because the user has seen its traceback; then
the earliest; then the one from the lowest rank.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...replayer.engine.run import Process
from ...replayer.locations import UNKNOWN, Locator
from . import subjects
from .findings import Evidence, Finding, Severity, is_generic
from .rule import RawEvidence, RawFinding, RuleBase

# The processes listed as having failed because another did. The rest are only counted.
_MAX_CONSEQUENCES_SHOWN = 3

# `RANK` comes from the job's environment, so it could be anything.
_MAX_RANK_DIGITS = 9


@dataclass
class Crash:
    """A process that failed by itself, with the processes that failed because it did."""

    process: Process
    finding: RawFinding
    consequences: list[tuple[Process, RawEvidence]]


class _Key(NamedTuple):
    """What raw findings must share to be merged."""

    rule: str
    file: str
    line: int


class Merger:
    """Collects raw findings, and keeps one `Finding` for each rule and line.

    `crash_rule` is the id of the rule that reports the failures that no other rule explains.
    """

    def __init__(self, rules: Iterable[type[RuleBase]], locator: Locator, crash_rule: str) -> None:
        self._rules = {rule.id: rule for rule in rules}
        self._locator = locator
        self._crash_rule = crash_rule
        self._findings: dict[_Key, Finding] = {}
        self._counts: Counter[tuple[_Key, int]] = Counter()  # by key and rank
        self._raised: set[_Key] = set()  # the faults that raised an exception on some rank

    def findings(self) -> list[Finding]:
        """Return the merged findings, likely root causes first."""
        findings = list(self._findings.values())
        for cause in findings:
            effects = (each for each in findings if each.rule in self._rules[cause.rule].may_cause)
            later = (each.severity for each in effects if each.step > cause.step)
            cause.worst_effect = min(later, default=Severity.NOTE)
        return sorted(findings, key=lambda finding: finding.order)

    def add(self, rule: str, raw: RawFinding, process: Process) -> Finding:
        """Merge in a raw finding, and return the finding that it is now part of."""
        rank = _rank_of(process)
        new = self._to_finding(rule, raw, process)
        key = _Key(rule, new.location.file, new.location.line)
        merged = self._findings.setdefault(key, new)

        # The lowest priority supplies the text. See the module's docstring.
        new_priority = (new.severity, raw.failure is None, new.step, rank)
        priority = (merged.severity, key not in self._raised, merged.step, merged.ranks[0])
        if new_priority < priority:
            merged.severity, merged.message, merged.fix = new.severity, new.message, new.fix
            merged.evidence, merged.library = new.evidence, new.library
            merged.event_id = new.event_id
        if raw.failure is not None:
            self._raised.add(key)

        self._counts[key, rank] += raw.count
        merged.count = max(merged.count, self._counts[key, rank])
        for other in {rank, *map(_rank_of, raw.involves)}:
            position = bisect_left(merged.ranks, other)
            if merged.ranks[position : position + 1] != [other]:
                merged.ranks.insert(position, other)
        merged.step = min(merged.step, new.step)
        merged.until = max(merged.until, new.until)
        merged.subjects |= new.subjects
        merged.raised |= raw.failure is not None
        merged.is_final |= raw.is_final and new.severity is merged.severity
        return merged

    def rule_that_fired(
        self, rules: Collection[str], processes: list[Process], effect: Severity
    ) -> str | None:
        """Return one of these rules that has a finding on any of these ranks.

        A note counts only for an `effect` that is a note too.
        """
        ranks = set(map(_rank_of, processes))
        fired = (
            finding.rule
            for finding in self._findings.values()
            if finding.severity <= max(effect, Severity.WARNING)
            if not ranks.isdisjoint(finding.ranks)
        )
        return next((rule for rule in fired if rule in rules), None)

    def add_crash(self, crash: Crash, cause: Finding | None) -> None:
        """Report a crash, as part of the finding that explains it if there is one."""
        if cause is None:
            finding = self.add(self._crash_rule, crash.finding, crash.process)
            finding.fatal = finding.severity is not Severity.NOTE
            finding.subjects.add(subjects.failure_kind(crash.finding, crash.process))
            self._add_consequences(finding, crash.consequences)
            return
        self._add_consequences(cause, crash.consequences)
        if _needs_ending(cause):
            # A hang that was then interrupted is a failure, though an interruption alone is a note.
            raw = replace(crash.finding, severity=Severity.ERROR)
            cause.ending = self._to_finding(self._crash_rule, raw, crash.process)
            cause.ending.fatal, cause.ending.ranks = True, cause.ranks
            cause.ending.subjects.add(subjects.failure_kind(raw, crash.process))

    def mark_fatal(self, cause: Finding, process: Process) -> None:
        """Mark the finding that explains how a process ended as fatal, if the process failed."""
        if cause.severity is Severity.NOTE or not process.ending.failed:
            return
        cause.fatal = True
        if _needs_ending(cause):
            message = f"{process.name} {process.ending.describe()}"
            cause.ending = replace(cause, rule=self._crash_rule, message=message, evidence=[])

    def _to_finding(self, rule: str, raw: RawFinding, process: Process) -> Finding:
        """Convert one raw finding, by resolving its stacks to lines of the user's code."""
        rank, event_id = _rank_of(process), process.event_id(raw.at.order)
        located = [each for each in raw.evidence if each.at.stack]
        stack = raw.at.stack or (located[0].at.stack if located else ())
        location = self._locator.line(stack) if stack else UNKNOWN
        evidence = [self._to_evidence(each, process) for each in located]
        evidence += [
            Evidence(location, rank, raw.at.step, f"as a result, {consequence}", None, event_id)
            for consequence in dict.fromkeys(raw.consequences)
        ]
        is_about_layers = self._rules[rule].is_about_layers
        return Finding(
            rule,
            raw.severity,
            raw.message,
            location,
            [rank],
            raw.at.step,
            raw.count,
            evidence,
            raw.fix,
            subjects=subjects.layers(raw, process, self._locator) if is_about_layers else set(),
            until=_last_possible_step(raw),
            library=self._locator.library(stack),
            event_id=event_id,
        )

    def _to_evidence(self, raw: RawEvidence, process: Process) -> Evidence:
        stack, note, process = raw.at.stack, raw.note, raw.process or process
        rank, event_id = _rank_of(process), process.event_id(raw.at.order)
        if library := self._locator.library(stack):
            note += f" (in {library.file}:{library.line})"
        return Evidence(self._locator.line(stack), rank, raw.at.step, note, library, event_id)

    def _add_consequences(
        self, finding: Finding, consequences: list[tuple[Process, RawEvidence]]
    ) -> None:
        located = [(process, raw) for process, raw in consequences if raw.at.stack]
        shown = located[:_MAX_CONSEQUENCES_SHOWN]
        for number, (process, raw) in enumerate(shown, 1):
            if number == len(shown) and (omitted := len(consequences) - len(shown)):
                raw = raw._replace(note=f"{raw.note}; {omitted} more failed after it")
            finding.evidence.append(self._to_evidence(raw, process))


def _last_possible_step(raw: RawFinding) -> float:
    if raw.count <= 1:
        return raw.at.step
    # A rule that only totals its repeats at the end does not know when the last one was.
    return math.inf if raw.last_step is None else max(raw.at.step, raw.last_step)


def _needs_ending(cause: Finding) -> bool:
    """Return whether suppressing this finding would also hide that the job failed."""
    is_specific_fault = cause.severity is not Severity.NOTE and not is_generic(cause.rule)
    return is_specific_fault and cause.ending is None


def _rank_of(process: Process) -> int:
    """Return the rank to report for a process. A loader's worker gets that of its parent."""
    if process.rank is not None:
        return process.rank
    inherited = process.variable("RANK") or ""
    return int(inherited) if inherited.isdecimal() and len(inherited) <= _MAX_RANK_DIGITS else 0
