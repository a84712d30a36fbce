"""Sets every rule to watch one process, and decides which of them could see enough."""

from collections.abc import Iterator, Sequence

from ...replayer.engine.observer import Broadcast
from ...replayer.state.training_state import State
from .findings import Severity
from .rule import RawFinding, Rule

_LEDGER = "ledger"


class RuleRunner(Broadcast):
    def __init__(self, rule_types: Sequence[type[Rule]], state: State) -> None:
        self._state = state
        self._rules = [rule_type(state) for rule_type in rule_types]
        self._before_gaps: list[tuple[type[Rule], RawFinding]] = []
        self._has_gap = False
        self._connect()

    def _connect(self) -> None:
        Broadcast.__init__(self, list(self._rules))
        self.on_gap = self._lose_sight  # type: ignore[method-assign]

    def _lose_sight(self, probe: str | None) -> None:
        """Keep what each rule has found so far. After a gap, it starts again knowing nothing."""
        for index, rule in enumerate(self._rules):
            if probe is None or probe == _LEDGER or probe in rule.probes:
                if not rule.needs_whole_run and not self._missing_probe(rule):
                    self._before_gaps += [(type(rule), found) for found in rule.conclude()]
                self._rules[index] = type(rule)(self._state)
        self._has_gap |= probe is None
        self._connect()

    def blindness(self) -> dict[str, str]:
        """The rules that could not see enough, and why."""
        reasons = {
            rule.id: self._missing_probe(rule) or self._hidden(rule) or self._gap()
            for rule in self._rules
        }
        return {rule: reason for rule, reason in reasons.items() if reason}

    def idleness(self) -> dict[str, str | None]:
        return {rule.id: rule.why_not_applicable() for rule in self._rules}

    def diagnoses(self) -> list[tuple[type[Rule], RawFinding]]:
        """One for each cause."""
        found = [pair for pair in self._before_gaps if not self._hidden(pair[0])]
        for rule in self._rules:
            whole_run_lost = rule.needs_whole_run and self._has_gap
            if not (self._missing_probe(rule) or self._hidden(rule) or whole_run_lost):
                found += [(type(rule), diagnosis) for diagnosis in rule.conclude()]
        for _, diagnosis in found:
            if diagnosis.failure is not None and self._was_handled(diagnosis):
                diagnosis.severity = Severity.NOTE
                diagnosis.message += "; the job caught the error and went on"
        return list(_without_consequences(found))

    def _was_handled(self, diagnosis: RawFinding) -> bool:
        ending = self._state.ending
        if ending.failure is not None and diagnosis.failure in ending.failure.chain():
            return False
        assert diagnosis.failure is not None
        state = self._state
        return state.step > diagnosis.failure.step or (state.finished and state.step > 0)

    def _missing_probe(self, rule: Rule) -> str | None:
        state = self._state
        for probe in (*rule.probes, _LEDGER):
            if probe in state.probes_off:
                return f"the {probe} probe failed ({state.probes_off[probe]})"
            if probe not in state.definitions.probes:
                return f"the {probe} probe was off"
        return None

    def _hidden(self, rule: Rule | type[Rule]) -> str | None:
        state = self._state
        if rule.reads_gradients and state.parameters.engine:
            return f"{state.parameters.engine} keeps the gradients"
        if rule.reads_gradients and state.calls.concurrent:
            return "several threads trained at once"
        if rule.needs_every_call and state.compiled_loop:
            return "torch.compile hides calls inside compiled functions"
        return None

    def _gap(self) -> str | None:
        return "part of the trace is missing" if self._has_gap else None


def _without_consequences(
    found: list[tuple[type[Rule], RawFinding]],
) -> Iterator[tuple[type[Rule], RawFinding]]:
    for rule, diagnosis in found:
        causes = (
            cause
            for other, cause in found
            if rule.id in other.explains and _accounts_for(cause, diagnosis)
        )
        if (cause := next(causes, None)) is None:
            yield rule, diagnosis
        elif diagnosis.severity is not Severity.NOTE and diagnosis.failure is None:
            cause.consequences.append(diagnosis.message)


def _accounts_for(cause: RawFinding, effect: RawFinding) -> bool:
    if effect.failure is not None:
        return effect.failure is cause.failure
    if effect.explains_death:
        return cause.explains_death
    as_sure = cause.severity is not Severity.NOTE or effect.severity is Severity.NOTE
    unknown = not cause.parameters or not effect.parameters
    return as_sure and (unknown or bool(cause.parameters & effect.parameters))
