"""The rules' pages, for `tracerec explain` and for docs/."""

from collections.abc import Sequence

from ...analyzers.engine.rule import RuleBase


def page(rule: type[RuleBase]) -> str:
    return f"# {rule.id}\n\n{rule.page()}\n"


def listing(rules: Sequence[type[RuleBase]]) -> str:
    width = max(len(rule.id) for rule in rules)
    return "".join(f"{rule.id:{width}}  {rule.summary().replace('`', '')}\n" for rule in rules)
