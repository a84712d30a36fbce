"""Finds the rules in a package, checks their declarations, and orders them."""

import importlib
import pkgutil
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from types import ModuleType

from .findings import is_generic
from .rule import Rule, RuleBase, RunRule


class RuleDefinitionError(Exception):
    """A rule is declared wrongly. This is a mistake in the rule's source, and not in a trace."""


def discover(package: str) -> list[type[RuleBase]]:
    """Import every module under the package, and return the rules they define, sorted by id."""
    path = importlib.import_module(package).__path__
    names = (module.name for module in pkgutil.walk_packages(path, f"{package}."))
    defined = (_rule_in(importlib.import_module(name)) for name in names)
    rules = {rule.id: rule for rule in defined if rule is not None}
    for rule in rules.values():
        _check_explains(rule, rules)
    return [rules[id] for id in sorted(rules)]


def in_checking_order(rules: Sequence[type[RunRule]]) -> list[type[RunRule]]:
    """Sort run rules so that each follows those that explain it, and the generic ones are last.

    A consequence is dropped only if its cause has already been found, and a generic rule such as
    `run/stalled` reports only what no specific rule accounts for.
    """
    causes = {rule: [cause for cause in rules if rule.id in cause.explains] for rule in rules}
    try:
        ordered = list(TopologicalSorter(causes).static_order())
    except CycleError as error:
        cycle = " -> ".join(rule.id for rule in error.args[1])
        raise RuleDefinitionError(f"`explains` forms a cycle: {cycle}") from None
    return sorted(ordered, key=lambda rule: is_generic(rule.id))


def _rule_in(module: ModuleType) -> type[RuleBase] | None:
    """Return the rule that the module defines, or None for a module of shared code."""
    rules = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, RuleBase)
        if value.__module__ == module.__name__
    ]
    if not rules:
        return None
    if len(rules) > 1:
        raise RuleDefinitionError(
            f"{module.__name__} defines {' and '.join(rule.__name__ for rule in rules)}; "
            "a rule's id is its path, so give each rule a file of its own"
        )
    # `python -OO` strips every docstring, this module's too.
    if __doc__ and not rules[0].page():
        raise RuleDefinitionError(
            f"{rules[0].id} has no docstring; write one, since it is the rule's manual page"
        )
    return rules[0]


def _check_explains(rule: type[RuleBase], rules: dict[str, type[RuleBase]]) -> None:
    if isinstance(rule.explains, str):
        raise RuleDefinitionError(f"{rule.id}: `explains` must be a tuple of ids; add a comma")
    allowed = (Rule, RunRule) if issubclass(rule, Rule) else (RunRule,)
    for id in rule.explains:
        if id not in rules:
            raise RuleDefinitionError(
                f"{rule.id} explains {id!r}, but there is no such rule; "
                "an id is a path with hyphens, such as 'optimizer/step-failed'"
            )
        if not issubclass(rules[id], allowed):
            kinds = " or a ".join(kind.__name__ for kind in allowed)
            raise RuleDefinitionError(f"{rule.id} explains {id!r}, but can only explain a {kinds}")
