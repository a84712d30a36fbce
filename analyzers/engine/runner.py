"""Runs the rules over the replay of one process, and decides which could observe enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...replayer.engine.observer import Broadcast, Observer
from ...replayer.engine.run import Process, Recording, replay_process
from ...replayer.state.calls import Failure
from ...replayer.state.training_state import State
from ...traces.format.reader import Stream
from .findings import Severity
from .rule import RawFinding, Rule

# The name in traces of the recorder's event writer. Every probe writes through it, so every rule
# needs it.
_EVENT_WRITER = "ledger"


@dataclass
class ProcessResult:
    """All that is kept of one process after its replay. Rules are named by their ids."""

    process: Process
    findings: list[tuple[str, RawFinding]]
    # The rules that could not observe enough, each with the reason.
    unobservable: dict[str, str]
    # For every rule, why it had nothing to check, or None if it did apply.
    not_applicable: dict[str, str | None]


def check_process(
    rule_types: Sequence[type[Rule]], recording: Recording, stream: Stream
) -> ProcessResult:
    """Replay one process with a new instance of each rule observing it."""
    runner = RuleRunner(rule_types)
    process, _ = replay_process(recording, stream, runner.start)
    # A launcher or a loader's worker never trains, and must not make a rule count as not checked.
    trains = process.rank is not None
    unobservable = runner.unobservable() if trains else {}
    not_applicable = runner.not_applicable() if trains else {}
    return ProcessResult(process, runner.findings(), unobservable, not_applicable)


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

    def __init__(self, rule_types: Sequence[type[Rule]]) -> None:
        self._rule_types = rule_types
        self._rules: list[Rule] = []
        self._found_before_gaps: list[tuple[Rule, RawFinding]] = []
        self._has_gap = False

    def start(self, state: State) -> Observer:
        """Create the rules, and return the observer that the replay should report to."""
        self._rules = [rule_type(state) for rule_type in self._rule_types]
        return Broadcast([*self._rules, self])

    def on_gap(self, probe: str | None) -> None:
        for rule in self._rules:
            if probe in (None, _EVENT_WRITER, *rule.probes):
                if not rule.needs_whole_run and not _missing_probe(rule):
                    self._found_before_gaps += [(rule, finding) for finding in rule.conclude()]
                rule.reset_after_gap()
        if probe is None:
            self._has_gap = True

    def unobservable(self) -> dict[str, str]:
        """Return the ids of the rules that could not observe enough, each with the reason."""
        gap = "part of the trace is missing" if self._has_gap else None
        reasons = {
            rule.id: _missing_probe(rule) or _unsupported_setup(rule) or gap for rule in self._rules
        }
        return {id: reason for id, reason in reasons.items() if reason}

    def not_applicable(self) -> dict[str, str | None]:
        return {rule.id: rule.why_not_applicable() for rule in self._rules}

    def findings(self) -> list[tuple[str, RawFinding]]:
        """Return the root causes, each with its rule's id. Call it once, after the replay."""
        found = [pair for pair in self._found_before_gaps if not _unsupported_setup(pair[0])]
        for rule in self._rules:
            lacks_whole_run = rule.needs_whole_run and self._has_gap
            if not (_missing_probe(rule) or _unsupported_setup(rule) or lacks_whole_run):
                found += [(rule, finding) for finding in rule.conclude()]
        for rule, finding in found:
            if finding.failure is not None and _was_caught(finding.failure, rule.state):
                finding.severity = Severity.NOTE
                finding.message += "; the job caught the error and went on"
        return list(_fold_consequences(found))


def _missing_probe(rule: Rule) -> str | None:
    """Return which of the rule's probes failed or was off, as a reason for the report."""
    state = rule.state
    for probe in (*rule.probes, _EVENT_WRITER):
        if probe in state.probes_off:
            return f"the {probe} probe failed ({state.probes_off[probe]})"
        if probe not in state.definitions.probes:
            return f"the {probe} probe was off"
    return None


def _unsupported_setup(rule: Rule) -> str | None:
    """Return what about the job hides the events that the rule needs, even with all probes on."""
    state = rule.state
    if rule.reads_gradients and state.parameters.engine:
        return f"{state.parameters.engine} keeps the gradients"
    if rule.reads_gradients and state.calls.concurrent:
        return "several threads trained at once"
    if rule.needs_every_call and state.compiled_loop:
        return "torch.compile hides calls inside compiled functions"
    return None


def _was_caught(failure: Failure, state: State) -> bool:
    """Return whether the job caught this exception and still trained."""
    fatal = state.ending.failure
    if fatal is not None and failure in fatal.chain():
        return False
    stepped_afterwards = state.step > failure.step
    finished_training = state.finished and state.step > 0
    return stepped_afterwards or finished_training


def _fold_consequences(found: list[tuple[Rule, RawFinding]]) -> Iterator[tuple[str, RawFinding]]:
    """Yield the findings that no other explains, and list the rest as their causes' consequences.

    A consequence that is only a note, or that is about the cause's own exception, adds nothing to
    the cause and is dropped.
    """
    for rule, finding in found:
        causes = (
            cause
            for other, cause in found
            if rule.id in other.explains and _accounts_for(cause, finding)
        )
        if (cause := next(causes, None)) is None:
            yield rule.id, finding
        elif finding.severity is not Severity.NOTE and finding.failure is None:
            cause.consequences.append(finding.message)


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
