"""Workflow commands, which GitHub Actions turns into annotations when a step prints them."""

from collections.abc import Sequence

from ....analyzers.engine.findings import Report, Severity
from ....traces.untrusted_text import printable
from .annotations import INCOMPLETE, Annotation, annotate, incomplete_message, summary
from .repo_paths import Checkout

_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_MAX_MESSAGE_LENGTH = 4096  # GitHub's limit

_MESSAGE_ESCAPES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {":": "%3A", ",": "%2C"}


def render(reports: Sequence[Report]) -> str:
    # GitHub shows only ten annotations of each level, so incomplete traces are listed first.
    lines = [
        _command("warning", incomplete_message(report), title=INCOMPLETE)
        for report in reports
        if not report.complete
    ]
    lines += map(_annotation, annotate(reports, Checkout()))
    lines += [
        _command("warning", printable(caveat), title="tracerec")
        for report in reports
        for caveat in report.caveats
    ]
    return "\n".join([*lines, f"tracerec: {summary(reports)}"]) + "\n"


def _annotation(annotation: Annotation) -> str:
    finding = annotation.finding
    place = {"file": printable(annotation.path), "line": str(annotation.line)}
    properties = place if annotation.in_repository else {}
    return _command(
        _LEVELS[finding.severity], annotation.full_message(), **properties, title=finding.rule
    )


def _command(level: str, message: str, **properties: str) -> str:
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[: _MAX_MESSAGE_LENGTH - len("...")] + "..."
    listed = ",".join(
        f"{key}={_escaped(value, _PROPERTY_ESCAPES)}" for key, value in properties.items()
    )
    return f"::{level} {listed}::{_escaped(message, _MESSAGE_ESCAPES)}"


def _escaped(text: str, escapes: dict[str, str]) -> str:
    return text.translate(str.maketrans(escapes))
