"""Finds where the ranks of a job first parted ways on a process group.

It goes by the order in which each issued its collectives, so it does not matter where a rank
happened to block, nor whether the backend returns before a collective completes.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....replayer import torch_errors
from ....replayer.engine.observer import Observer
from ....replayer.engine.run import Process, Run
from ....replayer.state import collectives
from ....replayer.state.calls import TRAINING_CALLS, Call, Location
from ....replayer.state.collectives import GroupHistory, GroupKey
from ....replayer.state.rolling_hash import first_divergence
from ....replayer.state.training_state import State
from ....traces.records import events

# Ranks with the same history are replayed again through one of them. So many histories are.
_MAX_REVISITS = 8


@dataclass(eq=False)
class Standing:
    """Where a rank stood as it issued a collective or, with no `call`, at its end."""

    call: Call[events.Collective] | None
    epoch: int | None = None  # passes over the loader that trains
    is_exhausted: bool = False  # that loader
    skipped: Call[events.Forward] | None = (
        None  # the first training forward that no backward followed
    )
    skips: int = 0

    @property
    def is_training(self) -> bool:
        """Whether the collective is part of a step, and not of logging or validation."""
        around = [self.call.enclosing(kind) for kind in TRAINING_CALLS] if self.call else []
        return any(call and getattr(call.event, "grad_enabled", True) for call in around)


@dataclass(eq=False)
class Side:
    processes: list[Process]
    standing: Standing

    @property
    def speaker(self) -> Process:
        return self.processes[0]


@dataclass(eq=False)
class Parting:
    """At this position in the group's collectives, each side did something else, or nothing."""

    group: GroupKey
    position: int
    sides: list[Side]  # the largest first
    processes: list[Process] = field(default_factory=list)  # of the whole job

    @property
    def absent(self) -> Side | None:
        return next((side for side in self.sides if side.standing.call is None), None)


@functools.lru_cache(1)
def find(run: Run) -> list[Parting]:
    """For each attempt, the one that led to any others."""
    found = []
    for ranks in run.attempts():
        whole = {rank: p for rank, p in ranks.items() if p.observed("collectives")}
        keys = dict.fromkeys(key for p in whole.values() for key in p.collectives.groups)
        partings = [parting for key in keys if (parting := _part(key, whole))]
        waiting = {p for one in partings for s in one.sides if s.standing.call for p in s.processes}

        def is_secondary(parting: Parting, waiting: set[Process] = waiting) -> tuple[bool, bool]:
            absent = parting.absent
            return absent is not None, absent is not None and absent.speaker in waiting

        if partings:
            found.append(min(partings, key=is_secondary))
            found[-1].processes = list(ranks.values())
    return found


def where(process: Process) -> Location | None:
    """Where it stood in a stall or, failing that, its last call."""
    ending = process.ending
    return ending.stall if ending.stall and ending.stall.stack else ending.last_seen


def _part(key: GroupKey, ranks: dict[int, Process]) -> Parting | None:
    members = [ranks[rank] for rank in key.ranks if rank in ranks]
    groups = {process: process.collectives.groups.get(key) or GroupHistory() for process in members}
    doubt = first_divergence([group.history for group in groups.values()])
    if doubt is None:
        return _part_on_sizes(key, groups)
    histories: dict[tuple[int, int], list[Process]] = {}
    for process, group in groups.items():
        histories.setdefault((group.history.count, group.history.digest), []).append(process)
    # Rare histories first, since the rank at fault has one; the commonest stands for the rest.
    by_size = sorted(histories.values(), key=len)
    chosen = [*by_size[:-1][: _MAX_REVISITS - 1], by_size[-1]]
    visits = [(processes, _revisit(processes[0], key, doubt)) for processes in chosen]
    for position in doubt:
        sides: dict[object, Side] = {}
        for processes, visit in visits:
            standing = visit.standings.get(position) or visit.standing(None)
            kind = collectives.signature(standing.call.event) if standing.call else None
            sides.setdefault(kind, Side([], standing)).processes.extend(processes)
        if len(sides) > 1:
            parting = Parting(
                key, position, sorted(sides.values(), key=lambda s: -len(s.processes))
            )
            return _part_on_sizes(key, groups) or (parting if _is_fault(parting) else None)
    return None


