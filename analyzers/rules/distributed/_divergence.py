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
from typing import Any

from ....replayer import torch_errors
from ....replayer.engine.observer import Observer
from ....replayer.engine.run import Process, Run
from ....replayer.state import collectives
from ....replayer.state.calls import TRAINING_CALLS, Call
from ....replayer.state.collectives import GroupHistory, GroupKey
from ....replayer.state.exit_status import SIGABRT
from ....replayer.state.rolling_hash import first_divergence
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine import endings

# One rank is replayed again for each distinct sequence of collectives. Each replay is a full pass
# over that rank, so their number is limited.
_MAX_EVIDENCE_REPLAYS = 8

# No watchdog gives up sooner. A rank that aborts within this time did so of its own accord.
_MIN_WATCHDOG_SECONDS = 1

CUT_SHORT = "the job ended before all ranks had issued the same collectives"


@dataclass(eq=False)
class Progress:
    """How far a rank had got in its training loop when it issued a collective.

    For a rank that never issued it, `call` is None and the rest describes the end of its trace.
    """

    call: Call[events.Collective] | None
    epoch: int | None = None  # the passes begun over the training loader, if there is one
    is_loader_exhausted: bool = False
    # Training forwards that no backward followed, as when the loop skips a batch.
    first_skipped_forward: Call[events.Forward] | None = None
    skipped_backwards: int = 0

    @property
    def is_training(self) -> bool:
        """Whether the collective is part of a step, and not of logging or validation."""
        enclosing = [self.call.enclosing(kind) for kind in TRAINING_CALLS] if self.call else []
        return any(call and getattr(call.event, "grad_enabled", True) for call in enclosing)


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
    because it waits elsewhere.
    """
    faults = (each for each in divergences if each.is_fault)
    waiting = {p for each in faults for side in each.present for p in side.processes}

    def priority(divergence: Divergence) -> int:
        if not divergence.is_fault:
            return 3
        if (absent := divergence.absent) is None:
            return 0
        return 2 if absent.representative in waiting else 1

    return min(divergences, key=priority)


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
    """Return whether the divergence is a fault, and not merely where the job was cut short.

    When a job is stopped from outside or one rank crashes, some ranks have always issued a few more
    collectives than others. So if the only difference is that some ranks issued nothing, it is a
    fault only if they finished their script, or were still alive while another rank waited.
    """
    absent = divergence.absent
    if absent is None or len(divergence.sides) > 2:
        return True
    missing = absent.representative
    ending = missing.ending
    if not missing.stream.closed and not ending.stalled:
        return False  # the call may be in the lost end of its trace
    if ending.failure is not None and not torch_errors.is_external(ending.failure):
        return False  # it crashed, and that is the finding
    others = (process for side in divergence.present for process in side.processes)
    return endings.finished(ending) or any(
        _waited_for(other, missing, divergence.group) for other in others
    )


def _waited_for(waiter: Process, missing: Process, group: GroupKey) -> bool:
    """Return whether `waiter` timed out or stalled while `missing` was still alive."""
    if waiter.ending.stalled and missing.ending.stalled:
        return True
    gave_up_at = _time_of_timeout(waiter, waiter.collectives.groups[group])
    died_at = missing.ending.ended_at if missing.ending.failed else None
    # A rank that died before the wait timed out has crashed, and is not merely late.
    return gave_up_at is not None and not (died_at and died_at < gave_up_at)


def _time_of_timeout(process: Process, group: GroupHistory) -> int | None:
    """Return when the process gave up waiting for its peers, or None if it did not.

    gloo raises an exception. NCCL raises nothing in Python: its watchdog aborts the process, which
    by then may have gone on to block at any later use of the device.
    """
    ending = process.ending
    if ending.failure is not None:
        failures = ending.failure.chain()
        return failures[-1].time if any(map(torch_errors.waited_for_peer, failures)) else None
    # The job may have shortened the group's timeout, and ran on for a part of it.
    least = 0 if group.recent[-1] is ending.last_seen else group.timeout / 2
    has_waited = ending.quiet / 1e6 >= max(least, _MIN_WATCHDOG_SECONDS)
    return ending.ended_at if ending.signal == SIGABRT and has_waited else None


def _replay_collectives(process: Process, key: GroupKey, positions: range) -> "_ProgressCollector":
    return Run.replay_again(process, lambda state: _ProgressCollector(state, key, positions))


class _ProgressCollector(Observer):
    """Records a rank's `Progress` at each of some positions in a group's collectives."""

    def __init__(self, state: State, key: GroupKey, positions: range) -> None:
        self.by_position: dict[int, Progress] = {}
        self._state, self._key, self._positions = state, key, positions
        self._awaiting_backward: Call[events.Forward] | None = None
        self._first_skipped: Call[events.Forward] | None = None
        self._skips = 0

    def on_call(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if isinstance(event, events.Forward) and event.grad_enabled and call.parent is None:
            # The same line runs again with no backward since, so the loop skipped one.
            previous = self._awaiting_backward
            if previous is not None and previous.event.stack == event.stack:
                self._record_skip(previous)
            self._awaiting_backward = call
        elif isinstance(event, events.Backward):
            self._awaiting_backward = None
        elif (group := state.collectives.groups.get(self._key)) and group.recent[-1] is call:
            position = group.history.count - 1
            if position in self._positions:
                self.by_position[position] = self.progress(call)

    def progress(self, call: Call[events.Collective] | None) -> Progress:
        """Return the rank's progress at the point that the replay has reached."""
        data = self._state.data
        loader = data.training
        if loader is None or loader.current is None:
            return Progress(call, None, False, self._first_skipped, self._skips)
        # A script may build a new loader for each epoch, so count all that this line built.
        epoch = sum(
            each.passes for each in data.loaders.values() if each.built.stack == loader.built.stack
        )
        if loader.current.ended and self._awaiting_backward is not None:
            self._record_skip(self._awaiting_backward)  # the epoch's last batch was skipped
            self._awaiting_backward = None
        return Progress(call, epoch, loader.current.ended, self._first_skipped, self._skips)

    def _record_skip(self, forward: Call[events.Forward]) -> None:
        self._first_skipped = self._first_skipped or forward
        self._skips += 1
