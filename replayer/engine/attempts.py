"""Matches up the processes that ran together, in a job that was restarted or run several times.

A launcher's count of restarts is no guide. Each host's agent keeps its own, and does not count a
restart in which its ranks only rejoined.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Member(NamedTuple):
    """A process in a group. Its times are by its own host's clock, and `ended` may be infinite."""

    rank: int
    started: int
    ended: float


def match(members: Sequence[Member]) -> list[list[int]]:
    """Return the indices of the members of each attempt. All must have one world size."""
    order = sorted(range(len(members)), key=lambda index: members[index].started)
    in_order = [members[index] for index in order]
    every_rank_is_in_all = len(set(Counter(member.rank for member in members).values())) == 1
    numbers = _by_appearance(in_order) if every_rank_is_in_all else _by_time(in_order)
    attempts: dict[int, list[int]] = {}
    for index, number in zip(order, numbers, strict=True):
        attempts.setdefault(number, []).append(index)
    return list(attempts.values())


def _by_appearance(members: list[Member]) -> Iterator[int]:
    """The nth process of each rank ran with the nth of every other, however the clocks differ."""
    appearances: Counter[int] = Counter()
    for member in members:
        appearances[member.rank] += 1
        yield appearances[member.rank]


def _by_time(members: list[Member]) -> Iterator[int]:
    """A new attempt begins when a rank appears again, or after all of the last have ended."""
    number, ended = 0, 0.0
    ranks: set[int] = set()
    for member in members:
        if member.rank in ranks or member.started > ended:
            number, ranks, ended = number + 1, set(), 0
        ranks.add(member.rank)
        ended = max(ended, member.ended)
        yield number
