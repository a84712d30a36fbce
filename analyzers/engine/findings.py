"""The results of an analysis. Every output format renders a `Report`."""

import enum
import importlib
from collections import Counter
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ...replayer.engine.run import EventId
from ...traces.records.definitions import Site


def is_generic(rule: str) -> bool:
    """Return whether the rule with this id only says that a job failed, and not why."""
    return rule.startswith("run/")


class Severity(enum.IntEnum):
    """How certain it is that a finding is a fault. The most certain sorts first."""

    ERROR = 0  # the trace proves harm
    WARNING = 1  # the pattern is almost never intended
    NOTE = 2  # the pattern could be deliberate

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Evidence:
    """One event that supports a finding: where and when it happened, and what it was.

    `library` is the line of an installed package that acted on behalf of the user's `site`, if any.
    `event_id` is private.
    """

    site: Site
    rank: int
    step: int
    note: str
    library: Site | None = None
    event_id: EventId | None = field(default=None, repr=False, compare=False)


@dataclass
class Finding:
    """One fault: what one rule found at one source line, on any number of ranks.

    `step` is the first step at which the fault occurred, and `until` the last at which it may
    have. `count` is the highest number of occurrences on one rank.

    A finding is `fatal` if the job failed because of it. `ending` is then a `run/crashed` finding
    for the same failure, which takes this finding's place if the user suppresses it.

    `subjects` name what the fault concerns, such as a layer. A baseline uses them to tell this
    fault from a new one that the same rule finds at the same line.

    `library` is the line of an installed package to which `--user-code` would move the location.

    `raised` means that the fault raised an exception, and `is_final` that the finding would stand
    however the run went on.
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
    until: float = field(default=0, repr=False)
    library: Site | None = None
    raised: bool = field(default=False, repr=False)
    is_final: bool = field(default=False, repr=False)
    event_id: EventId | None = field(default=None, repr=False, compare=False)
    worst_effect: Severity = field(default=Severity.NOTE, repr=False)  # of those it may have caused

    @property
    def order(self) -> tuple[bool, bool, Severity, int]:
        """The sort key that puts likely root causes first, and notes last."""
        severity = min(self.severity, self.worst_effect)
        return self.severity is Severity.NOTE, is_generic(self.rule), severity, self.step


def _text_report() -> ModuleType:
    """Return the renderer, which imports this module."""
    return importlib.import_module("..report_text", __package__)


class Reason(enum.Enum):
    """Why a finding is suppressed. The JSON report gives the member's name, in lower case."""

    SELECT = "not selected"
    IGNORE = "ignored"
    STEPS = "outside the chosen steps"
    COMMENT = "ignored by a comment"
    BASELINE = "in the baseline"


@dataclass(frozen=True)
class Suppressed:
    """A finding that the user's settings leave out of the report."""

    finding: Finding
    reason: Reason


@dataclass
class Report:
    """The findings of one run, and the outcome of every rule.

    Each rule is in exactly one of `found`, `explained`, `passed` and `not_checked`. `explained`
    maps a rule to the one that found its cause, and `not_checked` to the reason. `measured` says
    what some of the rules that passed have verified, in the figures of the first rank.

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
    explained: dict[str, str] = field(default_factory=dict)
    measured: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(_text_report().render(self))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return str(_text_report().render_html(self))

    @property
    def found(self) -> list[str]:
        """The rules that have a finding, even a suppressed one, unless they were left out."""
        rules = {each.rule for each in (*self.findings, *(s.finding for s in self.suppressed))}
        return sorted(rules - self.not_checked.keys() - self.explained.keys())

    @property
    def missing_data(self) -> list[str]:
        """One sentence for each part of the trace that is truncated, damaged or absent."""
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
        sentence = f"{total} {'findings' if total > 1 else 'finding'} suppressed: {why}."
        shows_failure = any(finding.fatal for finding in self.findings)
        if not shows_failure and any(each.finding.fatal for each in self.suppressed):
            sentence += " The job failed, and that is suppressed too."
        return sentence
