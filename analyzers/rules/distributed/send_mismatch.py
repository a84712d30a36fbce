"""Matches each send with its receive."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....replayer.engine.observer import Observer
from ....replayer.engine.run import Process, Run
from ....replayer.foldable import is_within
from ....replayer.state import collectives
from ....replayer.state.calls import Call, Location
from ....replayer.state.collectives import Channel, GroupHistory
from ....replayer.state.rolling_hash import first_divergence
from ....replayer.state.training_state import State
from ....traces.records import events
from ...engine import endings
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule
from . import _messages, _waiting
from ._decisions import Decisions

# Each look at a channel replays two ranks again.
_MAX_CHANNELS_REPLAYED = 8


class _End(NamedTuple):
    """One rank's calls on a channel."""

    process: Process
    calls: GroupHistory


class _Unmatched(NamedTuple):
    """`waiting` made `call`, and `missing` never made the call that answers it."""

    waiting: _End
    missing: _End
    call: Call[events.Collective]


class SendMismatch(RunRule):
    """A send has no receive, a receive has no send, or the two differ in size or dtype.

    Between two ranks, messages are matched by their order, and under gloo also by their tag. If
    both ranks send first, or one runs fewer micro-batches, the job hangs. If the shapes differ, it
    crashes in the backend or reads a part of the message.

    ## Example

    ```python
    dist.send(outgoing, peer)
    dist.recv(incoming, peer)
    ```

    Use instead:

    ```python
    work = dist.isend(outgoing, peer)
    dist.recv(incoming, peer)
    work.wait()
    ```

    ## Limits

    - Receives from any source are not matched, nor more than 256 pairs of a peer and a tag.
    - A call without a partner is reported only if its rank then failed or stalled.
    - Messages of the same size and dtype look alike, whatever each was meant for.
    """

    needs = (Fact.COLLECTIVES,)
    explains = ("distributed/collective-mismatch", "distributed/uneven-steps")

    def why_not_applicable(self) -> str | None:
        has_sends = any(process.collectives.channels for process in self.run.processes)
        return super().why_not_applicable() or (None if has_sends else "nothing was sent")

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for ranks in self.run.attempts():
            observed = {rank: p for rank, p in ranks.items() if p.observed(*self.probes)}
            if reason := next(
                filter(None, (p.collectives.unmatchable for p in ranks.values())), ""
            ):
                self.cannot_tell(reason)
            elif found := self._check(observed):
                found[1].involves = list(ranks.values())
                found[1].explains_death = any(
                    p.ending.failed or p.ending.stalled for p in ranks.values()
                )
                yield found

    def _check(self, ranks: dict[int, Process]) -> tuple[Process, RawFinding] | None:
        unmatched: list[_Unmatched] = []
        for channel, ends in list(_differing_channels(ranks))[:_MAX_CHANNELS_REPLAYED]:
            positions = first_divergence([end.calls.history for end in ends]) or range(0)
            sends, receives = (_calls_at(end.process, channel, positions) for end in ends)
            for position in sorted(sends.keys() | receives.keys()):
                send, receive = sends.get(position), receives.get(position)
                if not (send and receive):
                    waiting, missing = ends if send else ends[::-1]
                    unmatched.append(_Unmatched(waiting, missing, send or receives[position]))
                    break
                if collectives.message(send.event) != collectives.message(receive.event):
                    return _describe_sizes(ends, send, receive)
        faults = [each for each in unmatched if self._is_fault(each)]
        if not faults:
            return None
        # A rank that waits for one peer goes missing for the next.
        waiting_ranks = {each.waiting.process for each in faults}
        root = min(faults, key=lambda each: each.missing.process in waiting_ranks)
        if cause := self.explained.get(root.missing.process):
            self.defer_to(cause.rule)
            return None
        return _describe_unmatched(root, unmatched)

    def _is_fault(self, unmatched: _Unmatched) -> bool:
        ending = unmatched.waiting.process.ending
        is_stuck = ending.failed or ending.stalled
        if is_stuck and _waiting.is_missed(unmatched.missing.process, [unmatched.waiting]):
            return True
        self.cannot_tell("the job ended before every send had its receive")
        return False


