"""Decides which reports an analysis writes and where, and writes them."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..analyzers import phrases
from ..analyzers import report_text as text_report
from ..analyzers.engine.findings import Report
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace, is_trace
from . import terminal
from .config import suggestion
from .reports.findings import json as json_report

FORMATS = ("text", "json", "sarif", "junit", "github", "gitlab", "markdown", "html")

# With `--each`, the name of an HTML file includes this many characters of its run's name.
_MAX_LABEL_LENGTH = 100


class Output(NamedTuple):
    """One report to write. If `path` is None, it goes to stdout."""

    format_name: str
    path: Path | None


class AnalyzedRun(NamedTuple):
    """A run's report and trace. If the analysis failed, `trace` is None and the report says why."""

    report: Report
    trace: Trace | None


def plan(formats: Sequence[str], files: Sequence[Path], each: bool) -> list[Output]:
    """Return the outputs that `--format` and `-o` ask for.

    Each `FORMAT=FILE` has its own file. One format without a file may go to `-o` or stdout, and if
    there is none, the text report does.
    """
    outputs = list(dict.fromkeys(map(_parse, formats)))
    with_file = [output for output in outputs if output.path is not None]
    without_file = [output.format_name for output in outputs if output.path is None] or ["text"]
    if len(without_file) > 1 or len(files) > 1:
        raise TracerecError(
            "only one report can go to stdout or -o; give each of the others a file, "
            "as in: --format sarif=report.sarif --format junit=report.xml"
        )
    last = Output(without_file[0], files[0] if files else None)
    if each and last == Output("html", None):
        raise TracerecError("--each writes one page for each run; name them with -o report.html")
    return [*with_file, last]


def refuse_to_overwrite(paths: Sequence[Path | None], baseline: Path | None = None) -> None:
    """Raise if a report would overwrite a trace, the baseline or another report."""
    taken = {os.path.realpath(baseline): "the baseline"} if baseline else {}
    for path in filter(None, paths):
        if os.path.isfile(path) and os.access(path, os.R_OK) and is_trace(path):
            raise TracerecError(
                f"{path} holds a trace, and the report would overwrite it; choose another name"
            )
        if other := taken.get(real := os.path.realpath(path)):
            raise TracerecError(f"a report at {path} would overwrite {other}; choose another name")
        if os.path.isfile(path) or not os.path.exists(path):  # reports may share /dev/null
            taken[real] = "another report"


def write(outputs: Sequence[Output], runs: Sequence[AnalyzedRun], verbose: bool) -> None:
    """Write every report. If one cannot be written, the others still are, and then it raises."""
    errors = []
    for output in outputs:
        try:
            for text, path in _render(output, runs, verbose):
                terminal.write(text, path)
        except TracerecError as error:
            errors.append(str(error))
    # A Code Quality report is a bare list of issues, with no place for the rules' outcomes.
    if all(output.format_name == "gitlab" for output in outputs):
        terminal.log(phrases.outcome_counts([run.report for run in runs]))
    if errors:
        raise TracerecError("; ".join(errors))


def _parse(text: str) -> Output:
    format_name, equals, file = text.partition("=")
    if format_name not in FORMATS:
        raise TracerecError(
            f"there is no format {format_name!r}; {suggestion(format_name, FORMATS)}"
        )
    if equals and not file:
        raise TracerecError(f"--format {text} names no file; put one after the =")
    # A shell does not expand a ~ in the middle of an argument.
    return Output(format_name, Path(os.path.expanduser(file)) if file not in ("", "-") else None)


def _render(
    output: Output, runs: Sequence[AnalyzedRun], verbose: bool
) -> Iterator[tuple[str, Path | None]]:
    reports = [run.report for run in runs]
    if output.format_name == "html":
        yield from _render_html(output.path, runs)
    elif output.format_name == "text":
        color = output.path is None and terminal.wants_color()
        yield "\n".join(text_report.render(r, verbose, color) for r in reports), output.path
    elif output.format_name == "json":
        text = json_report.render_each(reports) if reports[0].name else json_report.render(*reports)
        yield text, output.path
    else:
        renderer = importlib.import_module(f".reports.findings.{output.format_name}", __package__)
        yield renderer.render(reports), output.path


def _render_html(
    path: Path | None, runs: Sequence[AnalyzedRun]
) -> Iterator[tuple[str, Path | None]]:
    from .reports.html import page

    for number, (report, trace) in enumerate(runs, 1):
        if trace is None:
            continue
        page_path = path
        if path is not None and report.name:
            label = re.sub(r"\W+", "-", report.name.replace(".zst", ""))[-_MAX_LABEL_LENGTH:]
            page_path = path.parent / f"{path.stem}-{number}-{label.strip('-')}{path.suffix}"
            refuse_to_overwrite([page_path])
            terminal.log(f"the page for {report.name} is {page_path}")
        yield page.render(report, trace), page_path
