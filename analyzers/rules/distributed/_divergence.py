"""Finds the first collective at which the ranks of a process group diverged.

A backend matches collectives by order alone: the nth call on one member of a group pairs with the
nth call on every other. Where a rank ends up blocked says little about the fault, because NCCL and
`async_op=True` return before a collective completes, so a rank can run far past the call that went
wrong. This module therefore compares the sequences of collectives that the ranks issued.

Those sequences are too long to keep for every rank. The replay keeps only a rolling hash of each,
with checkpoints, which narrows the first difference down to a range of positions. Ranks with equal
hashes issued the same calls, so one of them stands for all: it is replayed a second time to collect
its calls in that range. The first position at which those calls differ is the divergence.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ....replayer import torch_errors
from ....replayer.engine.run import Process, Run
from ....replayer.state import collectives
from ....replayer.state.calls import Call
from ....replayer.state.collectives import GroupHistory, GroupKey
from ....replayer.state.rolling_hash import first_divergence
from ....traces.records import events
from . import _waiting
from ._progress import Progress, ProgressCollector

# One rank is replayed again for each distinct sequence of collectives. Each replay is a full pass
# over that rank, so their number is limited.
_MAX_EVIDENCE_REPLAYS = 8

CUT_SHORT = "the job ended before all ranks had issued the same collectives"


@dataclass(eq=False)
class Side:
    """The ranks that did the same thing at a divergence. `progress` is that of the first."""

    processes: list[Process]
    progress: Progress

    @property
    def call(self) -> Call[events.Collective] | None:
        """The collective that these ranks issued, or None if they issued no more."""
        return self.progress.call

    @property
    def representative(self) -> Process:
        """The rank whose events are shown as evidence for the whole side."""
        return self.processes[0]


@dataclass(eq=False)
class Divergence:
    """The first position in a group's sequence of collectives at which its ranks disagree."""

    group: GroupKey
    position: int
    sides: list[Side]  # the largest first
    processes: list[Process] = field(default_factory=list)  # every rank of the job
    is_fault: bool = True  # and not merely where the job was cut short

    @property
    def absent(self) -> Side | None:
        """The side that issued no collective at this position, if there is one."""
        return next((side for side in self.sides if side.call is None), None)

    @property
    def present(self) -> list[Side]:
        """The sides that issued a collective at this position."""
        return [side for side in self.sides if side.call is not None]


# Two rules ask for the same run in turn, and the replays are costly.
@functools.lru_cache(1)
def find(run: Run) -> list[Divergence]:
    """Return the root divergence of each attempt (each launch or restart) that has any."""
    found = []
    for ranks in run.attempts():
        observed = {rank: p for rank, p in ranks.items() if p.observed("collectives")}
        keys = dict.fromkeys(key for p in observed.values() for key in p.collectives.groups)
        if divergences := [each for key in keys if (each := _find_in_group(key, observed))]:
            root = _root_cause(divergences)
            root.processes = list(ranks.values())
            found.append(root)
    return found


def _root_cause(divergences: list[Divergence]) -> Divergence:
    """Choose, among the divergences of several groups, the one that led to the others.

    A rank that is blocked in one group goes missing from all its other groups. So conflicting calls
    come first, then a rank that is missing for a reason of its own, and last a rank that is missing
    because it waits elsewhere. If two wait for each other, the one that ran ahead is to blame, or
    else the one that is not in a training step.
    """
    faults = (each for each in divergences if each.is_fault)
    waiting = {p for each in faults for side in each.present for p in side.processes}

    def priority(divergence: Divergence) -> int:
        if not divergence.is_fault:
            return 5
        if (absent := divergence.absent) is None:
            return 0
        if absent.representative not in waiting:
            return 1
        present = divergence.present[0]
        if _batches(absent.representative) > _batches(present.representative):
            return 2
        return 4 if present.progress.is_training else 3

    return min(divergences, key=priority)


def _batches(process: Process) -> int:
    return process.data.training.batches if process.data.training else 0


def _find_in_group(key: GroupKey, ranks: dict[int, Process]) -> Divergence | None:
    members = [ranks[rank] for rank in key.ranks if rank in ranks]
    groups = {process: process.collectives.groups.get(key) or GroupHistory() for process in members}
    positions = first_divergence([group.history for group in groups.values()])
    if positions is None:
        return _find_size_mismatch(key, groups)
    replays = [
        (processes, _replay_collectives(processes[0], key, positions))
        for processes in _distinct_sequences(groups)
    ]
    for position in positions:
        sides: dict[object, Side] = {}
        for processes, collector in replays:
            progress = collector.by_position.get(position) or collector.progress(None)
            signature = collectives.signature(progress.call.event) if progress.call else None
            sides.setdefault(signature, Side([], progress)).processes.extend(processes)
        if len(sides) > 1:
            divergence = Divergence(key, position, _largest_first(sides.values()))
            divergence.is_fault = _is_fault(divergence)
            return _find_size_mismatch(key, groups) or divergence
    return None


def _distinct_sequences(groups: dict[Process, GroupHistory]) -> list[list[Process]]:
    """Group the ranks by their sequence of collectives, and return the groups worth replaying.

    Those are the rarest, since the faulty rank is in one of them, and the most common, which shows
    what the other ranks did.
    """
    by_hash: dict[tuple[int, int], list[Process]] = {}
    for process, group in groups.items():
        by_hash.setdefault((group.history.count, group.history.digest), []).append(process)
    *rare, most_common = sorted(by_hash.values(), key=len)
    return [*rare[: _MAX_EVIDENCE_REPLAYS - 1], most_common]


def _largest_first(sides: Iterable[Side]) -> list[Side]:
    return sorted(sides, key=lambda side: -len(side.processes))


def _find_size_mismatch(key: GroupKey, groups: dict[Process, GroupHistory]) -> Divergence | None:
    """Find an all_gather in which the ranks passed different sizes and one of them failed.

    Different sizes can be valid there, so the hashes leave them out, and they count as a fault only
    after such a failure.
    """
    failed = [group for process, group in groups.items() if _failed_in_group(process, group)]
    for position in {group.history.count - 1 for group in failed}:
        sides: dict[int, Side] = {}
        for process, group in groups.items():
            call = group.call_at(position)
            if call is None or call.event.operation != "allgather":
                break
            size = collectives.elements(call.event)
            sides.setdefault(size, Side([], Progress(call))).processes.append(process)
        else:
            if len(sides) > 1:
                return Divergence(key, position, _largest_first(sides.values()))
    return None


def _failed_in_group(process: Process, group: GroupHistory) -> bool:
    """Return whether the process failed in its last collective on this group."""
    ending = process.ending
    if not ending.failed or not group.recent:
        return False
    if ending.failure is not None and not torch_errors.is_distributed(ending.failure):
        return False
    return ending.last_seen is group.recent[-1]


def _is_fault(divergence: Divergence) -> bool:
    absent = divergence.absent
    if absent is None or len(divergence.sides) > 2:
        return True
    others = (process for side in divergence.present for process in side.processes)
    waiters = [(other, other.collectives.groups[divergence.group]) for other in others]
    return _waiting.is_missed(absent.representative, waiters)


def _replay_collectives(process: Process, key: GroupKey, positions: range) -> ProgressCollector:
    return Run.replay_again(process, lambda state: ProgressCollector(state, key, positions))
