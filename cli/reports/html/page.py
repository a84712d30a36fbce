"""Assembles the HTML page from its text, data, style sheet and scripts."""

import base64
import hashlib
from dataclasses import replace
from importlib import resources

from ....analyzers.engine.findings import Finding, Report
from ....replayer.timeline.lanes import Focus
from ....replayer.timeline.overview import Overview
from ....traces.sources.trace import Trace
from . import chart_data, sections, timeline_data
from .escaping import embedded, escaped

# Each script depends only on earlier ones.
_SCRIPTS = ("formats.js", "charts.js", "lanes.js", "painter.js", "timeline.js", "report.js")

# Findings are sorted with root causes first, so the later ones matter least.
_MAX_FINDINGS = 200

# The timeline keeps every call for at most this many of the steps that the findings mention.
_MAX_STEPS_IN_FOCUS = 24


def render(report: Report, trace: Trace) -> str:
    findings = report.findings[:_MAX_FINDINGS]
    focus = _focus(findings)
    overview = Overview(trace, _featured_ranks(findings), focus)
    data = {
        "findings": [_finding_data(finding) for finding in findings],
        "charts": chart_data.charts(overview),
        "timeline": timeline_data.timeline(overview, focus),
    }
    style = _asset("report.css")
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    # A second defence: if trace text ever escaped as markup, the browser would not run or fetch it.
    policy = (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return _asset("page.html").format(
        policy=policy,
        title=escaped(sections.headline(report)),
        style=style,
        header=sections.header(report, overview),
        findings=sections.findings(replace(report, findings=findings), len(report.findings)),
        checks=sections.checks(report),
        data=embedded(data),
        script=script,
    )


def _featured_ranks(findings: list[Finding]) -> list[int]:
    """Return the ranks to show in detail: each finding's main rank, then those in its evidence."""
    main_ranks = [_main_rank(finding) for finding in findings]
    return main_ranks + [evidence.rank for finding in findings for evidence in finding.evidence]


def _main_rank(finding: Finding) -> int:
    """Return the rank whose evidence is on the finding's line, or else the first affected rank."""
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


def _finding_data(finding: Finding) -> dict[str, object]:
    """Return what the timeline and the charts need to point at a finding."""
    return {
        "rule": finding.rule,
        "severity": finding.severity.label,
        "step": finding.step,
        "rank": _main_rank(finding),
        "ranks": _rank_ranges(finding.ranks),
        "place": timeline_data.place(finding.location),
        "evidence": [
            {"rank": e.rank, "step": e.step, "place": timeline_data.place(e.site)}
            for e in finding.evidence
        ],
    }


def _rank_ranges(ranks: list[int]) -> list[list[int]]:
    """Return `[first, last]` for each range of consecutive ranks."""
    ranges: list[list[int]] = []
    for rank in ranks:
        if ranges and ranges[-1][1] == rank - 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    return ranges


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
