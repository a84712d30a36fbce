"""Assembles the HTML page from its template, data, style sheet and scripts."""

import base64
import hashlib
import shlex
from collections import Counter
from importlib import resources

import jinja2
from markupsafe import Markup

from ....analyzers import phrases, rules
from ....analyzers.engine.findings import Report
from ....replayer import formatting
from ....replayer.overview.overview import Overview
from ....replayer.overview.rank_map import rank_map
from ....traces.sources.trace import Trace
from . import chart_data, map_data, shown_findings, story, timeline_data
from .escaping import displayed

# Each script depends only on earlier ones.
_SCRIPTS = (
    *("formats.js", "steps.js", "charts.js", "map.js"),
    *("lanes.js", "painter.js", "timeline.js", "report.js"),
)
_CHART_JS = "django/static/chartkick/Chart.bundle.js"

# Findings are sorted with root causes first, so the later ones matter least.
_MAX_FINDINGS = 200
_MAX_PARAMETERS = 1_500


def render(report: Report, trace: Trace) -> str:
    findings = report.findings[:_MAX_FINDINGS]
    overview = Overview(trace, shown_findings.focus(findings, report.ranks))
    shown = shown_findings.show(findings, overview)
    drifting = next((f.ranks for f in findings if f.rule == "distributed/replica-drift"), ())
    rows = rank_map(overview, set(drifting))
    data = {
        "lastStep": max([0, *(step for lane in overview.lanes for step in lane.steps)]),
        "findings": [timeline_data.finding(each, overview) for each in shown],
        "charts": chart_data.charts(overview),
        "map": map_data.rows(rows, overview),
        "timeline": timeline_data.timeline(overview),
    }
    headers = [recording.header for recording in overview.run.recordings if recording.header]
    style = _asset("report.css")
    scripts = [_asset(_CHART_JS, "chartkick"), '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))]
    return _template().render(
        # A second defence: if trace text ever became markup, it could not run or fetch anything.
        policy=Markup(
            f"default-src 'none'; style-src {_csp_hash(style)}; "
            f"script-src {' '.join(map(_csp_hash, scripts))}; "
            "img-src data:; base-uri 'none'; form-action 'none'"
        ),
        style=Markup(style),
        scripts=map(Markup, scripts),
        data=data,
        report=report,
        story=story.tell(report, shown, overview),
        command=shlex.join(headers[0].command) if headers else "",
        findings=shown,
        outliers=map_data.outliers(rows, overview),
        main=overview.main,
        parameters=overview.parameters[:_MAX_PARAMETERS],
        parameter_count=len(overview.parameters),
        moved=Counter(row.has_moved for row in overview.parameters),
        outcomes=_outcomes(report),
        counts=phrases.outcome_counts([report]),
    )


def _outcomes(report: Report) -> dict[str, dict[str, str]]:
    summaries = {rule.id: rule.summary().replace("`", "") for rule in rules.ALL}
    by_outcome: dict[str, dict[str, str]] = {}
    for rule, outcome, reason in phrases.outcomes(report):
        by_outcome.setdefault(outcome, {})[rule] = reason or summaries.get(rule, "")
    return by_outcome


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: displayed(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"plural": formatting.plural, "ranks": formatting.ranks}
    environment.filters["number"] = "{:,}".format
    return environment.from_string(_asset("page.html"))


def _asset(name: str, package: str = __package__) -> str:
    return (resources.files(package) / name).read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
