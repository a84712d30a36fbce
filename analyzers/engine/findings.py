"""What an analysis concludes. Every report format renders a `Report`."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from ...traces.records.definitions import Site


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
    """`step` is the first at which it happened, and `count` how often it did on one rank.

    It is `fatal` if the job failed of it. `ending` then tells of that failure without its cause.
    `subjects` tell it from another fault of its rule on its line.
    """

    rule: str
    severity: Severity
    message: str
    location: Site
    ranks: list[int]
    step: int
    count: int
    evidence: list[Evidence]
    fix: str
    fatal: bool = False
    ending: "Finding | None" = field(default=None, repr=False)
    subjects: set[str] = field(default_factory=set, repr=False)
    until: float = field(default=0, repr=False)  # the last step at which it may have happened

    @property
    def order(self) -> tuple[bool, bool, Severity, int]:
        """Root causes first."""
        is_note, is_generic = self.severity is Severity.NOTE, self.rule.startswith("run/")
        return is_note, is_generic, self.severity, self.step


class Reason(enum.Enum):
    """Why a finding is left out. The JSON report gives the name, in lower case."""

    SELECT = "not selected"
    IGNORE = "ignored"
    STEPS = "outside the chosen steps"
    COMMENT = "ignored by a comment"
    BASELINE = "in the baseline"


@dataclass(frozen=True)
class Suppressed:
    finding: Finding
    reason: Reason


@dataclass
class Report:
    """The findings of one run, and the rules that passed or could not be checked.

    `losses` and `doubts` are the released names of `missing_data` and `caveats`. `name` labels the
    run where several are analyzed separately.
    """

    findings: list[Finding]
    passed: list[str]
    not_checked: dict[str, str]
    ranks: int
    steps: int
    losses: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    name: str = ""
    suppressed: list[Suppressed] = field(default_factory=list)

    @property
    def missing_data(self) -> list[str]:
        """Why the trace is incomplete: one sentence for each part that is cut, damaged or absent."""
        return self.losses

    @property
    def caveats(self) -> list[str]:
        """Other warnings about the analysis, such as files that may be of different runs."""
        return self.doubts

    @property
    def complete(self) -> bool:
        return not self.missing_data

    @property
    def has_errors_or_warnings(self) -> bool:
        return any(finding.severity is not Severity.NOTE for finding in self.findings)

    @property
    def has_alarms(self) -> bool:
        """The released name of `has_errors_or_warnings`."""
        return self.has_errors_or_warnings

    @property
    def suppression(self) -> str:
        """A sentence on how many findings were left out and why. Empty if none was."""
        if not self.suppressed:
            return ""
        counts = Counter(each.reason for each in self.suppressed)
        why = ", ".join(f"{counts[reason]} {reason.value}" for reason in Reason if counts[reason])
        total = len(self.suppressed)
        sentence = f"{total} finding{'s' * (total > 1)} suppressed: {why}."
        is_hidden = not any(finding.fatal for finding in self.findings)
        if is_hidden and any(each.finding.fatal for each in self.suppressed):
            sentence += " The job failed, and that is suppressed too."
        return sentence
