from collections.abc import Iterator

from ....replayer import formatting
from ....replayer.state.calls import Failure
from ....replayer.state.memory import CUDA
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import endings, messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# If more than this fraction of the reserved memory is unallocated, the memory is fragmented.
_MAX_UNALLOCATED_FRACTION = 0.2

_MAX_TENSORS_SHOWN = 3


class OutOfMemory(Rule):
    """The job ran out of memory, on a device or on the host, and no leak or spike explains it.

    torch's error names only the allocation that happened to come last. This rule shows what was in
    memory at that point: parameters, gradients, optimizer state, the step's activations and
    everything else. It also lists the largest tensors, and how much the allocator had reserved.

    ## What to do

    Shrink the largest part. Activations shrink with a smaller batch, activation checkpointing or
    mixed precision. Parameters, gradients and optimizer state shrink with sharding. If far more is
    reserved than allocated, set `PYTORCH_ALLOC_CONF=expandable_segments:True`.

    ## Limits

    - A killed process counts as out of memory only with evidence: its cgroup reported an
      out-of-memory kill, it was near its limit, or its memory was growing.
    - An error that the job catches, as a search for the batch size does, is not reported.
    - The size of the activations is an estimate: it is what the step added to the memory in use.
    """

    probes = ("memory",)
    reads_gradients = False

    def why_not_applicable(self) -> str | None:
        return None

    def conclude(self) -> Iterator[RawFinding]:
        state, ending = self.state, self.state.ending
        device, failure = _messages.exhausted_device(state), _messages.oom_failure(state)
        at = failure or ending.last_seen
        if device is None or at is None:
            return
        evidence = [RawEvidence(at, self._how_it_failed(failure))]
        evidence += [RawEvidence(at, note) for note in self._memory_breakdown(device)]
        last_leaks = next(reversed(state.memory.leak_searches.values()), [])
        if last_leaks and last_leaks[0].leak.device == device:
            evidence.append(_messages.leak_evidence(state, last_leaks[0]))
        call = failure.raised_in if failure else endings.last_open_call(ending)
        when = messages.in_phase_of_step(call, state.step)
        yield RawFinding(
            Severity.ERROR,
            f"the job ran out of {_messages.MEMORY_NAMES[device]} {when}",
            at,
            evidence,
            self._fix(device),
            failure=ending.failure,
            explains_death=True,
        )

    def _how_it_failed(self, failure: Failure | None) -> str:
        if failure is None:
            reason = _messages.oom_kill_reason(self.state)
            return f"the process {self.state.ending.describe()}; {reason}"
        if request := Phrase.ALLOCATION_SIZE.search(failure.message):
            return f"a request for {request[1]} failed"
        return f"raised {formatting.quote(failure)}"

    def _memory_breakdown(self, device: str) -> Iterator[str]:
        """Yield notes on what occupied the device's memory when it ran out."""
        memory, fullest = self.state.memory, self.state.memory.fullest_device
        total = max(memory.resident, self.state.ending.last_resident)
        if device == CUDA and fullest is not None:
            total = fullest.allocated
            sizes = map(formatting.size, (total, fullest.reserved, fullest.capacity))
            yield "{} were allocated and {} reserved, of {}".format(*sizes)
        if (use := memory.uses.get(device)) is not None:
            model_state = use.parameters + use.gradients + use.optimizer_state
            # Whatever the step added to the level between steps is counted as its activations.
            series = memory.series.get(device)
            between_steps = series.points.get(self.state.iteration, total) if series else total
            between_steps = min(total, max(between_steps, model_state))
            parts = {
                "parameters": use.parameters,
                "gradients": use.gradients,
                "optimizer state": use.optimizer_state,
                "activations": total - between_steps,
                "the rest": max(0, between_steps - model_state),
            }
            yield ", ".join(f"{name} {formatting.size(size)}" for name, size in parts.items())
        if largest := memory.largest[:_MAX_TENSORS_SHOWN]:
            yield f"the largest tensors were {', '.join(map(self._describe_tensor, largest))}"

    def _describe_tensor(self, tensor: events.LargeTensor) -> str:
        name = (
            tensor.dtype
            if tensor.parameter is None
            else self.state.parameters.name(tensor.parameter)
        )
        return f"{name} {list(tensor.shape)} ({formatting.size(tensor.size)})"

    def _fix(self, device: str) -> str:
        fullest = self.state.memory.fullest_device if device == CUDA else None
        unallocated = fullest.reserved - fullest.allocated if fullest else 0
        if fullest and unallocated > _MAX_UNALLOCATED_FRACTION * fullest.reserved:
            return "the memory is fragmented: set PYTORCH_ALLOC_CONF=expandable_segments:True"
        return "shrink the largest part: activations by batch size, the others by sharding"
