"""The rules that a name in a flag, a setting or a comment stands for."""

import difflib
from collections import defaultdict
from collections.abc import Iterable

from ...traces.errors import TracerecError
from .. import rules


def _meanings() -> dict[str, set[str]]:
    meanings = defaultdict(set)
    for rule in rules.ALL:
        family, _, short = rule.id.partition("/")
        for name in (rule.id, short, family, f"{family}/", f"{family}/*"):
            meanings[name].add(rule.id)
    return dict(meanings)


_MEANINGS = _meanings()


def resolve(names: Iterable[str], where: str) -> frozenset[str]:
    """Each is a rule's id, with or without its family, or a whole family."""
    found: set[str] = set()
    for name in names:
        if name not in _MEANINGS:
            raise TracerecError(f"{where}: there is no rule {name!r}; {_hint(name)}")
        found |= _MEANINGS[name]
    return frozenset(found)


def _hint(name: str) -> str:
    candidates = [known for known in _MEANINGS if not known.endswith(("/", "*"))]
    for nearest in difflib.get_close_matches(name.lower(), candidates, n=1):
        (first, *others) = _MEANINGS[nearest]
        return f"did you mean {nearest if others else first}?"
    return "`tracerec explain` lists them"
