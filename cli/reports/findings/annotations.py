"""What the formats for CI servers share: each finding once, on a line, with its story in words."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....analyzers.engine.findings import Finding, Report
from ....analyzers.filters.fingerprints import fingerprints
from ....replayer import formatting
from ....traces.records.definitions import Site
from ...terminal import printable
from .repo_paths import Checkout

# No rule has this id. It stands where a format would otherwise be empty, and so read as a pass.
INCOMPLETE = "trace/incomplete"

# A trace of a thousand ranks may have as many losses.
_LOSSES_SHOWN = 5
_RUNS_SHOWN = 5


class Step(NamedTuple):
    """A piece of evidence. Its words are safe to print."""

    site: Site
    place: str
    note: str


@dataclass(frozen=True)
class Annotation:
    """A finding, hung on `site`: its own line, or else the first of its evidence in the repository.

    `place` names the finding's own line. All but `finding`, `site` and `path` is safe to print.
    """

    finding: Finding
    fingerprint: str
    site: Site
    path: str
    in_repository: bool
    place: str
    message: str
    when: str
    source: str
    steps: list[Step]
    fix: str

    @property
    def line(self) -> int:
        return max(self.site.line, 1)

    def story(self) -> str:
        """The fix comes before the evidence, because servers cut long messages."""
        lines = [self.message, f"at {self.place} ({self.when})", f"fix: {self.fix}"]
        lines += [f"{n}. {step.place}: {step.note}" for n, step in enumerate(self.steps, 1)]
        return "\n".join(lines)


def annotate(reports: Sequence[Report], checkout: Checkout) -> list[Annotation]:
    """Runs that share a fault share its annotation, which names them if there are several runs."""
    sightings: dict[tuple[str, str, int], list[tuple[Finding, Report]]] = {}
    for report in reports:
        for finding in report.findings:
            key = (finding.rule, finding.location.file, finding.location.line)
            sightings.setdefault(key, []).append((finding, report))
    surest = [min(seen, key=lambda pair: pair[0].severity) for seen in sightings.values()]
    marks = fingerprints([finding for finding, _ in surest])
    annotations = []
    for (finding, report), mark, seen in zip(surest, marks, sightings.values(), strict=True):
        when = _when(finding, report)
        if len(reports) > 1:
            when += f", in {_listed([run.name for _, run in seen], _RUNS_SHOWN, ', ')}"
        annotations.append(_annotation(finding, mark, printable(when), checkout))
    return annotations


def incompleteness(report: Report) -> str:
    trace = f"The trace {report.name}" if report.name else "The trace"
    losses = _listed(report.missing_data, _LOSSES_SHOWN, "; ")
    return printable(f"{trace} is incomplete, so faults may have been missed: {losses}")


def tally(reports: Sequence[Report]) -> str:
    """The verdict in a line, which holds no text from a trace."""
    counts = Counter(finding.severity for report in reports for finding in report.findings)
    found = ", ".join(formatting.plural(counts[level], level.label) for level in sorted(counts))
    verdict = found or "No findings"
    incomplete = sum(not report.complete for report in reports)
    if len(reports) == 1:
        return _tally_of_one(reports[0], verdict)
    line = f"{verdict} in {formatting.plural(len(reports), 'run')}."
    if incomplete:
        line = f"{formatting.plural(incomplete, 'trace is', 'traces are')} incomplete. {line}"
    if suppressed := sum(len(report.suppressed) for report in reports):
        line += f" {formatting.plural(suppressed, 'finding')} suppressed."
    return line


def incomplete_fingerprint(report: Report) -> str:
    return hashlib.sha256(ascii((INCOMPLETE, report.name)).encode()).hexdigest()


def trace_path(report: Report) -> str:
    """Stands in for a file, where a format wants one for what concerns a whole trace."""
    return report.name.rstrip("/").rpartition("/")[2].strip(".") or "trace.zst"


def _tally_of_one(report: Report, verdict: str) -> str:
    extent = (
        f"{formatting.plural(report.steps, 'step')} on {formatting.plural(report.ranks, 'rank')}"
    )
    line = f"{verdict} in {extent}."
    if not report.complete:
        line = f"The trace is incomplete. {verdict} in the intact part: {extent}."
    line += f" {formatting.plural(len(report.passed), 'rule')} passed"
    if report.not_checked:
        line += f", {len(report.not_checked)} not checked"
    return f"{line}. {report.suppression}".rstrip()


def _annotation(finding: Finding, fingerprint: str, when: str, checkout: Checkout) -> Annotation:
    location = finding.location
    sites = (location, *(evidence.site for evidence in finding.evidence))
    anchor = next(filter(checkout.find, sites), None)
    spans_steps = len({evidence.step for evidence in finding.evidence}) > 1
    steps = [
        Step(
            evidence.site,
            printable(checkout.place(evidence.site)),
            printable(f"step {evidence.step}: {evidence.note}" if spans_steps else evidence.note),
        )
        for evidence in finding.evidence
    ]
    return Annotation(
        finding,
        fingerprint,
        site=anchor or location,
        path=checkout.path(anchor or location),
        in_repository=anchor is not None,
        place=printable(checkout.place(location)),
        message=printable(finding.message),
        when=when,
        source=printable(location.source.strip()),
        steps=steps,
        fix=printable(finding.fix),
    )


def _when(finding: Finding, report: Report) -> str:
    when = f"step {finding.step}"
    if finding.count > 1:
        when = f"{finding.count:,} times from {when}"
    return f"{when}, {formatting.ranks(finding.ranks)}" if report.ranks > 1 else when


def _listed(items: Sequence[str], most: int, separator: str) -> str:
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])
