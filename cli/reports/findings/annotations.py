"""Turns findings into annotations, which all the formats for CI servers are rendered from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....analyzers import phrases
from ....analyzers.engine.findings import Finding, Report
from ....analyzers.filters.fingerprints import fingerprints
from ....replayer import formatting
from ....traces.records.definitions import Site
from ....traces.untrusted_text import printable
from .repo_paths import Checkout

# A pseudo rule id for an incomplete trace. Without it the report could be empty, and read as a
# pass.
INCOMPLETE = "trace/incomplete"

# A trace of a thousand ranks may have a thousand missing parts.
_MAX_MISSING_PARTS_SHOWN = 5
_MAX_RUNS_SHOWN = 5


class EvidenceText(NamedTuple):
    """A piece of evidence, with its `place` and `note` escaped for printing."""

    site: Site
    place: str
    note: str


@dataclass(frozen=True)
class Annotation:
    """A finding, attached to a line that a CI server can show.

    `site` is the finding's own line or, if that is outside the repository, the first line of its
    evidence that is inside. `place` always names the finding's own line. Every field except
    `finding`, `site` and `path` is escaped for printing.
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
    evidence: list[EvidenceText]
    fix: str

    @property
    def line(self) -> int:
        return max(self.site.line, 1)

    def full_message(self) -> str:
        """Return the whole finding as text. The evidence is last, because servers truncate."""
        lines = [self.message, f"at {self.place} ({self.when})", f"fix: {self.fix}"]
        lines += [f"{n}. {each.place}: {each.note}" for n, each in enumerate(self.evidence, 1)]
        return "\n".join(lines)


def annotate(reports: Sequence[Report], checkout: Checkout) -> list[Annotation]:
    """Return one annotation for each rule and line, which names the runs if there are several."""
    occurrences: dict[tuple[str, str, int], list[tuple[Finding, Report]]] = {}
    for report in reports:
        for finding in report.findings:
            key = (finding.rule, finding.location.file, finding.location.line)
            occurrences.setdefault(key, []).append((finding, report))
    most_severe = [
        min(in_runs, key=lambda pair: pair[0].severity) for in_runs in occurrences.values()
    ]
    unique_fingerprints = fingerprints([finding for finding, _ in most_severe])
    annotations = []
    for (finding, report), fingerprint, in_runs in zip(
        most_severe, unique_fingerprints, occurrences.values(), strict=True
    ):
        when = phrases.occurrence(finding, report.ranks)
        if len(reports) > 1:
            when += f", in {_join_first([run.name for _, run in in_runs], _MAX_RUNS_SHOWN, ', ')}"
        annotations.append(_annotation(finding, fingerprint, printable(when), checkout))
    return annotations


def incomplete_message(report: Report) -> str:
    trace = f"The trace {report.name}" if report.name else "The trace"
    missing = _join_first(report.missing_data, _MAX_MISSING_PARTS_SHOWN, "; ")
    return printable(f"{trace} is incomplete, so faults may have been missed: {missing}")


def summary(reports: Sequence[Report]) -> str:
    """Return a one-line summary of the reports. It contains no text from a trace."""
    findings = (finding for report in reports for finding in report.findings)
    counts = phrases.severity_counts(findings) or "No findings"
    incomplete = sum(not report.complete for report in reports)
    if len(reports) == 1:
        return _single_run_summary(reports[0], counts)
    line = f"{counts} in {formatting.plural(len(reports), 'run')}."
    if incomplete:
        line = f"{formatting.plural(incomplete, 'trace is', 'traces are')} incomplete. {line}"
    line += f" In all, {phrases.outcome_counts(reports)}."
    if suppressed := sum(len(report.suppressed) for report in reports):
        line += f" {formatting.plural(suppressed, 'finding')} suppressed."
    return line


def incomplete_fingerprint(report: Report) -> str:
    return hashlib.sha256(ascii((INCOMPLETE, report.name)).encode()).hexdigest()


def trace_path(report: Report) -> str:
    """Return a file name for a problem with a whole trace, for formats that require a file."""
    return report.name.rstrip("/").rpartition("/")[2].strip(".") or "trace.zst"


def _single_run_summary(report: Report, counts: str) -> str:
    extent = (
        f"{formatting.plural(report.steps, 'step')} on {formatting.plural(report.ranks, 'rank')}"
    )
    line = f"{counts} in {extent}."
    if not report.complete:
        line = f"The trace is incomplete. {counts} in the intact part: {extent}."
    return f"{line} {phrases.outcome_counts([report])}. {report.suppression}".rstrip()


def _annotation(finding: Finding, fingerprint: str, when: str, checkout: Checkout) -> Annotation:
    location = finding.location
    sites = (location, *(evidence.site for evidence in finding.evidence))
    anchor = next(filter(checkout.find, sites), None)
    spans_steps = len({evidence.step for evidence in finding.evidence}) > 1
    evidence_texts = [
        EvidenceText(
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
        evidence=evidence_texts,
        fix=printable(finding.fix),
    )


def _join_first(items: Sequence[str], limit: int, separator: str) -> str:
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])
