from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawFinding, RunRule
from . import _blame, _divergence, _messages
from ._divergence import Divergence, Side


class UnevenSteps(RunRule):
    """Some ranks run more steps than others, and wait for gradients that never come.

    Every backward of a data-parallel model issues collectives, which all ranks must join. A rank
    that has fewer batches, skips a batch or stops early by itself leaves the loop first. The other
    ranks then hang in their next backward.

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
                yield sides.still_training.representative, _describe(divergence, *sides)


def _describe(divergence: Divergence, left: Side, training: Side) -> RawFinding:
    assert training.call is not None
    steps = left.call.step if left.call else left.representative.steps
    if left.progress.skipped_backwards > training.progress.skipped_backwards:
        why = "skipped a backward"
        fix = "decide together whether to skip, by all-reducing the flag"
    else:
        why = "ran out of batches" if left.progress.is_loader_exhausted else "left the loop"
        fix = "give every rank the same number of steps, or train under Join"
    message = (
        f"{_messages.ranks(left)} {why} after {formatting.plural(steps, 'step')}, "
        f"while {_messages.ranks(training)} went on"
    )
    evidence = _messages.evidence(divergence)
    finding = RawFinding(Severity.ERROR, message, training.call, evidence, fix)
    finding.involves, finding.explains_death = divergence.processes, True
    return finding
