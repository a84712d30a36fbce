"""The findings that a project has accepted for now, so that only new ones fail its checks.

The file is committed, so every later release must read version 1. Keys may be added to it.
"""

import json
import os
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...traces import ignore_comments
from ...traces.errors import TracerecError
from ..engine.findings import Finding, Reason, Report, Severity, Suppressed
from .fingerprints import identity

VERSION = 1

_VERSION_KEY = "tracerec_baseline"
_SEVERITIES = {severity.label: severity for severity in Severity}


@dataclass(frozen=True, order=True)
class Entry:
    """With no line number, step or rank, it changes only when the fault does. Twins repeat it."""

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
            identity(finding),
            finding.severity.label,
            finding.fatal,
            tuple(sorted(finding.subjects)),
        )

    def covers(self, finding: Finding) -> bool:
        """Whether the fault at this place is no worse and no wider than the one accepted."""
        return (
            finding.severity >= _SEVERITIES[self.severity]
            and (self.fatal or not finding.fatal)
            and finding.subjects.issubset(self.subjects)
        )


def apply(entries: Sequence[Entry], report: Report) -> Report:
    accepted: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        accepted[entry.fingerprint].append(entry)
    twins = Counter(map(identity, report.findings))
    new, old = [], []
    for finding in report.findings:
        candidates = accepted[key := identity(finding)]
        covering = next((entry for entry in candidates if entry.covers(finding)), None)
        # With more twins than entries there is no telling which is the new one, so all are shown.
        if covering is None or twins[key] > len(candidates):
            new.append(finding)
            continue
        candidates.remove(covering)
        twins[key] -= 1
        old.append(Suppressed(finding, Reason.BASELINE))
    return replace(report, findings=new, suppressed=report.suppressed + old)


def updated(entries: Sequence[Entry], reports: Sequence[Report]) -> list[Entry]:
    """Today's findings, and the entries that these reports cannot show to be fixed."""
    found: Counter[Entry] = Counter()
    for report in reports:
        found |= Counter(map(Entry.of, report.findings))
    present = {entry.fingerprint for entry in found}
    checked = {rule for r in reports for rule in (*r.passed, *(f.rule for f in r.findings))}
    unseen = {
        identity(s.finding) for r in reports for s in r.suppressed if s.reason is Reason.STEPS
    }
    is_whole = all(report.complete for report in reports)
    kept = [
        entry
        for entry in entries
        if not is_whole or entry.rule not in checked or entry.fingerprint in unseen
        if entry.fingerprint not in present
    ]
    return sorted([*found.elements(), *kept])


def read(path: Path) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TracerecError(
            f"the baseline {path} does not exist; check the path, or make it with "
            "`tracerec analyze --update-baseline`"
        ) from None
    except OSError as error:
        raise TracerecError(f"the baseline {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _not_a_baseline(path, f"it is not JSON ({error})") from None
    version = document.get(_VERSION_KEY) if isinstance(document, dict) else None
    if type(version) is not int:
        raise _not_a_baseline(path, f'it has no "{_VERSION_KEY}" version')
    if version > VERSION:
        raise TracerecError(
            f"{path} is a baseline of version {version}, and this tracerec reads version "
            f"{VERSION}; upgrade tracerec"
        )
    if not isinstance(rows := document.get("findings"), list):
        raise _not_a_baseline(path, 'it has no "findings" list')
    return [_entry(path, number, row) for number, row in enumerate(rows, 1)]


def write(path: Path, entries: Sequence[Entry]) -> None:
    """All or nothing: the old file stays until the new one is safely on disk."""
    document = {_VERSION_KEY: VERSION, "findings": [asdict(entry) for entry in entries]}
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".baseline-{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("x", encoding="ascii") as file:
                file.write(json.dumps(document, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TracerecError(
            f"cannot write the baseline {path}: {error.strerror}; it is left as it was"
        ) from None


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
