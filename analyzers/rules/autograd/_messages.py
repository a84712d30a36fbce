"""How to speak of a place where a graph was cut."""

from ....replayer import formatting
from ....replayer.opgraph.detach_points import Cut, Kind
from ....replayer.state.calls import Moment
from ....traces.records import events

_WHAT = {
    Kind.COLLECTIVE: "{op} copied the value without its graph",
    Kind.ITEM: "item() turned the value into a Python number",
    Kind.NUMPY: "the value left torch as a NumPy array",
    Kind.NEW_TENSOR: "a new tensor was made from plain values",
    Kind.NOT_DIFFERENTIABLE: "{op} has no gradient",
    Kind.FIRST_ORDER: "autograd.grad ran without create_graph=True",
    Kind.NO_GRAD: "{op} ran with gradients disabled",
    Kind.DETACH: "the value was detached from its graph",
}

_FIXES = {
    Kind.COLLECTIVE: (
        "put this rank's own tensor back among the gathered copies, or use "
        "torch.distributed.nn.functional, whose collectives carry gradients"
    ),
    Kind.ITEM: "keep the tensor for the loss, and call item() only on what is logged",
    Kind.NUMPY: "compute the loss with torch operations, on the tensor itself",
    Kind.NEW_TENSOR: "combine the tensors with torch.stack or sum instead of building a new one",
    Kind.NOT_DIFFERENTIABLE: "compute the loss from this op's input, or use a soft form of the op",
    Kind.FIRST_ORDER: "pass create_graph=True, so that the penalty can be differentiated",
    Kind.NO_GRAD: "compute the loss with gradients enabled",
    Kind.DETACH: "use the tensor itself in the loss, and detach only targets and logged values",
}


def what(cut: Cut) -> str:
    if place(cut) not in (cut.op, cut.call):
        return "the forward ran with gradients disabled"
    name = formatting.collective(cut.op.name) if cut.kind is Kind.COLLECTIVE else cut.op.name
    return _WHAT[cut.kind].format(op=name)


def fix(kind: Kind, moment: Moment) -> str:
    if kind is Kind.NO_GRAD and any(s.module.startswith("torchmetrics.") for s in moment.stack):
        return "a metric's update() and compute() keep no graph: use a loss function for the loss"
    return _FIXES[kind]


def place(cut: Cut) -> Moment:
    """The op, or the forward around it if all of that ran without gradients."""
    forward = cut.op.within(events.Forward)
    if cut.kind is Kind.NO_GRAD and forward is not None and not forward.event.grad_enabled:
        return forward
    return cut.call or cut.op
