"""Reduces free text to the fixed phrases in it that the analysis reads."""

import re
from collections.abc import Iterable

from ...replayer.torch_errors import Phrase
from ...traces import ignore_comments
from .. import rules

REMOVED = "[removed]"


# The recorder's description of what holds leaked memory, up to the first name from the user's code.
_HOLDER_PREFIX = re.compile(
    r"an autograd graph|a reference cycle|objects"
    r"|a (list|dict|deque|set|defaultdict|OrderedDict) of [\d,]+ items"
    r"( in ((a|the) local variable|itertools\.cycle|the global variable|the attribute))?"
)

_ELLIPSIS = "..."


def message(text: str) -> str:
    """Scrub an exception message, giving `... out of memory ... Tried to allocate 2.00 GiB ...`."""
    found = _merged(m.span() for phrase in Phrase for m in re.finditer(phrase.value, text))
    if not found:
        return REMOVED if text else ""
    pieces = dict.fromkeys(text[start:end] for start, end in found)
    before = f"{_ELLIPSIS} " if found[0][0] > 0 else ""
    after = f" {_ELLIPSIS}" if found[-1][1] < len(text) else ""
    return before + f" {_ELLIPSIS} ".join(pieces) + after


def holder(text: str) -> str:
    """Scrub the holder of a leak, giving `a list of 120 items in the attribute [removed]`."""
    known = _HOLDER_PREFIX.match(text)
    if known is None:
        return REMOVED if text else ""
    return text if known.end() == len(text) else f"{known[0]} {REMOVED}"


def source(line: str) -> str:
    """Reduce a source line to its `# tracerec: ignore[...]` comment, with only real rule names."""
    ignored = ignore_comments.ignored_by(ignore_comments.split(line)[1])
    known = [name for name in ignored if _names_a_rule(name)]
    return f"# tracerec: ignore[{', '.join(known)}]" if known else ""


def _names_a_rule(name: str) -> bool:
    """Return whether `name` is a rule's id, its family, or its id without the family."""
    bare = name.removesuffix(ignore_comments.EVERY_RULE).removesuffix("/")
    return not bare or any(bare in (rule.id, *rule.id.split("/")) for rule in rules.ALL)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
