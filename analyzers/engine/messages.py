"""Phrases and locations that several rules use in their findings."""

from typing import Any

from ...replayer import formatting
from ...replayer.state.calls import Call, Location
from ...replayer.state.clipping import Clipping
from ...replayer.state.definitions import Mask
from ...replayer.state.optimizers import Optimizer
from ...replayer.state.training_state import State
from ...traces.records import events
from .rule import RawEvidence

# The location of a finding whose call is not in the trace.
UNKNOWN_LOCATION = Location((), 0, 0)


def node_name(node: str) -> str:
    """Return the name of the op behind an autograd node: `addmm` for `AddmmBackward0`."""
    return node.rpartition("::")[2].partition("Backward")[0].lower() or node


def rerun_with_ops(step: int) -> str:
    """Return the advice to give when the faulty op ran in a step whose ops were not recorded."""
    return f"record again with `tracerec run --ops {step}:{step + 1}` to get its line"


def caller_of(call: Call[Any], method: str) -> Location:
    """Return the line that called `method`, skipping overrides that only delegate to it."""
    stack = call.stack
    while len(stack) > 1 and stack[0].function.rpartition(".")[2] == method:
        stack = stack[1:]
    return Location(stack, call.step, call.order)


def clear_evidence(state: State, call: Call[events.ZeroGrad], action: str) -> RawEvidence:
    """Return evidence that names this `zero_grad` call, followed by `action`."""
    return RawEvidence(caller_of(call, "zero_grad"), f"{formatting.clear(state, call)} {action}")


def step(optimizer: Optimizer) -> str:
    """Return the name of the optimizer's step call, such as `AdamW.step()`."""
    return f"{optimizer.name}.step()"


def clip(clipping: Clipping) -> str:
    """Return the name of the function that clipped."""
    return "clip_grad_value_" if clipping.call.event.by_value else "clip_grad_norm_"


def made_at(state: State, parameter: int) -> Location:
    """Return the line that created the parameter."""
    return Location(state.parameters.made_at(parameter), 0, 0)


def agree(parameters: Mask, one: str, several: str) -> str:
    """Return the singular or the plural wording, to agree with the number of parameters."""
    return one if parameters.bit_count() == 1 else several


def phase(call: Call[Any] | None) -> str:
    """Return the phase of the step that a call belongs to, such as "backward", or else ""."""
    return _PHASES.get(type(call.event), "") if call is not None else ""


def in_phase_of_step(call: Call[Any] | None, step: int) -> str:
    """Return when a call ran: "in backward of step 6", or "in step 6" if the phase is unknown."""
    name = phase(call)
    return f"in {name} of step {step}" if name else f"in step {step}"


_PHASES: dict[type, str] = {
    events.Forward: "the forward",
    events.Backward: "backward",
    events.Step: "the optimizer's step",
    events.ZeroGrad: "zero_grad",
    events.Clip: "gradient clipping",
    events.ScalerCall: "a GradScaler call",
    events.SchedulerStep: "the scheduler's step",
    events.LoadWeights: "weight loading",
    events.LoadOptimizerState: "optimizer state loading",
    events.LoaderPass: "data loading",
    events.Batch: "data loading",
    events.InitProcessGroup: "init_process_group",
    events.Collective: "a collective",
}
