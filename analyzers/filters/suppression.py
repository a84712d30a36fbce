"""Leaves out of a report what the user has chosen not to see, and keeps count of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...traces import ignore_comments
from ...traces.errors import TracerecError
from ..engine.findings import Finding, Reason, Report, Suppressed
from . import current_source, rule_names


@dataclass(frozen=True)
class Scope:
    """`select` holds rule ids, or None for all. Sources are sought from the folder `checkout`."""

    select: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    steps: range | None = None
    checkout: Path | None = None

    def excludes(self, rule: str) -> Reason | None:
        if rule in self.ignore:
            return Reason.IGNORE
        return Reason.SELECT if self.select is not None and rule not in self.select else None


def apply_scope(report: Report, scope: Scope) -> Report:
    """A job's failure stays in the report unless its own `run/` rule is ignored by name."""
    sieve = _Sieve(scope)
    findings = [kept for finding in report.findings for kept in sieve.sift(finding)]
    findings.sort(key=lambda finding: finding.order)
    fired = {finding.rule for finding in findings if finding.fatal}
    rules = {*report.passed, *report.not_checked, *(f.rule for f in report.findings)} - fired
    excluded = {rule: why.value for rule in sorted(rules) if (why := scope.excludes(rule))}
    not_checked = report.not_checked | excluded
    return replace(
        report,
        findings=findings,
        passed=[rule for rule in report.passed if rule not in excluded and rule not in fired],
        not_checked={rule: not_checked[rule] for rule in sorted(not_checked.keys() - fired)},
        doubts=report.doubts + list(dict.fromkeys(sieve.doubts)),
        suppressed=report.suppressed + sieve.suppressed,
    )


class _Sieve:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.suppressed: list[Suppressed] = []
        self.doubts: list[str] = []

    def sift(self, finding: Finding) -> Iterator[Finding]:
        if (reason := self._reason(finding)) is None:
            yield finding
            return
        self.suppressed.append(Suppressed(finding, reason))
        if finding.ending is not None:
            fix = (
                f"its cause, {finding.rule} at {finding.location.file}:{finding.location.line}, is "
                f"{reason.value}; fix that, or ignore {finding.ending.rule} too"
            )
            yield from self.sift(replace(finding.ending, fix=fix))

    def _reason(self, finding: Finding) -> Reason | None:
        is_ending = finding.fatal and finding.ending is None
        reason = self._scope.excludes(finding.rule)
        if reason is Reason.IGNORE or (reason is not None and not is_ending):
            return reason
        named = self._named_by_comment(finding)
        if finding.rule in named or (ignore_comments.EVERY_RULE in named and not is_ending):
            return Reason.COMMENT
        steps = self._scope.steps
        return None if steps is None or is_ending or _may_fall_in(finding, steps) else Reason.STEPS

    def _named_by_comment(self, finding: Finding) -> set[str]:
        site, folder = finding.location, self._scope.checkout
        comment = None if folder is None else current_source.comment_at(site, folder)
        if comment is None:
            comment = ignore_comments.split(site.source)[1]
        named: set[str] = set()
        for name in ignore_comments.ignored_by(comment):
            where = f"the comment at {site.file}:{site.line}"
            try:
                named |= (
                    {name}
                    if name == ignore_comments.EVERY_RULE
                    else rule_names.resolve([name], where)
                )
            except TracerecError as error:
                self.doubts.append(str(error))
        return named


def _may_fall_in(finding: Finding, steps: range) -> bool:
    known = (finding.step, *(evidence.step for evidence in finding.evidence))
    return any(step in steps for step in known) or finding.step < steps.start <= finding.until
