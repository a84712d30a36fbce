"""Phrases that several reports share."""

from collections import Counter
from collections.abc import Iterable

from ...analyzers.engine.findings import Finding
from ...replayer import formatting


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


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"
