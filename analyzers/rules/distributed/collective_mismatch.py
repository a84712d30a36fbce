from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.engine.run import Process
from ...engine.findings import Severity
from ...engine.rule import RawFinding, RunRule
from . import _divergence, _messages
from ._divergence import Parting


class CollectiveMismatch(RunRule):
    """The members of a process group disagree on a collective, or one never arrives.

    Collectives are matched by their order alone. If one rank makes a call that another skips, or
    passes another size, dtype or root, the job hangs, crashes in the backend, or mixes up tensors.
    The traceback shows whichever rank gave up first, wherever it happened to wait.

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

    Sends and receives are not matched. A rank that never arrives is blamed only once another has
    timed out or stalled, or it has itself finished. Collectives of the same kind and size that are
    issued for different purposes cannot be told apart.
    """

    probes = ("collectives",)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for parting in _divergence.find(self.run):
            is_explained = parting.absent and parting.absent.speaker in self.explained
            if not is_explained and _messages.shorter_and_longer(parting) is None:
                yield self._describe(parting)

    @staticmethod
    def _describe(parting: Parting) -> tuple[Process, RawFinding]:
        side, at = _messages.culprit(parting)
        others = (other for other in parting.sides if other is not side)
        other = min(others, key=lambda other: other.standing.call is None)
        who, rest, call = _messages.who(side), _messages.who(other), side.standing.call
        fix = "make every rank of the group issue the same collectives, in the same order"
        if call is None:
            message = f"{who} never arrived at the {_messages.did(other)} that {rest} issued"
            fix = "find what holds this rank here; the others are only waiting for it"
        elif call.handling is not None:
            message = f"{who} raised {formatting.quote(call.handling)}, and then left the others"
            fix = "fix the exception; a collective in its handler only hides it behind a hang"
        elif other.standing.call is None:
            message = f"{who} issued {_messages.did(side)}, which {rest} never did"
        else:
            ours, theirs = _messages.did(side), _messages.did(other)
            message = f"{who} issued {ours} where {rest} issued {theirs}"
            if call.event.operation == other.standing.call.event.operation:
                fix = "give every rank the same shape, dtype and root here, by padding if need be"
        diagnosis = RawFinding(Severity.ERROR, message, at, _messages.clues(parting), fix)
        diagnosis.involves, diagnosis.explains_death = parting.processes, True
        return side.speaker, diagnosis
