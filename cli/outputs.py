"""The reports that one analysis writes: which formats, and where each goes."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..analyzers.engine.findings import Report
from ..traces.errors import TracerecError
from ..traces.sources.trace import Trace, is_trace
from . import terminal
from .config import hint
from .reports.findings import json as json_report
from .reports.findings import text as text_report

FORMATS = ("text", "json", "sarif", "junit", "github", "gitlab", "markdown", "html")

# Of a run's name, so many characters go into a file's.
_LONGEST_LABEL = 100


class Output(NamedTuple):
    """With no `path`, it goes to stdout."""

    form: str
    path: Path | None


class Judged(NamedTuple):
    """There is no `trace` if it could not be opened or judged. The report then says why."""

    report: Report
    trace: Trace | None


def plan(formats: Sequence[str], files: Sequence[Path], each: bool) -> list[Output]:
    """`FORMAT=FILE` names its own place. One format may go to -o or stdout: text, if none does."""
    outputs = list(dict.fromkeys(map(_parse, formats)))
    placed = [output for output in outputs if output.path is not None]
    unplaced = [output.form for output in outputs if output.path is None] or ["text"]
    if len(unplaced) > 1 or len(files) > 1:
        raise TracerecError(
            "only one report can go to stdout or -o; give each other its own file, "
            "as in: --format sarif=report.sarif --format junit=report.xml"
        )
    last = Output(unplaced[0], files[0] if files else None)
    if each and last == Output("html", None):
        raise TracerecError("--each writes one page for each run; name them with -o report.html")
    return [*placed, last]


def refuse_to_overwrite(paths: Sequence[Path | None], baseline: Path | None = None) -> None:
    taken = {os.path.realpath(baseline): "the baseline"} if baseline else {}
    for path in filter(None, paths):
        if os.path.isfile(path) and os.access(path, os.R_OK) and is_trace(path):
            raise TracerecError(
                f"{path} holds a trace, and the report would overwrite it; choose another name"
            )
        if other := taken.get(real := os.path.realpath(path)):
            raise TracerecError(f"a report at {path} would overwrite {other}; choose another name")
        if os.path.isfile(path) or not os.path.exists(path):  # but not /dev/null
            taken[real] = "another report"


def write(outputs: Sequence[Output], runs: Sequence[Judged], verbose: bool) -> None:
    """A place that cannot be written does not cost the others their reports."""
    errors = []
    for output in outputs:
        try:
            for text, path in _rendered(output, runs, verbose):
                terminal.write(text, path)
        except TracerecError as error:
            errors.append(str(error))
    if errors:
        raise TracerecError("; ".join(errors))


def _parse(text: str) -> Output:
    form, equals, file = text.partition("=")
    if form not in FORMATS:
        raise TracerecError(f"there is no format {form!r}; {hint(form, FORMATS)}")
    if equals and not file:
        raise TracerecError(f"--format {text} names no file; put one after the =")
    # A shell leaves a ~ alone in the middle of an argument.
    return Output(form, Path(os.path.expanduser(file)) if file not in ("", "-") else None)


def _rendered(
    output: Output, runs: Sequence[Judged], verbose: bool
) -> Iterator[tuple[str, Path | None]]:
    reports = [run.report for run in runs]
    if output.form == "html":
        yield from _pages(output.path, runs)
    elif output.form == "text":
        color = output.path is None and terminal.wants_color()
        yield "\n".join(text_report.render(r, verbose, color) for r in reports), output.path
    elif output.form == "json":
        text = json_report.render_each(reports) if reports[0].name else json_report.render(*reports)
        yield text, output.path
    else:
        renderer = importlib.import_module(f".reports.findings.{output.form}", __package__)
        yield renderer.render(reports), output.path


def _pages(path: Path | None, runs: Sequence[Judged]) -> Iterator[tuple[str, Path | None]]:
    from .reports.html import page

    for number, (report, trace) in enumerate(runs, 1):
        if trace is None:
            continue
        place = path
        if path is not None and report.name:
            label = re.sub(r"\W+", "-", report.name.replace(".zst", ""))[-_LONGEST_LABEL:]
            place = path.parent / f"{path.stem}-{number}-{label.strip('-')}{path.suffix}"
            refuse_to_overwrite([place])
            terminal.tell(f"the page for {report.name} is {place}")
        yield page.render(report, trace), place