def _differing_channels(ranks: dict[int, Process]) -> Iterator[tuple[Channel, list[_End]]]:
    """Yield each channel whose two ends disagree, with the sender's and the receiver's."""
    for channel in dict.fromkeys(
        c for process in ranks.values() for c in process.collectives.channels
    ):
        pair = [ranks[rank] for rank in (channel.source, channel.destination) if rank in ranks]
        ends = [_End(p, p.collectives.channels.get(channel) or GroupHistory()) for p in pair]
        if first_divergence([end.calls.history for end in ends]) is not None:
            yield channel, ends


class _CallCollector(Observer):
    call_types = (events.Collective,)

    def __init__(self, state: State, channel: Channel, positions: range) -> None:
        self._channels, self._channel, self._positions = (
            state.collectives.channels,
            channel,
            positions,
        )
        self.by_position: dict[int, Call[events.Collective]] = {}

    def on_call(self, call: Call[Any]) -> None:
        calls = self._channels.get(self._channel)
        if (
            calls
            and calls.recent[-1] is call
            and is_within(calls.history.count - 1, self._positions)
        ):
            self.by_position[calls.history.count - 1] = call


def _calls_at(
    process: Process, channel: Channel, positions: range
) -> dict[int, Call[events.Collective]]:
    return Run.replay_again(process, lambda s: _CallCollector(s, channel, positions)).by_position


def _describe(call: Call[events.Collective]) -> str:
    event = call.event
    tag = f" with tag {event.tag}" if event.tag else ""
    return f"{event.dtype} {list(event.shapes[0]) if event.shapes else []}{tag}"


def _describe_sizes(
    ends: list[_End], send: Call[events.Collective], receive: Call[events.Collective]
) -> tuple[Process, RawFinding]:
    sender, receiver = (end.process for end in ends)
    sent = f"{sender.name} sent {_describe(send)}"
    expected = f"{receiver.name} expected {_describe(receive)}"
    evidence = [RawEvidence(send, sent, sender), RawEvidence(receive, expected)]
    severity = (
        Severity.ERROR if sender.ending.failed or receiver.ending.failed else Severity.WARNING
    )
    fix = "receive into a tensor of the sender's shape and dtype, and send those first if they vary"
    return receiver, RawFinding(severity, f"{sent} where {expected}", receive, evidence, fix)


def _action(unmatched: _Unmatched) -> str:
    waiting, missing, call = unmatched.waiting.process, unmatched.missing.process, unmatched.call
    if call.event.operation == "send":
        return f"{waiting.name} sent {_describe(call)}, which {missing.name} never received"
    return f"{waiting.name} expected {_describe(call)}, which {missing.name} never sent"


def _describe_unmatched(root: _Unmatched, others: list[_Unmatched]) -> tuple[Process, RawFinding]:
    waiting, missing = root.waiting.process, root.missing.process
    message = _action(root) + _messages.waits([waiting])
    evidence = [RawEvidence(root.call, _action(root), waiting)]
    at: Location = root.call
    fix = "give each send one receive, in the same order on both ranks"
    blocked = (each for each in others if each.waiting.process is missing)
    if (answer := next(blocked, None)) and not endings.finished(missing.ending):
        evidence.append(RawEvidence(answer.call, _action(answer), missing))
        if answer.missing.process is waiting:
            if (missing.rank or 0) < (waiting.rank or 0):  # which gave up first is chance
                return _describe_unmatched(answer, [root])
            message = f"{waiting.name} and {missing.name} wait for each other: {message}"
            fix = "order the calls so that one rank receives while the other sends, or use isend"
    elif (last := endings.blocked_at(missing.ending)) is not None:
        evidence.append(RawEvidence(last, f"{missing.name} made its last call here", missing))
        if usual := root.missing.calls.recent:
            following = () if endings.finished(missing.ending) else last.stack
            sites = Decisions(missing).leaving(usual[-1].stack, following, usual[-1].stack)
            at = Location((sites[0],), missing.steps, 0) if sites else at
            evidence += _messages.decisions(sites, at, missing)
    return waiting, RawFinding(Severity.ERROR, message, at, evidence, fix)