def _part_on_sizes(key: GroupKey, groups: dict[Process, GroupHistory]) -> Parting | None:
    """An all_gather of different sizes is a fault only if some rank then failed in it."""
    failed = [g for p, g in groups.items() if p.ending.failed and g.recent and _ended_in(p, g)]
    for position in {group.history.count - 1 for group in failed}:
        sides: dict[object, Side] = {}
        for process, group in groups.items():
            call = group.call_at(position)
            if call is None or call.event.operation != "allgather":
                break
            sides.setdefault(
                collectives.elements(call.event), Side([], Standing(call))
            ).processes.append(process)
        else:
            if len(sides) > 1:
                return Parting(
                    key, position, sorted(sides.values(), key=lambda s: -len(s.processes))
                )
    return None


def _ended_in(process: Process, group: GroupHistory) -> bool:
    failure = process.ending.failure
    is_own = failure is not None and not torch_errors.is_distributed(failure)
    return not is_own and process.ending.last_seen is group.recent[-1]


def _is_fault(parting: Parting) -> bool:
    """Ranks that were stopped from outside, or by one's own error, are always a little apart."""
    absent = parting.absent
    if absent is None or len(parting.sides) > 2:
        return True
    ending = absent.speaker.ending
    if not absent.speaker.stream.closed and not ending.stalled:
        return False
    if ending.failure is not None and not torch_errors.is_external(ending.failure):
        return False
    return (ending.script_ended and not ending.failed) or any(_waits(parting))


def _waits(parting: Parting) -> Iterator[bool]:
    absent = parting.absent
    assert absent is not None
    for side in parting.sides:
        for process in side.processes if side is not absent else ():
            ending = process.ending
            chain = ending.failure.chain() if ending.failure else []
            # A rank that died long before the wait timed out is a crash, not a latecomer.
            died = absent.speaker.ending.failed and absent.speaker.ending.ended_at
            outlived = bool(died and chain and died < chain[-1].time)
            timed_out = any(map(torch_errors.waited_for_peer, chain)) and not outlived
            yield timed_out or (ending.stalled and absent.speaker.ending.stalled)


class _Visit(Observer):
    def __init__(self, state: State, key: GroupKey, positions: range) -> None:
        self.standings: dict[int, Standing] = {}
        self._state, self._key, self._positions = state, key, positions
        self._unused: Call[events.Forward] | None = None  # the last, until a backward follows
        self._skipped: Call[events.Forward] | None = None
        self._skips = 0

    def on_call(self, call: Call[Any]) -> None:
        state, event = self._state, call.event
        if isinstance(event, events.Forward) and event.grad_enabled and call.parent is None:
            self._note_skip(event.stack)
            self._unused = call
        elif isinstance(event, events.Backward):
            self._unused = None
        elif (group := state.collectives.groups.get(self._key)) and group.recent[-1] is call:
            position = group.history.count - 1
            if position in self._positions:
                self.standings[position] = self.standing(call)

    def standing(self, call: Call[events.Collective] | None) -> Standing:
        loader = self._state.data.training
        if loader is None or loader.current is None:
            return Standing(call, skipped=self._skipped, skips=self._skips)
        epoch = sum(
            o.passes
            for o in self._state.data.loaders.values()
            if o.built.stack == loader.built.stack
        )
        if loader.current.ended and self._unused is not None:
            self._note_skip(self._unused.event.stack)
            self._unused = None
        return Standing(call, epoch, loader.current.ended, self._skipped, self._skips)

    def _note_skip(self, stack: int) -> None:
        if self._unused is not None and self._unused.event.stack == stack:
            self._skipped = self._skipped or self._unused
            self._skips += 1


def _revisit(process: Process, key: GroupKey, positions: range) -> _Visit:
    return Run.replay_again(process, lambda state: _Visit(state, key, positions))
