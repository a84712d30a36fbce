"""Suppresses the findings that the user has excluded, and lists them in the report."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...traces import ignore_comments
from ...traces.errors import TracerecError
from ..engine.findings import Finding, Reason, Report, Suppressed
from . import current_source, rule_names


@dataclass(frozen=True)
class Scope:
    """Which findings the user wants to see.

    `select` holds rule ids, or None for all rules. `checkout` is the folder from which the current
    sources are searched for ignore comments.
    """

    select: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    steps: range | None = None
    checkout: Path | None = None

    def excludes(self, rule: str) -> Reason | None:
        """Return why the rule is excluded, or None if it is not."""
        if rule in self.ignore:
            return Reason.IGNORE
        return Reason.SELECT if self.select is not None and rule not in self.select else None


def apply_scope(report: Report, scope: Scope) -> Report:
    """Return the report with the findings outside `scope` moved to `suppressed`.

    A failed job must not look clean. If the cause of a failure is suppressed, the plain failure is
    reported in its place, unless its own `run/` rule is explicitly ignored too.
    """
    suppressor = _Suppressor(scope)
    findings = [kept for finding in report.findings for kept in suppressor.filter(finding)]
    findings.sort(key=lambda finding: finding.order)
    fatal_rules = {finding.rule for finding in findings if finding.fatal}
    rules = {*report.found, *report.explained, *report.passed, *report.not_checked} - fatal_rules
    excluded = {rule: why.value for rule in rules if (why := scope.excludes(rule))}
    not_checked = report.not_checked | excluded
    rest = rules - excluded.keys()
    return replace(
        report,
        findings=findings,
        explained={rule: cause for rule, cause in report.explained.items() if rule in rest},
        measured={rule: what for rule, what in report.measured.items() if rule in rest},
        passed=[rule for rule in report.passed if rule in rest],
        not_checked={rule: not_checked[rule] for rule in sorted(not_checked.keys() - fatal_rules)},
        doubts=report.caveats + list(dict.fromkeys(suppressor.caveats)),
        suppressed=report.suppressed + suppressor.suppressed,
    )


class _Suppressor:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.suppressed: list[Suppressed] = []
        self.caveats: list[str] = []

    def filter(self, finding: Finding) -> Iterator[Finding]:
        """Yield the finding or, if it is suppressed, the job failure that it caused, if any."""
        if (reason := self._reason(finding)) is None:
            yield finding
            return
        self.suppressed.append(Suppressed(finding, reason))
        if finding.ending is not None:
            fix = (
                f"its cause, {finding.rule} at {finding.location.file}:{finding.location.line}, is "
                f"{reason.value}; fix that, or ignore {finding.ending.rule} too"
            )
            yield from self.filter(replace(finding.ending, fix=fix))

    def _reason(self, finding: Finding) -> Reason | None:
        """Return why the finding is suppressed, or None if it is to be reported."""
        is_job_failure = finding.fatal and finding.ending is None
        reason = self._scope.excludes(finding.rule)
        if reason is Reason.IGNORE:
            return reason
        if reason is not None and not is_job_failure:
            return reason
        named = self._named_by_comment(finding)
        if finding.rule in named:
            return Reason.COMMENT
        if is_job_failure:
            return None
        if ignore_comments.EVERY_RULE in named:
            return Reason.COMMENT
        steps = self._scope.steps
        return None if steps is None or _may_overlap(finding, steps) else Reason.STEPS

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
                self.caveats.append(str(error))
        return named


def _may_overlap(finding: Finding, steps: range) -> bool:
    """Return whether the fault may have happened during `steps`."""
    known = (finding.step, *(evidence.step for evidence in finding.evidence))
    return any(step in steps for step in known) or finding.step < steps.start <= finding.until
