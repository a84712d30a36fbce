from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ...engine.findings import Severity
from ...engine.rule import RawFinding, RunRule
from . import _divergence, _messages


class UnevenSteps(RunRule):
    """Some ranks run more steps than others, and wait for gradients that never come.

    Every backward of a data-parallel model is a collective. A rank with fewer batches, or one that
    skips a batch or stops early by itself, moves on while the others still wait for it.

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

    Under `Join`, a rank that has run out stands in for its collectives, so nothing is reported.
    """

    probes = ("collectives", "backward", "loaders")

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for parting in _divergence.find(self.run):
            if (sides := _messages.shorter_and_longer(parting)) is None:
                continue
            shorter, longer = sides
            call = longer.standing.call
            assert call is not None
            steps = shorter.standing.call.step if shorter.standing.call else shorter.speaker.steps
            if shorter.standing.skips > longer.standing.skips:
                why = "skipped a backward"
                fix = "decide together whether to skip, by all-reducing the flag"
            else:
                why = "ran out of batches" if shorter.standing.is_exhausted else "left the loop"
                fix = "give every rank the same number of steps, or train under Join"
            message = (
                f"{_messages.who(shorter)} {why} after {formatting.plural(steps, 'step')}, "
                f"while {_messages.who(longer)} went on"
            )
            diagnosis = RawFinding(Severity.ERROR, message, call, _messages.clues(parting), fix)
            diagnosis.involves, diagnosis.explains_death = parting.processes, True
            yield longer.speaker, diagnosis
