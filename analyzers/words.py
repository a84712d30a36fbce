"""Phrases that several rules need."""

import itertools
from collections.abc import Iterable
from typing import Any

from ..replayer.calls import Call, Failure, Moment
from ..replayer.catalog import Mask
from ..replayer.gradients import Clipping
from ..replayer.optimizers import Optimizer
from ..replayer.state import State
from ..traces.records import events
from .rule import Clue

_LONGEST_QUOTE = 160
_BINARY_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")

# c10d's names for what users call by another.
_PUBLIC_NAMES = {"allgather": "all_gather", "allreduce": "all_reduce", "alltoall": "all_to_all"}


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def size(count: float) -> str:
    for unit in _BINARY_UNITS:
        if abs(count) < 1024 or unit == _BINARY_UNITS[-1]:
            break
        count /= 1024
    return f"{count:.1f} {unit}" if abs(count) < 10 and unit != "bytes" else f"{count:.0f} {unit}"


def quote(failure: Failure) -> str:
    """The exception's name and the start of its message."""
    text = next((line.strip() for line in failure.message.splitlines() if line.strip()), "")
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE].rstrip() + "..."
    return f"{failure.name}: {text}" if text else failure.name


def node_name(node: str) -> str:
    """`AddmmBackward0` is the node of `addmm`."""
    return node.rpartition("::")[2].partition("Backward")[0].lower() or node


def rerun_with_ops(step: int) -> str:
    return f"record again with `tracerec run --ops {step}:{step + 1}` to get its line"


def clear(state: State, call: Call[events.ZeroGrad]) -> str:
    event = call.event
    owner = (
        state.module_name(event.module) if event.module else state.optimizers[event.optimizer].name
    )
    return f"{owner}.zero_grad()"


def caller_of(call: Call[Any], method: str) -> Moment:
    """The call as its outermost caller made it, past overrides that only pass it on."""
    stack = call.stack
    while len(stack) > 1 and stack[0].function.rpartition(".")[2] == method:
        stack = stack[1:]
    return Moment(stack, call.step, call.order)


def clear_clue(state: State, call: Call[events.ZeroGrad], did: str) -> Clue:
    return Clue(caller_of(call, "zero_grad"), f"{clear(state, call)} {did}")


def ranks(numbers: Iterable[int | None]) -> str:
    """As in "ranks 0-3, 7"."""
    known = sorted({number for number in numbers if number is not None})
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(known), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if len(known) == 1 else f"ranks {listed}"


def collective(operation: str) -> str:
    name = operation.strip("_").removesuffix("_base")
    return _PUBLIC_NAMES.get(name, name)


def step(optimizer: Optimizer) -> str:
    return f"{optimizer.name}.step()"


def clip(clipping: Clipping) -> str:
    return "clip_grad_value_" if clipping.call.event.by_value else "clip_grad_norm_"


def made_at(state: State, parameter: int) -> Moment:
    return Moment(state.parameters.made_at(parameter), 0, 0)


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
