from collections.abc import Iterator

from ...replayer.run import Process
from .. import parting_words, partings, words
from ..findings import Severity
from ..rule import Diagnosis, RunRule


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

    id = "distributed/uneven-steps"
    probes = ("collectives", "backward", "loaders")

    def judge(self) -> Iterator[tuple[Process, Diagnosis]]:
        for parting in partings.find(self.run):
            if (sides := parting_words.shorter_and_longer(parting)) is None:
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
                f"{parting_words.who(shorter)} {why} after {words.plural(steps, 'step')}, "
                f"while {parting_words.who(longer)} went on"
            )
            diagnosis = Diagnosis(Severity.ERROR, message, call, parting_words.clues(parting), fix)
            diagnosis.involves, diagnosis.explains_death = parting.processes, True
            yield longer.speaker, diagnosis
