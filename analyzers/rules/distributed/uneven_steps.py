"""Finds ranks that run different numbers of steps."""

from collections.abc import Iterator

from ....replayer.engine.run import Process
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawFinding, RunRule
from . import _blame, _divergence, _messages, _parting
from ._divergence import Divergence, Side


class UnevenSteps(RunRule):
    """Some ranks run more steps than others, and wait for gradients that never come.

    Every backward of a data-parallel model issues collectives, which all ranks must join. A rank
    that has fewer batches, skips a batch or stops early by itself leaves the loop first. The other
    ranks then hang in a later backward, perhaps epochs later. The finding is at the step in which
    the ranks first parted, and at the branch or the loop that let them.

    ## Example

    ```python
    if not loss.isfinite():
        continue
    ```

    Use instead:

    ```python
    finite = loss.isfinite().int()
    dist.all_reduce(finite, op=dist.ReduceOp.MIN)
    if not finite:
        continue
    ```

    ## Limits

    - Under `torch.distributed.algorithms.Join`, a rank that has run out of batches keeps issuing
      the collectives, so nothing is reported.
    - Skipped steps go unnoticed if every rank ends up skipping the same number.
    - Which way a branch went is not recorded. If several could have parted the ranks, the evidence
      lists them.
    """

    needs = (Fact.BACKWARDS, Fact.COLLECTIVES, Fact.LOADERS)
    explains = ("distributed/replica-drift",)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for divergence in _divergence.find(self.run):
            if not divergence.is_fault:
                self.cannot_tell(_divergence.CUT_SHORT)
            elif (sides := _blame.uneven_sides(divergence)) is None:
                self.cannot_tell("the ranks' collectives diverged for another reason")
            else:
                yield _describe(divergence, *sides)


def _describe(divergence: Divergence, left: Side, training: Side) -> tuple[Process, RawFinding]:
    assert training.call is not None
    parting = _parting.find(left, training)
    other = training if parting.side is left else left
    message = (
        f"{_messages.ranks(parting.side)} {parting.what}, while {_messages.ranks(other)} went on"
        + _messages.waits(training.processes)
    )
    evidence = [*parting.evidence, *_messages.evidence(divergence)]
    side, at = (parting.side, parting.at) if parting.at else (training, training.call)
    finding = RawFinding(Severity.ERROR, message, at, evidence, parting.fix)
    finding.involves, finding.explains_death = divergence.processes, True
    return side.representative, finding
