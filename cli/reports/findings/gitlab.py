"""GitLab's Code Quality report, which a merge request shows on the changed lines."""

import json
from collections.abc import Sequence
from typing import Any

from ....analyzers.engine.findings import Report, Severity
from .annotations import (
    INCOMPLETE,
    Annotation,
    annotate,
    incomplete_fingerprint,
    incomplete_message,
    trace_path,
)
from .repo_paths import Checkout

_SEVERITIES = {Severity.ERROR: "critical", Severity.WARNING: "major", Severity.NOTE: "info"}


def render(reports: Sequence[Report]) -> str:
    issues = [_finding(annotation) for annotation in annotate(reports, Checkout())]
    issues += [_incomplete(report) for report in reports if not report.complete]
    return json.dumps(issues, indent=2) + "\n"


def _finding(annotation: Annotation) -> dict[str, Any]:
    finding = annotation.finding
    is_moved = annotation.site != finding.location
    where = f"at {annotation.place}, {annotation.when}" if is_moved else annotation.when
    return _issue(
        finding.rule,
        f"{annotation.message} ({where}). Fix: {annotation.fix}",
        finding.severity,
        annotation.fingerprint,
        annotation.path,
        annotation.line,
    )


def _incomplete(report: Report) -> dict[str, Any]:
    message, fingerprint = incomplete_message(report), incomplete_fingerprint(report)
    return _issue(INCOMPLETE, message, Severity.WARNING, fingerprint, trace_path(report), 1)


def _issue(
    rule: str, message: str, severity: Severity, fingerprint: str, path: str, line: int
) -> dict[str, Any]:
    return {
        "description": f"{rule}: {message}",  # GitLab does not show `check_name`
        "check_name": rule,
        "fingerprint": fingerprint,
        "severity": _SEVERITIES[severity],
        # GitLab's parser refuses the whole report if a file name is not valid UTF-8.
        "location": {"path": path.encode(errors="replace").decode(), "lines": {"begin": line}},
    }
