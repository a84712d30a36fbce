"""Compares each rank's weights with their copies on the first rank of their group."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ....replayer.engine.run import Process
from ....replayer.state.replicas import Basis, Copies, Ranks
from ....replayer.state.weight_digests import Digests


@dataclass(eq=False)
class Comparison:
    """Some weights of two ranks that should be equal. Each pair has the first rank's first.

    Those that differ only `at_exit` may have been changed on purpose, after training.
    """

    first: Process
    other: Process
    ranks: Ranks
    basis: Basis
    compared: int = 0
    drifted: list[tuple[Digests, Digests]] = field(default_factory=list)
    at_exit: list[tuple[Digests, Digests]] = field(default_factory=list)


def compare(ranks: dict[int, Process]) -> Iterator[Comparison]:
    for other in ranks.values():
        for copies in other.replicas.copies:
            first = next((ranks[rank] for rank in copies.ranks if rank in ranks), other)
            if first is not other:
                yield _compare(first, other, copies)


def _compare(first: Process, other: Process, copies: Copies) -> Comparison:
    found = Comparison(first, other, copies.ranks, copies.basis)
    for key, theirs in other.replicas.digests.items():
        ours = first.replicas.digests.get(key)
        if ours is None or not copies.parameters >> theirs.parameter & 1:
            continue
        if (last := ours.last_shared_with(theirs)) and _are_copies(ours, theirs, copies.basis):
            found.compared += 1
            if last[0] != last[1]:
                found.drifted.append((ours, theirs))
            elif ours.last.step == theirs.last.step and ours.last != theirs.last:
                found.at_exit.append((ours, theirs))
    return found


def _are_copies(ours: Digests, theirs: Digests, basis: Basis) -> bool:
    if basis <= Basis.REDUCED:
        return True
    if ours.first.digest != theirs.first.digest:
        return False
    has_moved = ours.trained is not None and ours.trained.digest != ours.first.digest
    return basis is not Basis.KEPT_EQUAL or (has_moved and ours.trained == theirs.trained)
