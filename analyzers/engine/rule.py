"""The base classes of rules, and the raw findings that rules report.

Most rules subclass `Rule`, which follows one process event by event. A rule that compares
processes with one another subclasses `RunRule`.
"""

import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ...replayer.engine.observer import Observer
from ...replayer.engine.run import Process, Run
from ...replayer.state.calls import Failure, Location
from ...replayer.state.definitions import Mask
from ...replayer.state.training_state import State
from .facts import Fact
from .findings import Finding, Severity

# One faulty line is enough to act on, and a job that generates code could have thousands.
_MAX_FINDINGS_PER_RULE = 64
_MAX_TRACKED_SITES = 256


class RawEvidence(NamedTuple):
    """One event that supports a raw finding. The report prints `note` beside the line of `at`."""

    at: Location  # a `Call`, an `Op` and a `Failure` are all locations
    note: str
    process: Process | None = None  # set only if the event is from another process


@dataclass(eq=False)
class RawFinding:
    """A fault in one process, before it is merged with the same fault on other ranks.

    `message` says what went wrong, `at` is the call that the user should change, `evidence` lists
    the events that show the fault, and `fix` says what to do. The other fields are optional.
    """

    severity: Severity
    message: str
    at: Location
    evidence: list[RawEvidence]
    fix: str
    # The affected parameters. Findings about different parameters never explain each other.
    parameters: Mask = 0
    # The exception that the fault raised. If it ended the job, `run/crashed` stays silent. If the
    # job caught it and kept training, the finding becomes a note.
    failure: Failure | None = None
    # Whether the fault ended the process, even with no exception, as with a signal or a hang.
    explains_death: bool = False
    # The number of occurrences, and the step of the last repeat. `Rule.report` maintains both.
    count: int = 1
    last_step: int | None = None
    # The messages of the findings that this one explains. The engine fills it in.
    consequences: list[str] = field(default_factory=list)
    # Whether its own evidence describes those already.
    has_consequences_as_evidence: bool = False
    # What `Rule.is_final` says of it. The engine fills it in.
    is_final: bool = False
    # For a `RunRule`: the other processes that the same fault affects.
    involves: list[Process] = field(default_factory=list)


class Verdict(NamedTuple):
    """Why a rule's silence proves nothing: it could not see enough, or had nothing to check."""

    unseen: str | None = None
    no_occasion: str | None = None
    measured: str | None = None  # what a pass would mean, in figures


class RuleBase:
    """What every kind of rule has: an id, a manual page, and the declarations below.

    Each rule has a file of its own under `rules/`, and the file's path is the rule's id. The
    rule's docstring is its manual page, in Markdown, which `tracerec explain` prints. The first
    line is the summary.
    """

    id: ClassVar[str]

    # What the rule reads from a trace. Unless a process shows all of it, the rule does not pass;
    # `coverage` says when its findings are dropped too. If the job never did one of these things,
    # the first such is the reason given.
    needs: ClassVar[tuple[Fact, ...]] = ()

    # The probes that record those facts.
    probes: ClassVar[tuple[str, ...]]

    # The ids of the rules that report consequences of this rule's fault. When both find something,
    # the report keeps only the cause. A `Rule` may name any `Rule` or `RunRule`. A `RunRule` may
    # name only a `RunRule`, because it runs after the others' findings are final.
    explains: ClassVar[tuple[str, ...]] = ()

    # The ids of the rules whose later findings may follow from this one's, though that cannot be
    # shown. Both are reported, and this one first even if it is less severe.
    may_cause: ClassVar[tuple[str, ...]] = ()

    # Whether the rule points at the same line, such as the optimizer's, whichever layer is
    # affected. A baseline then tells its findings apart by the layers of `RawFinding.parameters`.
    is_about_layers: ClassVar[bool] = False

    # Why the rule left a possible fault undecided, if it did.
    undecided: str | None = None

    def __init_subclass__(cls) -> None:
        """Derive the id from the path: `optimizer/step_failed.py` is `optimizer/step-failed`."""
        cls.id = "/".join(cls.__module__.split(".")[-2:]).replace("_", "-")
        cls.probes = tuple(dict.fromkeys(p for fact in cls.needs for p in fact.value.probes))

    def measurement(self) -> str | None:
        """Return what the rule verified, in figures, for the report to show if the rule passes."""
        return None

    def cannot_tell(self, reason: str) -> None:
        """Keep the rule from passing, because it met something that it could not judge."""
        self.undecided = self.undecided or reason

    @classmethod
    def page(cls) -> str:
        """Return the rule's manual page, in Markdown."""
        return inspect.cleandoc(cls.__doc__ or "")

    @classmethod
    def summary(cls) -> str:
        """Return the first line of the manual page."""
        return cls.page().partition("\n")[0]


