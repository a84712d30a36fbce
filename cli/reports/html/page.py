"""Puts the page together: its text, its data, its style sheet and its scripts."""

import base64
import hashlib
from dataclasses import replace
from importlib import resources

from ....analyzers.engine.findings import Finding, Report
from ....replayer.timeline.lanes import Focus
from ....replayer.timeline.overview import Overview
from ....traces.sources.trace import Trace
from . import chart_data, sections, timeline_data
from .text import embedded, escaped

# In the order in which they depend on each other.
_SCRIPTS = ("formats.js", "charts.js", "lanes.js", "painter.js", "timeline.js", "report.js")

# Findings come root cause first, and nobody reads this far.
_MAX_FINDINGS = 200

# The timeline keeps the calls of so many steps that findings speak of.
_MAX_STEPS_IN_FOCUS = 24


def render(report: Report, trace: Trace) -> str:
    findings = report.findings[:_MAX_FINDINGS]
    focus = _focus(findings)
    overview = Overview(trace, _featured(findings), focus)
    data = {
        "findings": [_mark(finding) for finding in findings],
        "charts": chart_data.charts(overview),
        "timeline": timeline_data.timeline(overview, focus),
    }
    style = _asset("report.css")
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    # Should text ever slip through as markup, the browser would still neither run nor fetch it.
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return _asset("page.html").format(
        policy=policy,
        title=escaped(sections.verdict(report)),
        style=style,
        header=sections.header(report, overview),
        findings=sections.findings(replace(report, findings=findings), len(report.findings)),
        checks=sections.checks(report),
        data=embedded(data),
        script=script,
    )


def _featured(findings: list[Finding]) -> list[int]:
    """The rank that tells each finding's story, and then the others in the stories."""
    tellers = [_teller(finding) for finding in findings]
    return tellers + [evidence.rank for finding in findings for evidence in finding.evidence]


def _teller(finding: Finding) -> int:
    """The rank that was seen at the finding's line, or else the first in its evidence."""
    line = timeline_data.place(finding.location)
    own = [evidence for evidence in finding.evidence if evidence.rank in finding.ranks]
    at_line = [evidence for evidence in own if timeline_data.place(evidence.site) == line]
    return next(iter([evidence.rank for evidence in at_line or own] or finding.ranks), 0)


def _focus(findings: list[Finding]) -> Focus:
    evidence = [evidence for finding in findings for evidence in finding.evidence]
    steps = [step for f in findings for step in (f.step, *(e.step for e in f.evidence))]
    steps += [finding.step + offset for finding in findings for offset in (-1, 1)]
    sites = [finding.location for finding in findings] + [e.site for e in evidence]
    return Focus(
        steps=list(dict.fromkeys(steps))[:_MAX_STEPS_IN_FOCUS],
        lines={(site.file, site.line) for site in sites},
    )


def _mark(finding: Finding) -> dict[str, object]:
    """What the timeline and the charts need in order to point at it."""
    return {
        "rule": finding.rule,
        "severity": finding.severity.label,
        "step": finding.step,
        "rank": _teller(finding),
        "ranks": _runs(finding.ranks),
        "place": timeline_data.place(finding.location),
        "evidence": [
            {"rank": e.rank, "step": e.step, "place": timeline_data.place(e.site)}
            for e in finding.evidence
        ],
    }


def _runs(ranks: list[int]) -> list[list[int]]:
    """The first and the last of each run of consecutive ranks."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
