"""The report for people, laid out like a compiler's diagnostics."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click
from rich.cells import cell_len

from ....analyzers.engine.findings import Evidence, Finding, Report, Severity
from ....replayer import formatting
from ....replayer.formatting import plural
from ....traces.records.definitions import Site
from ...terminal import printable

_COLORS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}
_GUTTER = "blue"
_TAB = "    "


def render(report: Report, verbose: bool = False, color: bool = False) -> str:
    page = _Page(color)
    blocks = ["\n".join(page.finding(finding, report.ranks)) for finding in report.findings]
    if report.name:
        blocks.insert(0, page.heading(report.name))
    if verbose:
        blocks += ["\n".join(page.suppressed(report)), "\n".join(page.checks(report))]
    blocks.append(f"{page.summary(report, verbose)}\n{report.suppression}".rstrip())
    return "\n\n".join(filter(None, blocks)) + "\n"


class _Page:
    def __init__(self, color: bool) -> None:
        self._color = color

    def finding(self, finding: Finding, ranks: int) -> Iterator[str]:
        color, site = _COLORS[finding.severity], finding.location
        title = self._paint(f"{finding.severity.label}[{finding.rule}]", fg=color, bold=True)
        yield f"{title} {self._paint(printable(finding.message), bold=True)}"
        margin = " " * len(str(site.line))
        arrow = self._paint(f"{margin}-->", fg=_GUTTER, bold=True)
        yield f"{arrow} {_place(site)}    {_when(finding, ranks)}"
        bar = self._paint(f"{margin} |", fg=_GUTTER, bold=True)
        if site.source:
            yield bar
            yield f"{self._paint(f'{site.line} |', fg=_GUTTER, bold=True)} {_shown(site.source)}"
            if underline := _underline(site):
                yield f"{bar} {self._paint(underline, fg=color, bold=True)}"
            yield bar
        width = max((cell_len(_place(e.site)) for e in finding.evidence), default=0)
        spans_steps = len({evidence.step for evidence in finding.evidence}) > 1
        for number, evidence in enumerate(finding.evidence, 1):
            yield self._evidence(number, evidence, width, spans_steps)
        yield f"  {self._paint('fix:', fg='green', bold=True)} {printable(finding.fix)}"

    def heading(self, name: str) -> str:
        return self._paint(f"== {printable(name)} ==", bold=True)

    def suppressed(self, report: Report) -> Iterator[str]:
        label = self._paint("suppressed", dim=True)
        for each in report.suppressed:
            finding = each.finding
            yield f"{label}   {finding.rule}  {_place(finding.location)}  {each.reason.value}"

    def checks(self, report: Report) -> Iterator[str]:
        width = max(map(len, [*report.passed, *report.not_checked]), default=0)
        for rule in report.passed:
            yield f"{self._paint('passed', fg='green')}       {rule}"
        for rule, reason in report.not_checked.items():
            yield f"{self._paint('not checked', dim=True)}  {rule:{width}}  {printable(reason)}"

    def summary(self, report: Report, verbose: bool) -> str:
        if report.missing_data and not (report.ranks or report.findings or report.suppressed):
            return f"{self._paint('Not judged:', bold=True)} {printable(report.missing_data[0])}"
        counts = Counter(finding.severity for finding in report.findings)
        found = ", ".join(plural(counts[level], level.label) for level in sorted(counts))
        where = f" in {plural(report.ranks, 'rank')}" if report.ranks else ""
        if not report.findings:
            part = "" if report.complete else "the intact part: "
            where = f" in {part}{plural(report.steps, 'step')} on {plural(report.ranks, 'rank')}"
        verdict = self._paint(f"{found or 'No findings'}{where}.", bold=True)
        line = f"{verdict} {plural(len(report.passed), 'rule')} passed"
        if report.not_checked:
            line += f", {len(report.not_checked)} not checked"
            line += "" if verbose else " (list them with -v)"
        return line + ("." if report.complete else ". The trace is incomplete.")

    def _evidence(self, number: int, evidence: Evidence, width: int, with_step: bool) -> str:
        place = _place(evidence.site)
        step = self._paint(f"step {evidence.step}: ", dim=True) if with_step else ""
        padding = " " * (width - cell_len(place))
        note = printable(evidence.note)
        return f"  {number}. {self._paint(place, fg=_GUTTER)}{padding}  {step}{note}"

    def _paint(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._color else text


def _when(finding: Finding, ranks: int) -> str:
    when = f"step {finding.step}"
    if finding.count > 1:
        when = f"{finding.count:,} times from {when}"
    return f"{when}, {formatting.ranks(finding.ranks)}" if ranks > 1 else when


def _place(site: Site) -> str:
    return f"{printable(site.file)}:{site.line}"


def _shown(source: str) -> str:
    return printable(source.replace("\t", _TAB))


def _underline(site: Site) -> str:
    if not 0 <= site.column < site.end_column:
        return ""
    before, marked = site.source[: site.column], site.source[site.column : site.end_column]
    return " " * cell_len(_shown(before)) + "^" * cell_len(_shown(marked))
