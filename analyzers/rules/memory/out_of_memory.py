from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.memory import CUDA
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# If the allocator holds this share more than is in use, the memory is there but in pieces.
_SHARE_FRAGMENTED = 0.2

_TENSORS_SHOWN = 3


class OutOfMemory(Rule):
    """The job ran out of memory, on a device or on the host, and no leak or spike explains it.

    The error names the request that happened to come last. This says what was alive by then:
    parameters, gradients, optimizer state, the step's activations and the rest, with the largest
    tensors, and how much the allocator had reserved beyond that.

    ## What to do

    Shrink the largest part. Activations shrink with the batch, with checkpointing and with mixed
    precision; the other three with sharding. If far more is reserved than allocated, set
    `PYTORCH_ALLOC_CONF=expandable_segments:True`.

    ## Limits

    A kill counts only with evidence: the cgroup's report, memory near the limit, or memory that was
    climbing. An error that the job catches, as a search for the batch size does, is left alone.
    """

    probes = ("memory",)
    reads_gradients = False

    def why_not_applicable(self) -> str | None:
        return None

    def conclude(self) -> Iterator[RawFinding]:
        state, ending = self.state, self.state.ending
        device = _messages.exhausted(state)
        chain = ending.failure.chain() if ending.failure else []
        failure = next(filter(torch_errors.out_of_memory, chain), None)
        at = failure or ending.last_seen
        if device is None or at is None:
            return
        call = (
            failure.raised_in
            if failure
            else max(ending.open_calls, key=lambda c: c.order, default=None)
        )
        when = (
            f"in {phase} of step {state.step}"
            if (phase := messages.phase(call))
            else f"in step {state.step}"
        )
        request = Phrase.ALLOCATION_SIZE.search(failure.message) if failure else None
        if failure is None:
            first = f"the process {ending.describe()}; {_messages.pressure(state)}"
        else:
            first = (
                f"a request for {request[1]} failed"
                if request
                else f"raised {formatting.quote(failure)}"
            )
        clues = [RawEvidence(at, first), *self._what_was_alive(device, at)]
        for sites in list(state.memory.leak_searches.values())[-1:]:
            clues += [_messages.site_clue(state, s) for s in sites[:1] if s.leak.device == device]
        message = f"the job ran out of {_messages.NAMES[device]} {when}"
        yield RawFinding(
            Severity.ERROR,
            message,
            at,
            clues,
            self._fix(device),
            failure=ending.failure,
            explains_death=True,
        )

    def _what_was_alive(self, device: str, at: Location) -> Iterator[RawEvidence]:
        memory, fullest = self.state.memory, self.state.memory.fullest_device
        total = max(memory.resident, self.state.ending.last_resident)
        if device == CUDA and fullest is not None:
            total = fullest.allocated
            sizes = map(formatting.size, (total, fullest.reserved, fullest.capacity))
            yield RawEvidence(at, "{} were allocated and {} reserved, of {}".format(*sizes))
        if (use := memory.uses.get(device)) is not None:
            known = use.parameters + use.gradients + use.optimizer_state
            # What a step adds to the level between steps is its activations.
            series = memory.series.get(device)
            level = series.points.get(self.state.iteration, total) if series else total
            level = min(total, max(level, known))
            parts = {
                "parameters": use.parameters,
                "gradients": use.gradients,
                "optimizer state": use.optimizer_state,
                "activations": total - level,
                "the rest": max(0, level - known),
            }
            yield RawEvidence(
                at, ", ".join(f"{name} {formatting.size(size)}" for name, size in parts.items())
            )
        if largest := memory.largest[:_TENSORS_SHOWN]:
            yield RawEvidence(at, f"the largest tensors were {', '.join(map(self._name, largest))}")

    def _name(self, tensor: events.LargeTensor) -> str:
        name = (
            tensor.dtype
            if tensor.parameter is None
            else self.state.parameters.name(tensor.parameter)
        )
        return f"{name} {list(tensor.shape)} ({formatting.size(tensor.size)})"

    def _fix(self, device: str) -> str:
        fullest = self.state.memory.fullest_device if device == CUDA else None
        if fullest and fullest.reserved - fullest.allocated > _SHARE_FRAGMENTED * fullest.reserved:
            return "the memory is fragmented: set PYTORCH_ALLOC_CONF=expandable_segments:True"
        return "shrink the largest part: activations by batch size, the others by sharding"
