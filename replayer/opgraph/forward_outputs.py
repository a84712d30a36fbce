"""What became of each forward's output in a window."""

import enum
import math

from ...traces.records import events
from ..state.calls import Call
from ..state.op_window import Window
from ..state.ops import Op, Use, descendants

_COMPARISONS = frozenset({"eq", "ne"})
_DISTANCES = frozenset({"pow", "abs", "mul", "linalg_vector_norm", "square"})
_LOSSES = ("loss", "cross_entropy")
_CONSTANTS = ("ones", "zeros", "full", "empty", "rand", "arange", "scalar_tensor", "new_", "fill")


class OutputUse(enum.IntEnum):
    """Where several calls from one line differ, the highest speaks for the line."""

    UNUSED = 0
    READ = 1  # or kept for later
    SCORED = 2  # against something that no parameter went into
    SCORED_ON_TRAINING_INPUT = 3
    TRAINS = 4  # it went into a backward


def output_uses(window: Window) -> dict[Call[events.Forward], OutputUse]:
    """A forward that the window's end may have cut off from its fate is left out."""
    if window.opaque:
        return {}
    inside: dict[Call[events.Forward], list[Op]] = {}
    for op in window.ops:
        if (call := op.within(events.Forward)) is not None and not op.within(events.Backward):
            inside.setdefault(call, []).append(op)
    feeding = window.feeding()
    trains = {call for call, own in inside.items() if _outputs(own) & feeding}
    inputs = {storage for call in trains for storage in _inputs(inside[call])}
    last_pass = max((backward.call.order for backward in window.passes), default=0)
    latest = {call.event.stack: call for call in inside}
    found = dict.fromkeys(trains, OutputUse.TRAINS)
    per_step = _follow_the_batch(inside)
    for call, own in inside.items():
        is_cut_off = window.closed_by == "the op limit" and call.order > last_pass
        if call not in trains:
            is_same = bool(_inputs(own)) and _inputs(own) <= inputs
            fate = _fate(own, is_training_input=is_same or call.event in per_step)
            is_kept = call is not latest[call.event.stack] and any(
                map(window.is_alive, own[-1].outputs)
            )
            fate = max(fate, OutputUse.READ) if is_kept else fate
            if not is_cut_off or (fate is not OutputUse.UNUSED and not call.event.grad_enabled):
                found[call] = fate
    return found


def _follow_the_batch(inside: dict[Call[events.Forward], list[Op]]) -> set[events.Forward]:
    """The forwards that got a new input in the very next step. Held-out data stays the same."""
    found, previous = set(), dict[events.Forward, Call[events.Forward]]()
    for call, own in inside.items():
        earlier, previous[call.event] = previous.get(call.event), call
        if earlier is not None and call.step == earlier.step + 1:
            is_alone = sum(c.event == call.event and c.step == earlier.step for c in inside) == 1
            if is_alone and _origins(own) != _origins(inside[earlier]):
                found.add(call.event)
    return found


def _origins(own: list[Op]) -> set[object]:
    """Its input or, if that was picked by a mask or indices, what it was picked from and by."""
    first = next(
        (use for op in own for use in op.inputs if not _is_derived(use) and use.tensor.shape), None
    )
    picks = [op for op in first.sources if op.name == "index"] if first else []
    return {(u.tensor.storage, u.tensor.offset) for op in picks for u in op.inputs} or {
        *_inputs(own)
    }


def _outputs(own: list[Op]) -> set[Op]:
    """Not the ops that only update a buffer, which a later forward also reads."""
    return {op for op in own if op.ancestry and not op.event.writes} | set(own[-1:])


def _inputs(own: list[Op]) -> set[tuple[int | None, int, tuple[int, ...]]]:
    """The first tensor that it read, other than a parameter."""
    data = (
        use.tensor for op in own for use in op.inputs if not _is_derived(use) and use.tensor.shape
    )
    return {(t.storage, t.offset, t.shape) for t in [next(data, None)] if t is not None}


def _fate(own: list[Op], is_training_input: bool) -> OutputUse:
    after = descendants(_outputs(own))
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
    is_distance = op.name == "sub" and any(c.name in _DISTANCES for c in op.consumers)
    if not (_is_loss(op) or op.name in _COMPARISONS or is_distance):
        return False
    return any(map(_is_derived, op.inputs)) and any(map(_is_label, op.inputs))


def _is_derived(use: Use) -> bool:
    return use.tensor.parameter is not None or any(source.ancestry for source in use.sources)


def _is_label(use: Use) -> bool:
    is_constant = any(source.name.startswith(_CONSTANTS) for source in use.sources)
    return not _is_derived(use) and not is_constant and math.prod(use.tensor.shape) > 1
