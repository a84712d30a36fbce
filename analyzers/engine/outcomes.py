"""Gives each rule of a run exactly one outcome: found, explained, passed or not checked."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .rule import Verdict


class Outcomes(NamedTuple):
    """The rules without a finding. `explained` maps each to the rule that found its cause."""

    passed: list[str]
    not_checked: dict[str, str]
    explained: dict[str, str]
    measured: dict[str, str]


class Verdicts:
    """Collects what each rule could say of each process.

    A rule passes if it had occasion in some process, and saw all that it needs in every one. Where
    processes give different reasons or figures, the first is kept.
    """

    def __init__(self) -> None:
        self._unseen: dict[str, str] = {}
        self._no_occasion: dict[str, str] = {}
        self._had_occasion: set[str] = set()
        self._measured: dict[str, str] = {}
        self._causes: dict[str, list[str]] = {}

    def add(self, rule: str, verdict: Verdict) -> None:
        self._note(rule, verdict)
        if verdict.no_occasion:
            self._no_occasion.setdefault(rule, verdict.no_occasion)
        else:
            self._had_occasion.add(rule)

    def add_for_run(self, rule: str, verdict: Verdict) -> None:
        """Add a verdict on the whole run, after those on its processes, which it overrules."""
        self._note(rule, verdict)
        if verdict.no_occasion:
            self._no_occasion[rule] = verdict.no_occasion
            self._had_occasion.discard(rule)

    def _note(self, rule: str, verdict: Verdict) -> None:
        if verdict.unseen:
            self._unseen.setdefault(rule, verdict.unseen)
        if verdict.measured and not verdict.no_occasion:
            self._measured.setdefault(rule, verdict.measured)

    def explain(self, rule: str, cause: str) -> None:
        """Note that what `rule` found is a consequence of what `cause` found."""
        if cause not in (causes := self._causes.setdefault(rule, [])):
            causes.append(cause)

    def outcomes(self, rules: Iterable[str], found: Collection[str], is_complete: bool) -> Outcomes:
        outcomes = Outcomes([], {}, {}, {})
        for rule in rules:
            if rule in found:
                continue
            if cause := self._root_cause(rule, found):
                outcomes.explained[rule] = cause
            elif reason := self._why_not_checked(rule, is_complete):
                outcomes.not_checked[rule] = reason
            else:
                outcomes.passed.append(rule)
                if rule in self._measured:
                    outcomes.measured[rule] = self._measured[rule]
        return outcomes

    def _root_cause(self, rule: str, found: Collection[str]) -> str | None:
        """Follow the causes, which may be consequences themselves, to one that has a finding."""
        chain = [rule]
        for effect in chain:
            chain += [cause for cause in self._causes.get(effect, ()) if cause not in chain]
        return next((cause for cause in chain if cause in found), None)

    def _why_not_checked(self, rule: str, is_complete: bool) -> str | None:
        if not is_complete:
            return "part of the trace is missing"
        if rule in self._unseen:
            return self._unseen[rule]
        if rule in self._causes:
            return f"it saw a fault that is left to {self._causes[rule][0]}"
        if rule in self._had_occasion:
            return None
        return self._no_occasion.get(rule, "no process trained")
