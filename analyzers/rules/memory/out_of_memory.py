import re
from collections.abc import Iterator
from typing import NamedTuple

from ....replayer import formatting
from ....replayer.state.calls import Failure
from ....replayer.state.exit_status import SIGKILL
from ....replayer.state.memory import HOST
from ....replayer.torch_errors import Phrase
from ....traces.records import events
from ...engine import endings, messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule
from . import _messages

# If more than this fraction of the reserved memory is unallocated, the memory is fragmented.
_MAX_UNALLOCATED_FRACTION = 0.05

_MAX_TENSORS_SHOWN = 3


# The first release of torch that reads the allocator's settings from one variable for all devices.
_FIRST_WITH_SHARED_VARIABLE = (2, 10)


class _Usage(NamedTuple):
    allocated: int
    unallocated: int  # but reserved


class OutOfMemory(Rule):
    """The job ran out of memory, on a device or on the host, and no leak or spike explains it.

    torch's error names only the allocation that happened to come last. This rule shows what was in
    memory at that point: parameters, gradients, optimizer state, the step's activations and
    everything else. It also lists the largest tensors, and how much the allocator had reserved.

    ## What to do

    Shrink the largest part. Activations shrink with a smaller batch, activation checkpointing or
    mixed precision. Parameters, gradients and optimizer state shrink with sharding. If far more is
    reserved than allocated, set `PYTORCH_ALLOC_CONF=expandable_segments:True`. Before torch 2.10,
    the variable is `PYTORCH_CUDA_ALLOC_CONF`.

    ## Limits

    - A killed process counts as out of memory only with evidence: its cgroup reported an
      out-of-memory kill, it was near its limit, or its memory was growing.
    - An error that the job catches, as a search for the batch size does, is not reported.
    - The size of the activations is an estimate: it is what the step added to the memory in use.
    """

    needs = (Fact.ENDING,)

    def conclude(self) -> Iterator[RawFinding]:
        state, ending = self.state, self.state.ending
        device, failure = _messages.exhausted_device(state), _messages.oom_failure(state)
        at = failure or ending.last_seen
        if device is None or at is None:
            if device or ending.signal == SIGKILL or ending.vanished:
                self.cannot_tell("a process was killed, and the trace does not show why")
            return
        evidence = [RawEvidence(at, self._how_it_failed(failure))]
        evidence += [RawEvidence(at, note) for note in self._memory_breakdown(device, failure)]
        last_leaks = next(reversed(state.memory.leak_searches.values()), [])
        if last_leaks and last_leaks[0].leak.device == device:
            evidence += _messages.leak_evidence(state, last_leaks[0])
        call = failure.raised_in if failure else endings.last_open_call(ending)
        when = messages.in_phase_of_step(call, state.step)
        yield RawFinding(
            Severity.ERROR,
            f"the job ran out of {_messages.memory_name(state, device)} {when}",
            at,
            evidence,
            self._fix(failure),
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

    def _memory_breakdown(self, device: str, failure: Failure | None) -> Iterator[str]:
        """Yield notes on what occupied the device's memory when it ran out."""
        memory, fullest = self.state.memory, self.state.memory.fullest_device
        total = max(memory.resident, self.state.ending.last_resident)
        if device != HOST and (usage := _usage_at(failure)) is not None:
            total = usage.allocated
            sizes = map(formatting.size, (total, total + usage.unallocated))
            capacity = f", of {formatting.size(fullest.capacity)}" if fullest else ""
            yield "{} were allocated and {} reserved".format(*sizes) + capacity
        elif device != HOST:
            total = fullest.allocated if fullest else 0
        if total and (use := memory.uses.get(device)) is not None:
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

    def _fix(self, failure: Failure | None) -> str:
        process = self.state.definitions.process
        settings = process.environment if process else ()
        is_expandable = any("expandable_segments:True" in value for _, value in settings)
        if failure is not None and _is_fragmented(failure) and not is_expandable:
            return f"the memory is fragmented: set {self._variable()}=expandable_segments:True"
        return "shrink the largest part: activations by batch size, the others by sharding"

    def _variable(self) -> str:
        """Return the name under which this torch reads the allocator's settings."""
        version = self.state.definitions.libraries.get("torch", "")
        release = tuple(map(int, re.findall(r"\d{1,4}", version)[:2]))
        if release >= _FIRST_WITH_SHARED_VARIABLE:
            return "PYTORCH_ALLOC_CONF"
        return f"PYTORCH_{'HIP' if _messages.is_rocm(self.state) else 'CUDA'}_ALLOC_CONF"


def _usage_at(failure: Failure | None) -> _Usage | None:
    """Return the allocator's figures from torch's message.

    The recorder's own are from after the stack has unwound, which frees a backward's buffers.
    """
    if failure is None:
        return None
    allocated, unallocated = Phrase.ALLOCATED.size_in(failure), Phrase.UNALLOCATED.size_in(failure)
    if allocated is None or unallocated is None:
        return None
    return _Usage(int(allocated), int(unallocated))


def _is_fragmented(failure: Failure) -> bool:
    """Return whether the request would have fit into what was reserved, had that been one block."""
    usage, request = _usage_at(failure), Phrase.ALLOCATION_SIZE.size_in(failure)
    if usage is None or request is None or usage.unallocated < request:
        return False
    return usage.unallocated > _MAX_UNALLOCATED_FRACTION * sum(usage)