class Rule(RuleBase, Observer):
    """A rule that follows the replay of one process. Each process gets its own instance.

    To write one:

    1. Write the docstring, which is the rule's manual page, and list the facts that it `needs`.
    2. Override the `on_*` methods of `Observer` for the events of interest. When one is called,
       `self.state` describes the process just after that event.
    3. Call `report` from those methods. If the rule can only decide at the end, collect what it
       needs in attributes that `prepare` creates, and yield the findings from `conclude`. If a
       fault must recur to count, keep a `recurrence.Recurrences` table there, and no counter.
    4. Override `why_not_applicable` if a job can show all those facts, and give it no occasion.

    The smallest rule looks like this:

        class SkippedUpdate(Rule):
            '''The summary, which is also the first line of the manual page.'''

            needs = (Fact.UPDATES,)

            def on_update(self, update: Update) -> None:
                if is_faulty(update):
                    evidence = [RawEvidence(update.call, "what happened here")]
                    finding = RawFinding(Severity.WARNING, "fault", update.call, evidence, "fix")
                    self.report(update.call.stack, finding)

    A rule need not handle gaps in the trace, probes that were off, values that never arrived or
    other ranks. The engine does that from the declarations.

    Keep all state in attributes, and not in globals: most steps of a long run are folded, which
    has the same effect on attributes as calling the methods. A rule that grows a list or formats a
    number in every step is still correct, but makes all analysis slower. See `replayer.foldable`.
    """

    # A run with fewer optimizer steps is too short for the rule to fire, so it does not pass.
    min_updates: ClassVar[int] = 0

    # Whether the rule reports that something never happened. If so, a gap anywhere in the trace
    # discards its findings, because the missing event could be in the gap.
    needs_whole_run: ClassVar[bool] = False

    # Whether one rank's fault reaches the others, which then show it too. If so, override
    # `across_ranks`, to tell the rank where it began from those that it spread to.
    spreads: ClassVar[bool] = False

    def __init__(self, state: State) -> None:
        self.state = state
        self._findings_by_key: dict[Hashable, RawFinding] = {}
        self.prepare()

    def reset_after_gap(self) -> None:
        """Drop all that the rule has collected. The engine calls this; do not override it."""
        self._findings_by_key = {}
        self.prepare()

    def prepare(self) -> None:
        """Create every attribute of the rule's own. Override this, and not `__init__`.

        It is called before the first event, and again after each gap in the trace.
        """

    def why_not_applicable(self) -> str | None:
        """Return why the process gave this rule nothing to check, or None if it did.

        It is called after the replay. It only decides whether a rule without findings is listed
        as passed, or as not checked with this reason; it never hides a finding.
        """
        return None

    def report(self, key: Hashable, finding: RawFinding) -> None:
        """Record a finding, or count one more occurrence if this key was reported before.

        The key says which occurrences are the same fault, and is usually the stack of the faulty
        call. A fault that repeats in every step thus gives one finding, the first, with a count.
        """
        if not self.seen_again(key) and len(self._findings_by_key) < _MAX_FINDINGS_PER_RULE:
            self._findings_by_key[key] = finding

    def has_room(self, table: Collection[Hashable], key: Hashable) -> bool:
        """Return whether a table with an entry for each call site may take this key."""
        if key in table or len(table) < _MAX_TRACKED_SITES:
            return True
        self.cannot_tell(f"it follows only {_MAX_TRACKED_SITES} call sites, and the job has more")
        return False

    def seen_again(self, key: Hashable, times: int = 1) -> bool:
        """Count further occurrences of a reported key, and return False if the key is new.

        Call it before `report` to avoid building a finding that would be thrown away.
        """
        if (finding := self._findings_by_key.get(key)) is not None:
            finding.count += times
            finding.last_step = self.state.step
        return finding is not None

    def conclude(self) -> Iterator[RawFinding]:
        """Yield the rule's findings: by default, those that were passed to `report`.

        It is called at the end of the replay, and just before each gap. Override it to decide from
        what the rule collected, or to filter `super().conclude()`.
        """
        yield from self._findings_by_key.values()

    def is_final(self, finding: RawFinding) -> bool:
        """Return whether a finding would stand however the run went on, so that it can stop a job.

        That holds for what a rule `report`s and does not review. Whether a job catches an exception
        shows only later.
        """
        is_reviewed = type(self).conclude is not Rule.conclude or self.needs_whole_run
        return not (is_reviewed or finding.failure or finding.explains_death)

    @classmethod
    def across_ranks(cls, found: list[tuple[Process, Any]]) -> list[tuple[Process, RawFinding]]:
        """Choose among the findings of all processes, for a rule whose fault `spreads`."""
        raise NotImplementedError


