"""Runs the rules over the replay of one process, and decides which could observe enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...replayer.engine.observer import Broadcast, Observer
from ...replayer.engine.recording import Recording
from ...replayer.engine.run import Process, ProcessReplay
from ...replayer.formatting import plural
from ...replayer.state.calls import Failure
from ...replayer.state.training_state import State
from ...traces.format.reader import Stream
from .coverage import EVENT_WRITER, Coverage, CoverageTracker, why_probe_is_off
from .findings import Severity
from .rule import RawFinding, Rule, RuleBase, Verdict


@dataclass
class ProcessResult:
    """All that is kept of one process after its replay. Rules are named by their ids."""

    process: Process
    findings: list[tuple[str, RawFinding]]
    # Pairs of a rule whose finding was folded into another's, and that other rule.
    explained: list[tuple[str, str]]
    # Empty for a launcher or a loader's worker, which never trains and so has no say.
    verdicts: dict[str, Verdict]


def check_process(
    rule_types: Sequence[type[RuleBase]], recording: Recording, stream: Stream
) -> ProcessResult:
    """Replay one process with a new instance of each `Rule` observing it.

    For the other kinds of rule, this only decides whether the process shows what they need.
    """
    runner = RuleRunner(rule_types)
    return runner.result(ProcessReplay(recording, stream, runner.start).finish())


class RuleRunner(Observer):
    """Owns the rules of one process, and keeps them from drawing conclusions across a gap.

    Many rules reason from absence, as in "no zero_grad came between these two steps". If events
    were lost, the zero_grad may be among them, and a rule that carried its history across the gap
    would report a fault that is not there. So at a gap each rule concludes on what it has seen,
    those findings are kept, and the rule is reset. A rule that `needs_whole_run` keeps nothing.
    After a gap no rule can count as passed, since the fault may have been in the missing part.

    A probe that fails is a gap that lasts to the end, for only the rules that need that probe.
    They keep what they found before the failure, and whatever they find later is discarded.
    """

    def __init__(self, rule_types: Sequence[type[RuleBase]]) -> None:
        self._rule_types = rule_types
        self._found_before_gaps: list[tuple[Rule, RawFinding]] = []

    def start(self, state: State) -> Observer:
        """Create the rules, and return the observer that the replay should report to."""
        self._state = state
        self._rules = [rule(state) for rule in self._rule_types if issubclass(rule, Rule)]
        self._tracker = CoverageTracker(state)
        return Broadcast([*self._rules, self._tracker, self])

    def on_gap(self, probe: str | None) -> None:
        for rule in self._rules:
            if probe in (None, EVENT_WRITER, *rule.probes):
                if not rule.needs_whole_run and not why_probe_is_off(self._state, rule.probes):
                    self._found_before_gaps += [(rule, finding) for finding in rule.conclude()]
                rule.reset_after_gap()

    def result(self, process: Process) -> ProcessResult:
        """Conclude, once the replay is over."""
        coverage, result = self._tracker.coverage(), ProcessResult(process, [], [], {})
        found = [pair for pair in self._findings() if not coverage.why_hidden(pair[0].needs)]
        for rule, finding in found:
            finding.is_final = rule.is_final(finding)
            if finding.failure is not None and _was_caught(finding.failure, self._state):
                finding.severity = Severity.NOTE
                finding.message += "; the job caught the error and went on"
        _fold_consequences(found, result)
        if process.rank is not None:
            result.verdicts = {rule.id: self._verdict(rule, coverage) for rule in self._rule_types}
            for rule in self._rules:
                unseen, no_occasion, _ = result.verdicts[rule.id]
                result.verdicts[rule.id] = Verdict(
                    unseen or rule.undecided,
                    no_occasion or _why_no_occasion(rule),
                    rule.measurement(),
                )
        return result

    def _findings(self) -> Iterator[tuple[Rule, RawFinding]]:
        yield from self._found_before_gaps
        for rule in self._rules:
            lacks_whole_run = rule.needs_whole_run and self._state.gaps
            if not (why_probe_is_off(self._state, rule.probes) or lacks_whole_run):
                yield from ((rule, finding) for finding in rule.conclude())

    def _verdict(self, rule: type[RuleBase], coverage: Coverage) -> Verdict:
        """Return what follows from the rule's `needs` alone."""
        probe_is_off = why_probe_is_off(self._state, rule.probes)
        absent = coverage.why_absent(rule.needs)
        # A value that a rule would have needed is no loss if it had no occasion anyway.
        unseen = coverage.why_unseen([f for f in rule.needs if not absent or f in coverage.absent])
        return Verdict(probe_is_off or coverage.why_hidden(rule.needs) or unseen, absent)


def _why_no_occasion(rule: Rule) -> str | None:
    if reason := rule.why_not_applicable():
        return reason
    updates = max((optimizer.updates for optimizer in rule.state.optimizers.all()), default=0)
    if updates < rule.min_updates:
        return f"it needs {plural(rule.min_updates, 'optimizer step')}, and the run has {updates}"
    return None


def _was_caught(failure: Failure, state: State) -> bool:
    """Return whether the job caught this exception and still trained."""
    fatal = state.ending.failure
    if fatal is not None and failure in fatal.chain():
        return False
    stepped_afterwards = state.step > failure.step
    finished_training = state.finished and state.step > 0
    return stepped_afterwards or finished_training


def _fold_consequences(found: list[tuple[Rule, RawFinding]], result: ProcessResult) -> None:
    """Keep the findings that no other explains, and list the rest as their causes' consequences.

    A consequence that is only a note, or that is about the cause's own exception, adds nothing to
    the cause and is dropped.
    """
    for rule, finding in found:
        for other, cause in found:
            if rule.id in other.explains and _accounts_for(cause, finding):
                result.explained.append((rule.id, other.id))
                is_new = finding.failure is None and not cause.has_consequences_as_evidence
                if is_new and finding.severity is not Severity.NOTE:
                    cause.consequences.append(finding.message)
                break
        else:
            result.findings.append((rule.id, finding))


def _accounts_for(cause: RawFinding, effect: RawFinding) -> bool:
    """Return whether two findings are about the same fault, given that their rules are related."""
    if effect.failure is not None:
        return effect.failure is cause.failure
    if effect.explains_death:
        return cause.explains_death
    if cause.severity is Severity.NOTE and effect.severity is not Severity.NOTE:
        return False  # a note must not hide an error or a warning
    if cause.parameters and effect.parameters:
        return bool(cause.parameters & effect.parameters)
    return True
