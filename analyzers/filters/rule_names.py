"""Resolves the rule names in flags, settings and ignore comments to rule ids."""

import difflib
from collections import defaultdict
from collections.abc import Iterable

from ...traces.errors import TracerecError
from .. import rules


def _rule_ids_by_name() -> dict[str, set[str]]:
    rule_ids = defaultdict(set)
    for rule in rules.ALL:
        family, _, short = rule.id.partition("/")
        for name in (rule.id, short, family, f"{family}/", f"{family}/*"):
            rule_ids[name].add(rule.id)
    return dict(rule_ids)


_RULE_IDS_BY_NAME = _rule_ids_by_name()


def resolve(names: Iterable[str], where: str) -> frozenset[str]:
    """Return the ids of the named rules. `where` says where the names came from, for an error.

    A name is a rule's id, with or without its family, or a whole family.
    """
    found: set[str] = set()
    for name in names:
        if name not in _RULE_IDS_BY_NAME:
            raise TracerecError(f"{where}: there is no rule {name!r}; {_hint(name)}")
        found |= _RULE_IDS_BY_NAME[name]
    return frozenset(found)


def _hint(name: str) -> str:
    candidates = [known for known in _RULE_IDS_BY_NAME if not known.endswith(("/", "*"))]
    for nearest in difflib.get_close_matches(name.lower(), candidates, n=1):
        (first, *others) = _RULE_IDS_BY_NAME[nearest]
        return f"did you mean {nearest if others else first}?"
    return "`tracerec explain` lists them"
