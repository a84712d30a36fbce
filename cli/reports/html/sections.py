"""The parts of the page that are plain HTML, and so can be read where scripts are blocked."""

import shlex
from collections.abc import Iterable

from ....analyzers import phrases, rules
from ....analyzers.engine.findings import Evidence, Finding, Report
from ....replayer import formatting
from ....replayer.formatting import plural
from ....replayer.timeline.overview import Overview
from ....traces.records.definitions import Site
from .escaping import escaped

_MAX_WARNINGS_SHOWN = 8


def headline(report: Report) -> str:
    found = phrases.severity_counts(report.findings)
    return found or ("No findings" if report.complete else "No findings in the intact part")


def header(report: Report, overview: Overview) -> str:
    worst = min((finding.severity for finding in report.findings), default=None)
    tone = worst.label if worst is not None else "clean" if report.complete else "warning"
    facts = [plural(report.steps, "step"), plural(report.ranks, "rank")]
    if overview.lanes and (torch := overview.lanes[0].definitions.libraries.get("torch")):
        facts.append(f"torch {torch}")
    if failed := [lane.rank for lane in overview.lanes if lane.failed]:
        facts.append(f"{plural(len(set(failed)), 'rank')} failed")
    facts.append(phrases.outcome_counts([report]))
    command = shlex.join(overview.headers[0].command) if overview.headers else ""
    return (
        f'<h1 class="{tone}">{escaped(headline(report))}</h1>'
        f'<ul class="facts">{_items(facts)}</ul>'
        + (f'<code class="command">{escaped(command)}</code>' if command else "")
        + _warnings("The trace is incomplete", report.missing_data)
        + _warnings("This may not be one run", report.caveats)
    )


def findings(report: Report, total: int) -> str:
    """Render the findings. `total` also counts those that were cut from `report`."""
    if not report.findings:
        return ""
    numbered = list(enumerate(report.findings, 1))
    articles = "".join(_article(number, finding, report.ranks) for number, finding in numbered)
    links = "".join(_link(number, finding) for number, finding in numbered)
    if left_out := total - len(numbered):
        links += f'<p class="quiet">{left_out:,} more are in the text and JSON reports.</p>'
    index = f'<nav aria-label="Findings">{links}</nav>' if total > 1 else ""
    return f'<section id="findings">{index}<div class="articles">{articles}</div></section>'


def checks(report: Report) -> str:
    summaries = {rule.id: rule.summary().replace("`", "") for rule in rules.ALL}
    by_outcome: dict[str, dict[str, str]] = {}
    for rule, outcome, reason in phrases.outcomes(report):
        by_outcome.setdefault(outcome, {})[rule] = reason or summaries.get(rule, "")
    return "".join(
        _rules(f"{plural(len(notes), 'rule')} {outcome}", notes)
        for outcome, notes in by_outcome.items()
    )


def _rules(title: str, notes: dict[str, str]) -> str:
    rows = "".join(f"<dt>{escaped(rule)}</dt><dd>{escaped(n)}</dd>" for rule, n in notes.items())
    return f"<details><summary>{title}</summary><dl>{rows}</dl></details>"


def _items(texts: Iterable[str]) -> str:
    return "".join(f"<li>{escaped(text)}</li>" for text in texts)


def _warnings(title: str, reasons: list[str]) -> str:
    if not reasons:
        return ""
    listed = reasons[:_MAX_WARNINGS_SHOWN]
    if len(reasons) > len(listed):
        listed.append("and more; `tracerec info` lists it all")
    return f'<aside class="warning"><strong>{title}</strong><ul>{_items(listed)}</ul></aside>'


def _link(number: int, finding: Finding) -> str:
    return (
        f'<a href="#finding-{number}" class="{finding.severity.label}">'
        f'<span class="badge">{number}</span><span><strong>{escaped(finding.rule)}</strong>'
        f"<small>{_place(finding.location)} · step {finding.step:,}</small></span></a>"
    )


def _article(number: int, finding: Finding, ranks: int) -> str:
    when = f"step {finding.step:,}"
    if finding.count > 1:
        when = f"{finding.count:,} times from {when}"
    if ranks > 1:
        when += f" · {formatting.ranks(finding.ranks)}"
    evidence = "".join(
        _evidence(index, evidence, ranks) for index, evidence in enumerate(finding.evidence)
    )
    severity = finding.severity.label
    return (
        f'<article id="finding-{number}" class="card {severity}">'
        f'<p class="kicker"><span class="severity">{severity}</span>'
        f'<code>{escaped(finding.rule)}</code><span class="quiet">{escaped(when)}</span></p>'
        f"<h2>{escaped(finding.message)}</h2>{_source(finding.location)}"
        f'<ol class="evidence">{evidence}</ol>'
        f'<p class="fix"><strong>Fix</strong><span>{escaped(finding.fix)}</span></p></article>'
    )


def _evidence(index: int, evidence: Evidence, ranks: int) -> str:
    when = f"step {evidence.step:,}" + (f" · rank {evidence.rank}" if ranks > 1 else "")
    # Evidence is labelled with letters, because the findings are numbered.
    letter = chr(ord("a") + index % 26)
    return (
        f'<li><button type="button" title="Show in the timeline"><span class="pin">{letter}</span>'
        f'<span class="said">{escaped(evidence.note)}</span>'
        f'<span class="where"><span>{_place(evidence.site)}</span>'
        f"<code>{escaped(evidence.site.source.strip())}</code></span>"
        f'<span class="when">{when}</span></button></li>'
    )


def _place(site: Site) -> str:
    return f"<bdi>{escaped(site.file)}</bdi>:{site.line}"


def _source(site: Site) -> str:
    function = f" in {escaped(site.function)}" if site.function not in ("", "<module>") else ""
    caption = f"<figcaption>{_place(site)}{function}</figcaption>"
    if not site.source:
        return f'<figure class="source">{caption}</figure>'
    source, start, end = site.source, site.column, site.end_column
    if not 0 <= start < end:
        start = end = len(source)
    marked = f"<mark>{escaped(source[start:end])}</mark>" if source[start:end] else ""
    code = escaped(source[:start].lstrip()) + marked + escaped(source[end:])
    return (
        f'<figure class="source">{caption}'
        f'<pre><span class="number">{site.line}</span><code>{code}</code></pre></figure>'
    )
