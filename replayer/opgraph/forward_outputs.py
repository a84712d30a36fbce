"""Classifies what the job did with the output of each forward in an op window."""

import enum
import math

from ...traces.records import events
from ..state.calls import Call
from ..state.definitions import union
from ..state.op_window import Window
from ..state.ops import Op, Use, descendants

_COMPARISONS = frozenset({"eq", "ne"})
_DISTANCES = frozenset({"pow", "abs", "mul", "linalg_vector_norm", "square"})
_LOSSES = ("loss", "cross_entropy")
_CONSTANTS = ("ones", "zeros", "full", "empty", "rand", "arange", "scalar_tensor", "new_", "fill")


class OutputUse(enum.IntEnum):
    """What became of a forward's output. If calls from one line differ, the highest counts."""

    UNUSED = 0
    READ = 1  # or kept for later
    SCORED = 2  # compared with a label, which no parameter went into
    SCORED_ON_TRAINING_INPUT = 3
    TRAINS = 4  # it went into a backward


def ops_by_forward(window: Window) -> dict[Call[events.Forward], list[Op]]:
    """Return the ops inside each forward, apart from those that a backward recomputed."""
    forwards: dict[Call[events.Forward], list[Op]] = {}
    for op in window.ops:
        if (call := op.within(events.Forward)) is not None and not op.within(events.Backward):
            forwards.setdefault(call, []).append(op)
    return forwards


def is_repeated(call: Call[events.Forward], forwards: dict[Call[events.Forward], list[Op]]) -> bool:
    """Return whether the same line ran the same model again on the same input, in the same step."""

    def reads(forward: Call[events.Forward]) -> object:
        return _inputs(forwards[forward]), union(op.parameters for op in forwards[forward])

    again = (c for c in forwards if c is not call and (c.event, c.step) == (call.event, call.step))
    return bool(_inputs(forwards[call])) and any(reads(other) == reads(call) for other in again)


def output_uses(window: Window) -> dict[Call[events.Forward], OutputUse]:
    """Return what became of each forward's output.

    A forward is left out if the window may have closed before its output was used.
    """
    if window.opaque:
        return {}
    forwards, feeding = ops_by_forward(window), window.feeding()
    trains = {call for call, forward_ops in forwards.items() if _outputs(forward_ops) & feeding}
    inputs = {storage for call in trains for storage in _inputs(forwards[call])}
    last_pass = max((backward.call.order for backward in window.passes), default=0)
    latest = {call.event.stack: call for call in forwards}
    found = dict.fromkeys(trains, OutputUse.TRAINS)
    per_step = _with_new_input_each_step(forwards)
    for call, forward_ops in forwards.items():
        is_cut_off = window.closed_by == "the op limit" and call.order > last_pass
        if call not in trains:
            is_same = bool(_inputs(forward_ops)) and _inputs(forward_ops) <= inputs
            usage = _classify(forward_ops, is_training_input=is_same or call.event in per_step)
            is_kept = call is not latest[call.event.stack] and any(
                map(window.is_alive, forward_ops[-1].outputs)
            )
            usage = max(usage, OutputUse.READ) if is_kept else usage
            if not is_cut_off or (usage is not OutputUse.UNUSED and not call.event.grad_enabled):
                found[call] = usage
    return found


def _with_new_input_each_step(
    forwards: dict[Call[events.Forward], list[Op]],
) -> set[events.Forward]:
    """Return the forwards that got a new input in the very next step.

    Their input is taken to be the training batch, since held-out data would stay the same.
    """
    found, previous = set(), dict[events.Forward, Call[events.Forward]]()
    for call, forward_ops in forwards.items():
        earlier, previous[call.event] = previous.get(call.event), call
        if earlier is not None and call.step == earlier.step + 1:
            is_alone = sum(c.event == call.event and c.step == earlier.step for c in forwards) == 1
            if is_alone and _origins(forward_ops) != _origins(forwards[earlier]):
                found.add(call.event)
    return found


def _origins(forward_ops: list[Op]) -> set[object]:
    """Identify a forward's input or, if indexing picked it, the source and the indices."""
    first = next(
        (
            use
            for op in forward_ops
            for use in op.inputs
            if not _is_derived(use) and use.tensor.shape
        ),
        None,
    )
    picks = [op for op in first.sources if op.name == "index"] if first else []
    return {(u.tensor.storage, u.tensor.offset) for op in picks for u in op.inputs} or {
        *_inputs(forward_ops)
    }


def _outputs(forward_ops: list[Op]) -> set[Op]:
    """Return the ops that may have made a forward's output.

    Ops that only update a buffer are left out, since a later forward reads that buffer too.
    """
    return {op for op in forward_ops if op.ancestry and not op.event.writes} | set(forward_ops[-1:])


def _inputs(forward_ops: list[Op]) -> set[tuple[int | None, int, tuple[int, ...]]]:
    """Identify the first tensor that a forward read which no parameter went into, if any."""
    data = (
        use.tensor
        for op in forward_ops
        for use in op.inputs
        if not _is_derived(use) and use.tensor.shape
    )
    return {(t.storage, t.offset, t.shape) for t in [next(data, None)] if t is not None}


def _classify(forward_ops: list[Op], is_training_input: bool) -> OutputUse:
    """Classify a forward that went into no backward, from the ops inside it."""
    after = descendants(_outputs(forward_ops))
    # A model may compute its own loss, which then counts once something outside reads it.
    outside = [
        op for op in after if op.within(events.Forward) is None and not op.within(events.Step)
    ]
    if not outside:
        return OutputUse.UNUSED
    if any(
        _scores(op)
        for op in after
        if not op.within(events.Step) and (op in outside or _is_loss(op))
    ):
        return OutputUse.SCORED_ON_TRAINING_INPUT if is_training_input else OutputUse.SCORED
    return OutputUse.READ


def _is_loss(op: Op) -> bool:
    return any(word in op.name for word in _LOSSES)


def _scores(op: Op) -> bool:
    """Whether an op compares a model's output with a label."""
    is_distance = op.name == "sub" and any(c.name in _DISTANCES for c in op.consumers)
    if not (_is_loss(op) or op.name in _COMPARISONS or is_distance):
        return False
    return any(map(_is_derived, op.inputs)) and any(map(_is_label, op.inputs))


def _is_derived(use: Use) -> bool:
    """Whether a tensor is a parameter, or was computed from one."""
    return use.tensor.parameter is not None or any(source.ancestry for source in use.sources)


def _is_label(use: Use) -> bool:
    is_constant = any(source.name.startswith(_CONSTANTS) for source in use.sources)
    return not _is_derived(use) and not is_constant and math.prod(use.tensor.shape) > 1
