"""The JSON report. Keys may be added to it; none is ever removed or changes its meaning."""

import json
from typing import Any

from ...analyzers.findings import Finding, Report

SCHEMA_VERSION = 1


def render(report: Report) -> str:
    document = {
        "schema_version": SCHEMA_VERSION,
        "findings": [_finding(finding) for finding in report.findings],
        "checks": {"passed": report.passed, "not_checked": report.not_checked},
        "complete": report.complete,
        "warnings": report.losses + report.doubts,
    }
    return json.dumps(document, indent=2) + "\n"


def _finding(finding: Finding) -> dict[str, Any]:
    location = finding.location
    return {
        "rule": finding.rule,
        "severity": finding.severity.label,
        "message": finding.message,
        "location": {"file": location.file, "line": location.line, "source": location.source},
        "ranks": finding.ranks,
        "step": finding.step,
        "count": finding.count,
        "evidence": [
            {
                "file": e.site.file,
                "line": e.site.line,
                "rank": e.rank,
                "step": e.step,
                "note": e.note,
            }
            for e in finding.evidence
        ],
        "fix": finding.fix,
    }