class RunRule(RuleBase):
    """A rule that compares processes, after all of them have been replayed. Override `check`.

    It reads the summaries in `self.run.processes`. Where a summary lacks the details for the
    evidence, `Run.replay_again` replays that one process a second time. `self.explained` maps
    each process whose failure an earlier finding accounts for to that finding.
    """

    def __init__(self, run: Run, explained: Mapping[Process, Finding]) -> None:
        self.run = run
        self.explained = explained
        self.deferred_to: list[str] = []

    def defer_to(self, rule: str) -> None:
        """Leave a fault that this rule saw to the rule that reports its cause."""
        self.deferred_to.append(rule)

    def why_not_applicable(self) -> str | None:
        """Return why the run gave this rule nothing to check. By default it needs two ranks."""
        if any(len(ranks) > 1 for ranks in self.run.attempts()):
            return None
        return (
            "no ranks shared a group" if len(self.run.ranks) > 1 else "only one rank was recorded"
        )

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        """Yield each finding, with the process that its location and evidence belong to.

        It is called even if some processes have gaps or lack a probe, since the others can still
        be compared. Leave out a process unless `process.observed(*self.probes)` is true.
        """
        raise NotImplementedError

    def data_parallel_groups(self) -> Iterator[list[Process]]:
        """Yield each group of two or more fully observed ranks that reduce gradients together."""
        for ranks in self.run.attempts():
            groups = {group for p in ranks.values() for group in p.replicas.data_parallel}
            for peers in _connected(groups):
                recorded = [ranks[rank] for rank in sorted(peers) if rank in ranks]
                group = [process for process in recorded if process.observed(*self.probes)]
                if len(group) > 1:
                    yield group


def _connected(groups: Collection[tuple[int, ...]]) -> list[set[int]]:
    """Join the groups that share a rank, as the two dimensions of hybrid sharding do."""
    joined: dict[int, set[int]] = {}
    for group in sorted(groups):
        parts = {id(joined[rank]): joined[rank] for rank in group if rank in joined}
        whole = max(parts.values(), key=len, default=set())
        added = set(group).union(*(part for part in parts.values() if part is not whole))
        whole |= added
        joined.update(dict.fromkeys(added, whole))
    return list({id(ranks): ranks for ranks in joined.values()}.values())
