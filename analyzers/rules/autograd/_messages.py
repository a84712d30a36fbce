"""Describes detach points: the places where a value lost its connection to the autograd graph."""

from ....replayer import formatting, frameworks
from ....replayer.opgraph.detach_points import DetachKind, DetachPoint
from ....replayer.state.calls import Location
from ....traces.records import events

_DESCRIPTIONS = {
    DetachKind.COLLECTIVE: "{op} copied the value without its graph",
    DetachKind.ITEM: "item() turned the value into a Python number",
    DetachKind.NUMPY: "the value left torch as a NumPy array",
    DetachKind.NEW_TENSOR: "a new tensor was made from plain values",
    DetachKind.NOT_DIFFERENTIABLE: "{op} has no gradient",
    DetachKind.FIRST_ORDER: "autograd.grad ran without create_graph=True",
    DetachKind.NO_GRAD: "{op} ran with gradients disabled",
    DetachKind.DETACH: "the value was detached from its graph",
}

_FIXES = {
    DetachKind.COLLECTIVE: (
        "put this rank's own tensor back among the gathered copies, or use "
        "torch.distributed.nn.functional, whose collectives carry gradients"
    ),
    DetachKind.ITEM: "keep the tensor for the loss, and call item() only on what is logged",
    DetachKind.NUMPY: "compute the loss with torch operations, on the tensor itself",
    DetachKind.NEW_TENSOR: (
        "combine the tensors with torch.stack or sum instead of building a new one"
    ),
    DetachKind.NOT_DIFFERENTIABLE: (
        "compute the loss from this op's input, or use a differentiable form of the op"
    ),
    DetachKind.FIRST_ORDER: "pass create_graph=True, so that the penalty can be differentiated",
    DetachKind.NO_GRAD: "compute the loss with gradients enabled",
    DetachKind.DETACH: (
        "use the tensor itself in the loss, and detach only targets and logged values"
    ),
}


def describe(point: DetachPoint) -> str:
    is_whole_forward = locate(point) not in (point.op, point.call)
    if is_whole_forward:
        return "the forward ran with gradients disabled"
    name = point.op.name
    if point.kind is DetachKind.COLLECTIVE:
        name = formatting.collective(name)
    return _DESCRIPTIONS[point.kind].format(op=name)


def fix(kind: DetachKind, at: Location) -> str:
    if kind is DetachKind.NO_GRAD and frameworks.is_metric(at.stack):
        return "a metric's update() and compute() keep no graph: use a loss function for the loss"
    return _FIXES[kind]


def locate(point: DetachPoint) -> Location:
    """Return the op, or the enclosing forward if all of that ran with gradients disabled."""
    forward = point.op.within(events.Forward)
    if point.kind is DetachKind.NO_GRAD and forward is not None and not forward.event.grad_enabled:
        return forward
    return point.call or point.op
