"""Aids for code that runs in every step. Without them it is as correct, but prevents folding."""

import math


class Accumulator:
    """A summary of many numbers, whose methods branch on their values.

    Folding calls the methods for each skipped step, and does not look inside. They take numbers,
    and tuples or lists of them, and return None unless the step needs attention. The attributes are
    for reading on rare occasions only, such as the end of the replay.
    """


def is_within(number: int, span: range) -> bool:
    """Like `number in span`, which compares anything but an `int` with every member."""
    return span.start <= number < span.stop


def is_finite(number: float) -> bool:
    """Like `math.isfinite`, which is written in C, where folding cannot follow a number."""
    return abs(number) < math.inf
