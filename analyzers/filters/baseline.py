"""The baseline: findings that a project has accepted for now, so that only new ones fail CI.

Projects commit this file, so every later release must read version 1. Keys may be added to it.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...traces import ignore_comments
from ...traces.errors import TracerecError
from ..engine.findings import Finding, Reason, Report, Severity, Suppressed
from .fingerprints import base_fingerprint

VERSION = 1

_VERSION_KEY = "tracerec_baseline"
_SEVERITIES = {severity.label: severity for severity in Severity}


@dataclass(frozen=True, order=True)
class Entry:
    """One accepted finding.

    It has no line number, step or rank, so it changes only when the fault does. Findings with the
    same fingerprint each have an entry of their own.
    """

    file: str
    function: str
    rule: str
    source: str
    fingerprint: str
    severity: str
    fatal: bool
    subjects: tuple[str, ...]

    @classmethod
    def of(cls, finding: Finding) -> "Entry":
        site = finding.location
        return cls(
            site.file,
            site.function,
            finding.rule,
            ignore_comments.split(site.source)[0].strip(),
            base_fingerprint(finding),
            finding.severity.label,
            finding.fatal,
            tuple(sorted(finding.subjects)),
        )

    def covers(self, finding: Finding) -> bool:
        """Return whether `finding` is no more severe than this entry, and has no new subject."""
        return (
            finding.severity >= _SEVERITIES[self.severity]
            and (self.fatal or not finding.fatal)
            and finding.subjects.issubset(self.subjects)
        )


def apply(entries: Sequence[Entry], report: Report) -> Report:
    """Return the report with the findings that the baseline accepts moved to `suppressed`.

    A finding matches an entry that has its fingerprint and covers it. So an accepted warning does
    not hide an error or a crash on the same line, and one accepted untrained layer does not hide a
    second. Each entry matches one finding at most. Identical lines in one function share a
    fingerprint, and if more of them have findings than there are entries, the new one cannot be
    identified. All of them are then reported, so that a new fault is never hidden.
    """
    accepted: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        accepted[entry.fingerprint].append(entry)
    unmatched = Counter(map(base_fingerprint, report.findings))
    new, suppressed = [], []
    for finding in report.findings:
        candidates = accepted[key := base_fingerprint(finding)]
        covering = next((entry for entry in candidates if entry.covers(finding)), None)
        if covering is None or unmatched[key] > len(candidates):
            new.append(finding)
            continue
        candidates.remove(covering)
        unmatched[key] -= 1
        suppressed.append(Suppressed(finding, Reason.BASELINE))
    return replace(report, findings=new, suppressed=report.suppressed + suppressed)


def updated(entries: Sequence[Entry], reports: Sequence[Report]) -> list[Entry]:
    """Return the new baseline: the current findings, plus old entries that may not be fixed.

    An entry is removed only if the traces are complete, its rule was checked, and its finding was
    not merely outside `--steps`.
    """
    found: Counter[Entry] = Counter()
    for report in reports:
        found |= Counter(map(Entry.of, report.findings))
    still_found = {entry.fingerprint for entry in found}
    checked = {rule for r in reports for rule in (*r.passed, *(f.rule for f in r.findings))}
    outside_steps = {
        base_fingerprint(s.finding)
        for r in reports
        for s in r.suppressed
        if s.reason is Reason.STEPS
    }
    is_complete = all(report.complete for report in reports)

    def is_fixed(entry: Entry) -> bool:
        return is_complete and entry.rule in checked and entry.fingerprint not in outside_steps

    kept = [e for e in entries if e.fingerprint not in still_found and not is_fixed(e)]
    return sorted([*found.elements(), *kept])


def read(path: Path) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TracerecError(
            f"the baseline {path} does not exist; check the path, or create it with "
            "`tracerec analyze --update-baseline`"
        ) from None
    except OSError as error:
        raise TracerecError(f"the baseline {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _not_a_baseline(path, f"it is not JSON ({error})") from None
    version = document.get(_VERSION_KEY) if isinstance(document, dict) else None
    if type(version) is not int:
        raise _not_a_baseline(path, f'its "{_VERSION_KEY}" version is missing or not an integer')
    if version > VERSION:
        raise TracerecError(
            f"{path} is a baseline of version {version}, and this tracerec reads version "
            f"{VERSION}; upgrade tracerec"
        )
    if not isinstance(rows := document.get("findings"), list):
        raise _not_a_baseline(path, 'it has no "findings" list')
    return [_entry(path, number, row) for number, row in enumerate(rows, 1)]


def serialize(entries: Sequence[Entry]) -> bytes:
    """Return the contents of a baseline file."""
    document = {_VERSION_KEY: VERSION, "findings": [asdict(entry) for entry in entries]}
    return (json.dumps(document, indent=2) + "\n").encode("ascii")


def _entry(path: Path, number: int, row: Any) -> Entry:
    def value(key: str, kind: type) -> Any:
        if not isinstance(row, dict) or not isinstance(row.get(key), kind):
            raise _not_a_baseline(path, f'finding {number} has no valid "{key}"')
        return row[key]

    if (severity := value("severity", str)) not in _SEVERITIES:
        raise _not_a_baseline(path, f"finding {number} has the severity {severity!r}")
    return Entry(
        value("file", str),
        value("function", str),
        value("rule", str),
        value("source", str),
        value("fingerprint", str),
        severity,
        value("fatal", bool),
        tuple(map(str, value("subjects", list))),
    )


def _not_a_baseline(path: Path, why: str) -> TracerecError:
    return TracerecError(
        f"{path} is not a tracerec baseline: {why}; repair it, or name a new file and pass "
        "--update-baseline"
    )
