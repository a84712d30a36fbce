"""Phrases that several reports share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..replayer import formatting
from ..traces.records.definitions import Site
from .engine.findings import Finding, Report


def severity_counts(findings: Iterable[Finding]) -> str:
    """Return a phrase such as "2 errors, 1 note", or "" if there are no findings."""
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(formatting.plural(counts[level], level.label) for level in sorted(counts))


def occurrence(finding: Finding, ranks_in_run: int) -> str:
    """Return when and where a finding occurred, such as "5 times from step 3, ranks 0-1"."""
    when = f"step {finding.step}"
    if finding.count > 1:
        when = f"{finding.count:,} times from {when}"
    return f"{when}, {formatting.ranks(finding.ranks)}" if ranks_in_run > 1 else when


def user_code_hint(library: Site) -> str:
    """Return how to move a finding from the user's line to this line of a library."""
    package = library.file.removesuffix(".py").partition("/")[0]
    return f"`--user-code {package}` places this finding at {library.file}:{library.line}"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def outcome_counts(reports: Sequence[Report]) -> str:
    """Return a phrase such as "20 rules passed, 1 found, 19 not checked", summed over the runs."""
    others = {
        "found": sum(len(report.found) for report in reports),
        "explained": sum(len(report.explained) for report in reports),
        "not checked": sum(len(report.not_checked) for report in reports),
    }
    passed = formatting.plural(sum(len(report.passed) for report in reports), "rule")
    return ", ".join([f"{passed} passed", *(f"{n} {label}" for label, n in others.items() if n)])


def outcomes(report: Report) -> Iterator[tuple[str, str, str]]:
    """Yield each rule with its outcome and the reason for that, if it has one."""
    yield from ((rule, "found", "") for rule in report.found)
    yield from ((rule, "explained", f"by {cause}") for rule, cause in report.explained.items())
    yield from ((rule, "passed", report.measured.get(rule, "")) for rule in report.passed)
    yield from ((rule, "not checked", reason) for rule, reason in report.not_checked.items())
