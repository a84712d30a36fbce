"""The JSON report. Keys may be added to it; none is ever removed or changes its meaning."""

import json
from collections.abc import Sequence
from typing import Any

from ....analyzers.engine.findings import Finding, Report
from ....analyzers.filters.fingerprints import fingerprints
from ....traces.records.definitions import Site

SCHEMA_VERSION = 1


def render(report: Report) -> str:
    return _dump(_run(report))


def render_each(reports: Sequence[Report]) -> str:
    runs = [{"name": report.name, **_run(report)} for report in reports]
    return _dump({"runs": runs, "complete": all(report.complete for report in reports)})


def render_findings(report: Report) -> list[str]:
    """Return each finding as a document of its own, on one line."""
    found = _run(report)["findings"]
    return [json.dumps({"schema_version": SCHEMA_VERSION, **each}) + "\n" for each in found]


def checks(report: Report) -> dict[str, Any]:
    """Return the outcome of each rule that has no finding."""
    return {
        "passed": report.passed,
        "not_checked": report.not_checked,
        "explained": report.explained,
        "measured": report.measured,
    }


def _dump(document: dict[str, Any]) -> str:
    return json.dumps({"schema_version": SCHEMA_VERSION, **document}, indent=2) + "\n"


def _run(report: Report) -> dict[str, Any]:
    findings = zip(report.findings, fingerprints(report.findings), strict=True)
    return {
        "findings": [
            _finding(finding) | {"fingerprint": fingerprint} for finding, fingerprint in findings
        ],
        "suppressed": [
            _finding(each.finding) | {"reason": each.reason.name.lower()}
            for each in report.suppressed
        ],
        "checks": checks(report),
        "complete": report.complete,
        "warnings": report.missing_data + report.caveats,
    }


def _line(site: Site | None) -> dict[str, Any] | None:
    return {"file": site.file, "line": site.line, "source": site.source} if site else None


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity.label,
        "message": finding.message,
        "location": _line(finding.location),
        "library": _line(finding.library),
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
                "library": _line(e.library),
            }
            for e in finding.evidence
        ],
        "fix": finding.fix,
        "fatal": finding.fatal,
    }
