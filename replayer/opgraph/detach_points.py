"""Finds where a value in a window lost its connection to the parameters."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...traces.records import events, ops
from ..state.calls import Location
from ..state.definitions import Mask, members
from ..state.op_window import Window, behind
from ..state.ops import Op, Use

_READ_OUT = "_local_scalar_dense"
_FROM_PYTHON = ("lift_fresh", "lift_fresh_copy", "scalar_tensor", "full")

# These pass a scalar on unchanged, or gather some to be summed.
_PASSING = frozenset(
    "view _unsafe_view reshape squeeze unsqueeze select clone _to_copy alias sum mean".split()  # noqa: SIM905
)
_GATHERING = ("stack", "cat")


class DetachKind(enum.Enum):
    """In order of suspicion: the last two are what one writes to stop a gradient on purpose."""

    COLLECTIVE = enum.auto()
    ITEM = enum.auto()
    NUMPY = enum.auto()
    NEW_TENSOR = enum.auto()
    NOT_DIFFERENTIABLE = enum.auto()
    FIRST_ORDER = enum.auto()  # `autograd.grad` without `create_graph`
    NO_GRAD = enum.auto()
    DETACH = enum.auto()


class DetachPoint(NamedTuple):
    """`rebuilt` is the op that made a tensor again, of a value that had left for Python."""

    kind: DetachKind
    op: Op
    rebuilt: Op | None = None
    call: Location | None = None  # that made the cut, if no op did

    @property
    def is_explicit(self) -> bool:
        return self.kind in (DetachKind.NO_GRAD, DetachKind.DETACH)


class Term(NamedTuple):
    """A scalar that is added into a loss with this weight, where the weight is known."""

    value: Use | float
    weight: float
    added_by: Op | None


def find_behind(use: Use, window: Window) -> list[DetachPoint]:
    """Why a value is not attached, likeliest first. Empty if no parameter went into it."""
    cuts, entries = [], []
    pending = list(use.sources)
    seen = set(pending)
    while pending:
        op = pending.pop()
        if _reads_only_shape(op):
            continue
        if op.reads_attached:
            cuts.append(DetachPoint(kind_of(op), op))
            continue
        if op.name in _FROM_PYTHON:
            entries.append(op)
        pending += [parent for parent in op.parents if parent not in seen]
        seen.update(op.parents)
    if not cuts and (first_order := _first_order(seen, window)):
        return [first_order]
    if entries and not cuts:
        entry = max(entries, key=lambda op: op.number)
        cuts = [
            _copied_losses(entry, window)
            or _exit_before(entry, window)
            or DetachPoint(DetachKind.NEW_TENSOR, entry)
        ]
    return sorted(cuts, key=lambda cut: (cut.kind.value, -cut.op.number))


def find_for_parameters(parameters: Mask, feeding: set[Op]) -> dict[int, DetachPoint]:
    """For each of these parameters that went into these ops, where it was cut from the graph."""
    found: dict[int, DetachPoint] = {}
    for op in sorted(feeding if parameters else (), key=lambda op: op.number):
        if not op.ancestry & parameters or op.within(events.Step) or not op.reads_attached:
            continue
        passed_on = (
            use for consumer in op.consumers for use in consumer.inputs if op in use.sources
        )
        is_cut = not op.event.grad_enabled or not any(use.attached for use in passed_on)
        if op.consumers and is_cut:
            for parameter in members(op.ancestry & parameters):
                found.setdefault(parameter, DetachPoint(kind_of(op), op))
    return found


def kind_of(op: Op) -> DetachKind:
    if "c10d" in op.namespace:
        return DetachKind.COLLECTIVE
    if op.name == _READ_OUT:
        return DetachKind.ITEM
    if op.name == "detach":
        return DetachKind.NUMPY if _leaves_as_array(op) else DetachKind.DETACH
    return DetachKind.NOT_DIFFERENTIABLE if op.event.grad_enabled else DetachKind.NO_GRAD


def terms_of(root: Use) -> list[Term]:
    """Take a scalar loss apart into what was added up. Every partial sum is listed too."""
    terms = []
    pending = [Term(root, 1.0, None)]
    seen: set[Op] = set()
    while pending:
        terms.append(term := pending.pop())
        use = term.value
        if isinstance(use, Use) and use.attached and use.sources and use.sources[-1] not in seen:
            seen.add(op := use.sources[-1])
            pending += _operands(op, term)
    return terms


def item_calls(window: Window) -> list[Op]:
    """The `.item()` calls on scalars that were attached."""
    return [op for op in window.ops if op.name == _READ_OUT and op.reads_attached and op.value]


def _operands(op: Op, term: Term) -> Iterator[Term]:
    name, uses = op.name.rstrip("_"), op.inputs
    numbers = [float(a) for a in op.event.arguments if type(a) in (int, float)]
    gathered = any(parent.name in _GATHERING for parent in op.parents)
    # The mean of a sum is the sum of the means. Elsewhere, a constant may be a target or a weight.
    is_linear = name in ("mean", "sum", "add") or (name in ("mul", "div") and len(uses) == 1)
    is_scalar = gathered or all(_is_scalar(use.tensor) for use in uses)
    if not is_scalar and (not is_linear or op.within(events.Forward)):
        return
    if name in ("add", "sub", "rsub"):
        signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}[name]
        operands: list[Use | float] = [*uses, *numbers]
        for operand, sign in zip(operands, signs, strict=False):
            yield Term(operand, sign * term.weight, op)
    elif name in _GATHERING:
        yield from (Term(use, term.weight, op) for use in uses)
    elif name == "neg":
        yield from (Term(use, -term.weight, term.added_by) for use in uses)
    elif name in ("mul", "div") or op.name in _PASSING:
        factor = numbers[0] if numbers and name in ("mul", "div") else 1.0
        factor = 1 / factor if name == "div" and factor else factor
        attached = [use for use in uses if use.attached]
        if len(attached) == 1:
            yield Term(attached[0], factor * term.weight, term.added_by)


def _is_scalar(tensor: ops.Tensor) -> bool:
    return math.prod(tensor.shape) == 1


def _reads_only_shape(op: Op) -> bool:
    return op.name.endswith("_like") or op.name.startswith("new_")


def _leaves_as_array(op: Op) -> bool:
    """`numpy()` shows as a detach that nothing reads, after the job's own."""
    while len(op.consumers) == 1 and op.consumers[0].name in ("detach", "_to_copy"):
        op = op.consumers[0]
        if not op.consumers and op.name == "detach":
            return True
    return False


