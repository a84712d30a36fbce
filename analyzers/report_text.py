"""The text report of findings, laid out like a compiler's diagnostics."""

import io
from collections.abc import Iterator
from typing import Any

import click
from rich.cells import cell_len

from ..replayer.formatting import place, plural
from ..traces.records.definitions import Site
from ..traces.untrusted_text import printable
from . import phrases
from .engine.findings import Evidence, Finding, Report, Severity

_COLORS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}
_OUTCOME_STYLES: dict[str, dict[str, Any]] = {"found": {"bold": True}, "passed": {"fg": "green"}}
_GUTTER_COLOR = "blue"
_HTML = '<pre style="white-space: pre-wrap">{code}</pre>'
_TAB = "    "


def render(report: Report, verbose: bool = False, color: bool = False) -> str:
    renderer = _TextRenderer(color)
    blocks = [render_findings(report, color)]
    if report.name:
        blocks.insert(0, renderer.heading(report.name))
    if verbose:
        blocks += ["\n".join(renderer.suppressed(report)), "\n".join(renderer.checks(report))]
    elif not report.has_errors_or_warnings:
        blocks.append("\n".join(renderer.measured(report)))
    blocks.append(render_summary(report, color, verbose))
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_findings(report: Report, color: bool = False) -> str:
    """Return the findings alone, with no summary."""
    renderer = _TextRenderer(color)
    return "\n\n".join("\n".join(renderer.finding(each, report.ranks)) for each in report.findings)


def render_summary(report: Report, color: bool = False, verbose: bool = True) -> str:
    return f"{_TextRenderer(color).summary(report, verbose)}\n{report.suppression}".rstrip()


def render_html(report: Report) -> str:
    """Return the same text in colour, as a fragment of a page."""
    from rich.console import Console
    from rich.text import Text

    console = Console(file=io.StringIO(), record=True, force_jupyter=False)
    console.print(Text.from_ansi(render(report, color=True)), soft_wrap=True)
    return console.export_html(code_format=_HTML, inline_styles=True)


class _TextRenderer:
    def __init__(self, color: bool) -> None:
        self._color = color

    def finding(self, finding: Finding, ranks: int) -> Iterator[str]:
        color, site = _COLORS[finding.severity], finding.location
        title = self._style(f"{finding.severity.label}[{finding.rule}]", fg=color, bold=True)
        yield f"{title} {self._style(printable(finding.message), bold=True)}"
        margin = " " * len(str(site.line))
        arrow = self._style(f"{margin}-->", fg=_GUTTER_COLOR, bold=True)
        yield f"{arrow} {_place(site)}    {phrases.occurrence(finding, ranks)}"
        bar = self._style(f"{margin} |", fg=_GUTTER_COLOR, bold=True)
        if site.source:
            yield bar
            gutter = self._style(f"{site.line} |", fg=_GUTTER_COLOR, bold=True)
            yield f"{gutter} {_displayed(site.source)}"
            if underline := _underline(site):
                yield f"{bar} {self._style(underline, fg=color, bold=True)}"
            yield bar
        width = max((cell_len(_place(e.site)) for e in finding.evidence), default=0)
        spans_steps = len({evidence.step for evidence in finding.evidence}) > 1
        for number, evidence in enumerate(finding.evidence, 1):
            yield self._evidence(number, evidence, width, spans_steps)
            if evidence.library is not None and evidence.library.source:
                source = _displayed(evidence.library.source.strip())
                yield self._style(f"     {'':{width}}  | {source}", dim=True)
        yield f"  {self._style('fix:', fg='green', bold=True)} {printable(finding.fix)}"
        if finding.library is not None:
            hint = printable(phrases.user_code_hint(finding.library))
            yield f"  {self._style('help:', fg='cyan', bold=True)} {hint}"

    def measured(self, report: Report) -> Iterator[str]:
        label = self._style("verified:", fg="green", bold=True)
        return (f"{label} {printable(what)}" for what in report.measured.values())

    def heading(self, name: str) -> str:
        return self._style(f"== {printable(name)} ==", bold=True)

    def suppressed(self, report: Report) -> Iterator[str]:
        label = self._style("suppressed", dim=True)
        for each in report.suppressed:
            finding = each.finding
            yield f"{label}   {finding.rule}  {_place(finding.location)}  {each.reason.value}"

    def checks(self, report: Report) -> Iterator[str]:
        rows = list(phrases.outcomes(report))
        width = max((len(rule) for rule, _, _ in rows), default=0)
        for rule, outcome, reason in rows:
            label = self._style(f"{outcome:11}", **_OUTCOME_STYLES.get(outcome, {"dim": True}))
            yield f"{label}  {rule:{width}}  {printable(reason)}".rstrip()

    def summary(self, report: Report, verbose: bool) -> str:
        if report.missing_data and not (report.ranks or report.findings or report.suppressed):
            return f"{self._style('Not analyzed:', bold=True)} {printable(report.missing_data[0])}"
        found = phrases.severity_counts(report.findings)
        where = f" in {plural(report.ranks, 'rank')}" if report.ranks else ""
        if not report.findings:
            part = "" if report.complete else "the intact part: "
            where = f" in {part}{plural(report.steps, 'step')} on {plural(report.ranks, 'rank')}"
        result = self._style(f"{found or 'No findings'}{where}.", bold=True)
        line = f"{result} {phrases.outcome_counts([report])}"
        if report.not_checked and not verbose:
            line += " (list them with -v)"
        return line + ("." if report.complete else ". The trace is incomplete.")

    def _evidence(self, number: int, evidence: Evidence, width: int, with_step: bool) -> str:
        place = _place(evidence.site)
        step = self._style(f"step {evidence.step}: ", dim=True) if with_step else ""
        padding = " " * (width - cell_len(place))
        note = printable(evidence.note)
        return f"  {number}. {self._style(place, fg=_GUTTER_COLOR)}{padding}  {step}{note}"

    def _style(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._color else text


def _place(site: Site) -> str:
    return printable(place(site))


def _displayed(source: str) -> str:
    return printable(source.replace("\t", _TAB))


def _underline(site: Site) -> str:
    if not 0 <= site.column < site.end_column:
        return ""
    before, marked = site.source[: site.column], site.source[site.column : site.end_column]
    return " " * cell_len(_displayed(before)) + "^" * cell_len(_displayed(marked))
