"""Traces a Python number in a loss back to the `item()` call that it came from.

A float does not say where it came from, so this goes by values. A number is taken for an `item()`
result times a weight if their ratio is the same in two steps in which both differ. A window with
only one step needs a round ratio instead, which happens by chance about once in a million.
"""

import math

from ..state.op_window import Window
from ..state.ops import Op
from .detach_points import ITEM_OP, Term

_MAX_ROUND_DIGITS = 3
_TOLERANCE = 1e-9


def source_of(term: Term, all_terms: list[Term], window: Window) -> Op | None:
    """Return the `item()` call behind a term that is a number. `all_terms` are the window's."""
    if not isinstance(number := term.value, float) or term.added_by is None or not number:
        return None
    items = [op for op in window.ops if op.name == ITEM_OP and op.reads_attached and op.value]
    line = term.added_by.event.stack
    others = [t.value for t in all_terms if t.added_by and t.added_by.event.stack == line]
    numbers = [each for each in others if isinstance(each, float) and each != number]
    for op in items:
        assert op.value is not None
        if not math.isfinite(ratio := number / op.value) or not ratio:
            continue
        again = [
            o.value for o in items if o.event.stack == op.event.stack and o.value and o is not op
        ]
        is_steady = any(_is_same(ratio, other / value) for other in numbers for value in again)
        if is_steady or (not _is_round(op.value) and (_is_round(ratio) or _is_round(1 / ratio))):
            return op
    return None


def _is_same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def _is_round(number: float) -> bool:
    return _is_same(number, float(f"{number:.{_MAX_ROUND_DIGITS}g}"))
