"""What an analysis concludes. Every report format renders a `Report`."""

import enum
from dataclasses import dataclass, field

from ..traces.definitions import Site


class Severity(enum.IntEnum):
    """Certainty: the trace proves harm, it is almost never intended, or it could be deliberate."""

    ERROR = 0
    WARNING = 1
    NOTE = 2

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Evidence:
    site: Site
    rank: int
    step: int
    note: str


@dataclass
class Finding:
    """`step` is the first at which it happened, and `count` how often it did on one rank."""

    rule: str
    severity: Severity
    message: str
    location: Site
    ranks: list[int]
    step: int
    count: int
    evidence: list[Evidence]
    fix: str


@dataclass
class Report:
    """`losses` say why the trace is incomplete, and `doubts` why it may not be one run."""

    findings: list[Finding]
    passed: list[str]
    not_checked: dict[str, str]
    ranks: int
    steps: int
    losses: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return not self.losses

    @property
    def has_alarms(self) -> bool:
        return any(finding.severity is not Severity.NOTE for finding in self.findings)