def _first_order(feeding: set[Op], window: Window) -> DetachPoint | None:
    """Whether the value is made from what an `autograd.grad` that built no graph returned."""
    for backward in window.passes:
        event = backward.call.event
        if not event.accumulates and not event.create_graph and backward.roots:
            leaves = (
                use
                for op in behind(backward)
                for use in op.inputs
                if use.autograd_state == ops.LEAF
            )
            shapes = {use.tensor.shape for use in leaves}
            read = (op for op, tensor in window.readers_after(backward) if tensor.shape in shapes)
            if backward.roots[0].sources and not feeding.isdisjoint(read):
                return DetachPoint(
                    DetachKind.FIRST_ORDER, backward.roots[0].sources[0], call=backward.call
                )
    return None


def _copied_losses(entry: Op, window: Window) -> DetachPoint | None:
    """`torch.tensor([a, b])` reads its items unseen, and leaves them with no reader at all."""
    since = max((p.call.order for p in window.passes if p.call.order < entry.order), default=0)
    dangling = [
        op
        for op in window.ops[: entry.number]
        if op.order > since and op.reads_attached and op.event.grad_enabled and not op.consumers
        if op.outputs and _is_scalar(op.outputs[0]) and op.name != "detach"
    ]
    count = math.prod(entry.outputs[0].shape) if entry.outputs else 0
    is_whole = entry.name.startswith("lift_fresh") and 0 < count == len(dangling)
    return DetachPoint(DetachKind.NEW_TENSOR, dangling[-1], call=entry) if is_whole else None


def _exit_before(entry: Op, window: Window) -> DetachPoint | None:
    """The last value to leave for Python before this op, since the last backward."""
    earlier = [p.call.order for p in window.passes if p.call.order < entry.order]
    for op in reversed(window.ops[: entry.number]):
        if op.order < max(earlier, default=0):
            break
        if op.reads_attached and kind_of(op) in (DetachKind.ITEM, DetachKind.NUMPY):
            return DetachPoint(kind_of(op), op, entry)
        if op.name == _READ_OUT and op.inputs and not op.reads_attached and op.ancestry:
            return DetachPoint(DetachKind.ITEM, op, entry)
    return None
