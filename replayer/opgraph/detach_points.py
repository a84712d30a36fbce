"""Finds where a value in an op window was detached from the parameters.

When a loss has no gradient, autograd can only say that its graph ends. The window's dataflow graph
goes on, since it follows values and not gradients. So the search walks upstream from the detached
value until it meets an op that still read an attached tensor. That op is the detach point, and its
name and grad mode tell the kind: `detach`, `no_grad`, an op with no derivative, and so on.

The walk fails if the value left torch, as in `torch.tensor(loss.item())`, because no edge joins the
new tensor to the old one. The walk then ends at an op that made a tensor from Python data, and the
detach point is a guess: the last attached value that left for Python before that op.
`autograd.grad` without `create_graph` also breaks the chain, and is recognised by the shapes of its
results.
"""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...traces.records import events, ops
from ..state.calls import Location
from ..state.definitions import Mask, members
from ..state.op_window import Window, behind
from ..state.ops import Op, Use

ITEM_OP = "_local_scalar_dense"  # the op behind `.item()` and `float()`
# These make a tensor from Python data.
_FROM_PYTHON = ("lift_fresh", "lift_fresh_copy", "scalar_tensor", "full")

# These pass a scalar on unchanged, or gather some to be summed.
_PASSING = frozenset(
    "view _unsafe_view reshape squeeze unsqueeze select clone _to_copy alias sum mean".split()  # noqa: SIM905
)
_GATHERING = ("stack", "cat")


class DetachKind(enum.Enum):
    """How a value was detached, most suspicious first. The last two are usually intended."""

    COLLECTIVE = enum.auto()
    ITEM = enum.auto()
    NUMPY = enum.auto()
    NEW_TENSOR = enum.auto()
    NOT_DIFFERENTIABLE = enum.auto()
    FIRST_ORDER = enum.auto()  # `autograd.grad` without `create_graph`
    NO_GRAD = enum.auto()
    DETACH = enum.auto()


class DetachPoint(NamedTuple):
    """The op at which a value was detached.

    If the value left for Python there, `rebuilt` is the op that made a tensor of it again.
    """

    kind: DetachKind
    op: Op
    rebuilt: Op | None = None
    call: Location | None = None  # the call that detached the value, if no op did

    @property
    def is_explicit(self) -> bool:
        return self.kind in (DetachKind.NO_GRAD, DetachKind.DETACH)


class Term(NamedTuple):
    """A scalar that `added_by` adds into a loss. `weight` has only the factors that are known."""

    value: Use | float
    weight: float
    added_by: Op | None


def find_behind(use: Use, window: Window) -> list[DetachPoint]:
    """Return the points at which a value was detached, likeliest first.

    The list is empty if no parameter went into the value.
    """
    points, constructors = [], []
    pending = list(use.sources)
    seen = set(pending)
    while pending:
        op = pending.pop()
        if _reads_only_shape(op):
            continue
        if op.reads_attached:
            points.append(DetachPoint(kind_of(op), op))
            continue
        if op.name in _FROM_PYTHON:
            constructors.append(op)
        pending += [parent for parent in op.parents if parent not in seen]
        seen.update(op.parents)
    if not points and (first_order := _first_order(seen, window)):
        return [first_order]
    if constructors and not points:
        constructor = max(constructors, key=lambda op: op.number)
        points = [
            _copied_losses(constructor, window)
            or _last_left_for_python(constructor, window)
            or DetachPoint(DetachKind.NEW_TENSOR, constructor)
        ]
    return sorted(points, key=lambda point: (point.kind.value, -point.op.number))


def find_for_parameters(parameters: Mask, feeding: set[Op]) -> dict[int, DetachPoint]:
    """Return the first detach point among the `feeding` ops for each of these parameters."""
    found: dict[int, DetachPoint] = {}
    for op in sorted(feeding if parameters else (), key=lambda op: op.number):
        if not op.ancestry & parameters or op.within(events.Step) or not op.reads_attached:
            continue
        passed_on = (
            use for consumer in op.consumers for use in consumer.inputs if op in use.sources
        )
        is_detached = not op.event.grad_enabled or not any(use.attached for use in passed_on)
        if op.consumers and is_detached:
            for parameter in members(op.ancestry & parameters):
                found.setdefault(parameter, DetachPoint(kind_of(op), op))
    return found


def kind_of(op: Op) -> DetachKind:
    """Classify an op that read an attached tensor and returned a detached one."""
    if "c10d" in op.namespace:
        return DetachKind.COLLECTIVE
    if op.name == ITEM_OP:
        return DetachKind.ITEM
    if op.name == "detach":
        return DetachKind.NUMPY if _leaves_as_array(op) else DetachKind.DETACH
    return DetachKind.NOT_DIFFERENTIABLE if op.event.grad_enabled else DetachKind.NO_GRAD


def terms_of(root: Use) -> list[Term]:
    """Split a scalar loss into the terms that were added up. Every partial sum is listed too."""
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


def _operands(op: Op, term: Term) -> Iterator[Term]:
    """Yield the terms that `op` combined into `term`, if it is a sum or a scaling."""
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
    """Whether a detached tensor went on to `numpy()`.

    That call shows as a second `detach`, after the job's own, whose result nothing reads.
    """
    while len(op.consumers) == 1 and op.consumers[0].name in ("detach", "_to_copy"):
        op = op.consumers[0]
        if not op.consumers and op.name == "detach":
            return True
    return False


def _first_order(feeding: set[Op], window: Window) -> DetachPoint | None:
    """Return the `autograd.grad` without `create_graph` whose results these ops read, if any."""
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


def _copied_losses(constructor: Op, window: Window) -> DetachPoint | None:
    """Return the detach point if `constructor` is a `torch.tensor([a, b])` of attached scalars.

    In older traces that call reads its items without any op. The sign is that as many attached
    scalars as it has elements are left with no reader at all.
    """
    since = max(
        (p.call.order for p in window.passes if p.call.order < constructor.order), default=0
    )
    unread = [
        op
        for op in window.ops[: constructor.number]
        if op.order > since and _is_unread_attached_scalar(op)
    ]
    count = math.prod(constructor.outputs[0].shape) if constructor.outputs else 0
    copies_all = constructor.name.startswith("lift_fresh") and 0 < count == len(unread)
    return DetachPoint(DetachKind.NEW_TENSOR, unread[-1], call=constructor) if copies_all else None


def _is_unread_attached_scalar(op: Op) -> bool:
    keeps_graph = op.reads_attached and op.event.grad_enabled and op.name != "detach"
    return keeps_graph and not op.consumers and bool(op.outputs) and _is_scalar(op.outputs[0])


def _last_left_for_python(constructor: Op, window: Window) -> DetachPoint | None:
    """Return the last value that left for Python before `constructor`, since the last backward."""
    earlier = [p.call.order for p in window.passes if p.call.order < constructor.order]
    for op in reversed(window.ops[: constructor.number]):
        if op.order < max(earlier, default=0):
            break
        if op.reads_attached and op.name == ITEM_OP and op.event.stack == constructor.event.stack:
            # The constructor itself read the value, as `torch.tensor([a, b])` does.
            return DetachPoint(DetachKind.NEW_TENSOR, op, call=constructor)
        if op.reads_attached and kind_of(op) in (DetachKind.ITEM, DetachKind.NUMPY):
            return DetachPoint(kind_of(op), op, constructor)
        was_detached_earlier = bool(op.inputs and op.ancestry) and not op.reads_attached
        if op.name == ITEM_OP and was_detached_earlier:
            return DetachPoint(DetachKind.ITEM, op, constructor)
    return None
