"""Finds the first collective on which the ranks of a group disagree."""

from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawFinding, RunRule
from . import _blame, _divergence, _messages
from ._divergence import Divergence
from .uneven_steps import UnevenSteps


class CollectiveMismatch(RunRule):
    """The ranks of a process group issue different collectives, or one rank never arrives.

    The backend matches collectives by their order alone. If one rank makes a call that another
    skips, or passes a different size, dtype or root, the job hangs, crashes in the backend, or
    silently combines the wrong tensors. The traceback shows only the rank that timed out first,
    wherever it happened to be waiting. This rule finds the first collective that differs.

    ## Example

    ```python
    if rank == 0:
        dist.all_reduce(loss)
        print(loss.item())
    ```

    Use instead:

    ```python
    dist.all_reduce(loss)
    if rank == 0:
        print(loss.item())
    ```

    ## Limits

    - A rank that never arrives is reported only if it finished its script, or if another rank
      timed out, stalled or was aborted by NCCL's watchdog while waiting for it.
    - Two collectives of the same kind, size and dtype look alike, whatever each was meant for.
    - Which side is at fault is a heuristic, so the evidence shows the calls of the others too.
    """

    needs = (Fact.COLLECTIVES,)
    explains = ("distributed/replica-drift",)

    def why_not_applicable(self) -> str | None:
        has_collectives = any(process.collectives.groups for process in self.run.processes)
        reason = None if has_collectives else "no collective was issued"
        return super().why_not_applicable() or reason

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for divergence in _divergence.find(self.run):
            absent = divergence.absent
            if not divergence.is_fault:
                self.cannot_tell(_divergence.CUT_SHORT)
            elif absent is not None and (cause := self.explained.get(absent.representative)):
                self.defer_to(cause.rule)
            elif _blame.uneven_sides(divergence) is not None:
                self.defer_to(UnevenSteps.id)
            else:
                yield _describe(divergence)


def _describe(divergence: Divergence) -> tuple[Process, RawFinding]:
    side, at = _blame.culprit(divergence)
    # Contrast it with the largest other side, preferring one that did issue a collective.
    others = (other for other in divergence.sides if other is not side)
    other = min(others, key=lambda other: other.call is None)
    who, rest, call = _messages.ranks(side), _messages.ranks(other), side.call
    fix = "make every rank of the group issue the same collectives, in the same order"
    if call is None:
        message = f"{who} never arrived at the {_messages.collective(other)} that {rest} issued"
        fix = "find what holds this rank here; the others are only waiting for it"
    elif call.handling is not None:
        message = f"{who} raised {formatting.quote(call.handling)}, and then left the others"
        fix = "fix the exception; a collective in its handler only hides it behind a hang"
    elif other.call is None:
        message = f"{who} issued {_messages.collective(side)}, which {rest} never did"
    else:
        ours, theirs = _messages.collective(side), _messages.collective(other)
        message = f"{who} issued {ours} where {rest} issued {theirs}"
        if call.event.operation == other.call.event.operation:
            fix = "give every rank the same shape, dtype and root here, by padding if need be"
    evidence = _messages.evidence(divergence)
    if sites := _blame.skipping_branches(side, other):
        at = Location((sites[0],), at.step, at.order)
        evidence[:0] = _messages.decisions(sites, at, side.representative)
        fix = "decide together, by all-reducing the flag that this line tests"
    message += _messages.waits((other if call is None or call.handling else side).processes)
    finding = RawFinding(Severity.ERROR, message, at, evidence, fix)
    finding.involves, finding.explains_death = divergence.processes, True
    return side.representative, finding
