"""Phrases that several rules need."""

from typing import Any

from ...replayer import formatting
from ...replayer.state.calls import Call, Location
from ...replayer.state.clipping import Clipping
from ...replayer.state.definitions import Mask
from ...replayer.state.optimizers import Optimizer
from ...replayer.state.training_state import State
from ...traces.records import events
from .rule import RawEvidence


def node_name(node: str) -> str:
    """`AddmmBackward0` is the node of `addmm`."""
    return node.rpartition("::")[2].partition("Backward")[0].lower() or node


def rerun_with_ops(step: int) -> str:
    return f"record again with `tracerec run --ops {step}:{step + 1}` to get its line"


def caller_of(call: Call[Any], method: str) -> Location:
    """The call as its outermost caller made it, past overrides that only pass it on."""
    stack = call.stack
    while len(stack) > 1 and stack[0].function.rpartition(".")[2] == method:
        stack = stack[1:]
    return Location(stack, call.step, call.order)


def clear_evidence(state: State, call: Call[events.ZeroGrad], did: str) -> RawEvidence:
    return RawEvidence(caller_of(call, "zero_grad"), f"{formatting.clear(state, call)} {did}")


def step(optimizer: Optimizer) -> str:
    return f"{optimizer.name}.step()"


def clip(clipping: Clipping) -> str:
    return "clip_grad_value_" if clipping.call.event.by_value else "clip_grad_norm_"


def made_at(state: State, parameter: int) -> Location:
    return Location(state.parameters.made_at(parameter), 0, 0)


def agree(parameters: Mask, one: str, several: str) -> str:
    return one if parameters.bit_count() == 1 else several


def phase(call: Call[Any] | None) -> str:
    """As in "it died during ..."."""
    return _PHASES.get(type(call.event), "") if call is not None else ""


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
