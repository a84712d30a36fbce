"""What the page opens with: how the run went, in a sentence or two."""

from collections.abc import Sequence
from typing import NamedTuple

from ....analyzers import phrases
from ....analyzers.engine.findings import Report, Severity, is_generic
from ....replayer import formatting
from ....replayer.formatting import plural
from ....replayer.overview.overview import Lane, Overview
from .shown_findings import ShownFinding


class Story(NamedTuple):
    """`tone` is a severity's label, or "clean". `measured` is for a run with no fault."""

    headline: str
    tone: str
    sentences: list[str]
    measured: list[str]


def tell(report: Report, findings: Sequence[ShownFinding], overview: Overview) -> Story:
    found = phrases.severity_counts(report.findings)
    headline = found or ("No findings" if report.complete else "No findings in the intact part")
    sentences = [_course(report, overview.lanes)] if overview.lanes else []
    if findings:
        sentences.append(_fault(findings[0], len(findings) > 1))
    if report.has_errors_or_warnings:
        return Story(headline, min(f.severity for f in report.findings).label, sentences, [])
    tone = Severity.NOTE.label if findings else "clean"
    return Story(
        headline, tone if report.complete else "warning", sentences, [*report.measured.values()]
    )


def _course(report: Report, lanes: list[Lane]) -> str:
    seconds = (max(lane.end for lane in lanes) - min(lane.start for lane in lanes)) / 1e6
    time = formatting.duration(seconds) if seconds >= 10 else formatting.seconds(max(0, seconds))
    extent = f"{plural(report.steps, 'step')} on {plural(report.ranks, 'rank')}, in {time}"
    last = {lane.rank: lane for lane in lanes}
    restarts = " It was restarted." * any(
        lane.process.ending.failed for lane in lanes if last[lane.rank] is not lane
    )
    endings = [lane.process.ending for lane in last.values()]
    if failed := [lane for lane in last.values() if lane.process.ending.failed]:
        first = min(failed, key=lambda lane: lane.time_of_failure)
        who = f"rank {first.rank}" if report.ranks > 1 else "it"
        return f"The job failed after {extent}: {who} {first.process.ending.describe()}.{restarts}"
    if all(ending.status == 0 or ending.script_ended for ending in endings):
        return f"The job finished {extent}.{restarts}"
    return f"The trace ends after {extent}, before the job did.{restarts}"


def _fault(shown: ShownFinding, has_others: bool) -> str:
    finding = shown.finding
    if finding.fatal and not is_generic(finding.rule):
        lead = "The cause is at"
    else:
        when = f"{'from' if finding.count > 1 else 'in'} step {shown.moment.step:,}"
        lead = f"The {'main ' * has_others}finding is {when}, at"
    return f"{lead} {formatting.place(finding.location)}: {finding.message}."
