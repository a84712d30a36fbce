"""Workflow commands, which GitHub Actions turns into annotations when a step prints them."""

from collections.abc import Sequence

from ....analyzers.engine.findings import Report, Severity
from ...terminal import printable
from .annotations import INCOMPLETE, Annotation, annotate, incompleteness, tally
from .repo_paths import Checkout

_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_LONGEST_MESSAGE = 4096  # GitHub's limit

_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def render(reports: Sequence[Report]) -> str:
    # GitHub shows ten annotations of a level, so what must not be missed goes first.
    lines = [
        _command("warning", incompleteness(report), title=INCOMPLETE)
        for report in reports
        if not report.complete
    ]
    lines += map(_annotation, annotate(reports, Checkout()))
    lines += [
        _command("warning", printable(doubt), title="tracerec")
        for report in reports
        for doubt in report.caveats
    ]
    return "\n".join([*lines, f"tracerec: {tally(reports)}"]) + "\n"


def _annotation(annotation: Annotation) -> str:
    finding = annotation.finding
    place = {"file": printable(annotation.path), "line": str(annotation.line)}
    properties = place if annotation.in_repository else {}
    return _command(_LEVELS[finding.severity], annotation.story(), **properties, title=finding.rule)


def _command(level: str, message: str, **properties: str) -> str:
    if len(message) > _LONGEST_MESSAGE:
        message = message[: _LONGEST_MESSAGE - len("...")] + "..."
    listed = ",".join(f"{key}={_escaped(value, _IN_PROPERTY)}" for key, value in properties.items())
    return f"::{level} {listed}::{_escaped(message, _IN_MESSAGE)}"


def _escaped(text: str, escapes: dict[str, str]) -> str:
    return text.translate(str.maketrans(escapes))
