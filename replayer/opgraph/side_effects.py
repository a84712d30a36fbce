"""Finds the ops in a forward that only training should run: dropout, and changes to its state."""

import enum
from collections.abc import Iterator

from .. import frameworks
from ..state.ops import Op, Use

_FUSED_DROPOUTS = ("native_dropout", "_fused_dropout")
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_OVERWRITES = ("copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_", "random_")

# A batch norm's arguments are its input, weight, bias, running mean and variance, and its mode.
_RUNNING_MEAN, _TRAINING = 3, 5


class Effect(enum.Enum):
    DROPOUT = enum.auto()
    BATCH_STATISTICS = enum.auto()
    STATE = enum.auto()  # a write to a tensor that outlives the forward


def of_forward(ops: list[Op]) -> Iterator[tuple[Effect, Op]]:
    """Yield the effects among the ops of one forward."""
    weights = (use.tensor for op in ops for use in op.inputs if use.tensor.parameter is not None)
    made, read = {tensor.storage for tensor in weights}, set[int | None]()
    for op in ops:
        inputs = {use.tensor.storage for use in op.inputs}
        if is_dropout(op):
            yield Effect.DROPOUT, op
        elif op.name in _BATCH_NORMS and _updates_statistics(op):
            yield Effect.BATCH_STATISTICS, op
        elif lasting := [use for use in _written(op) if use.tensor.storage not in made]:
            # A buffer that is overwritten before it is read is only scratch space.
            if op.namespace == "c10d" or frameworks.is_sharding(op.stack):
                continue  # it gathers the weights
            if op.name not in _OVERWRITES or lasting[0].tensor.storage in read:
                yield Effect.STATE, op
            else:
                made.add(lasting[0].tensor.storage)
        outputs = {tensor.storage for tensor in op.outputs}
        made |= outputs - inputs
        read |= inputs - outputs


def is_dropout(op: Op) -> bool:
    arguments = op.event.arguments
    rate = next((each for each in arguments if type(each) is float), 0)
    if op.name in _FUSED_DROPOUTS:
        return rate > 0 and not any(each is False for each in arguments)
    if op.name.startswith("_scaled_dot_product"):
        return rate > 0
    # On the host, dropout draws a mask and scales it up. A sampled bit is not scaled.
    return op.name == "bernoulli_" and any(each.name == "div_" for each in op.consumers)


def replaces_whole(op: Op) -> bool:
    """Return whether an op copies over a whole buffer, as a recurrent layer does with its state."""
    sources = (source for use in _written(op) for source in use.sources)
    return op.name == "copy_" and not any(each.name in ("slice", "select") for each in sources)


def feeds(op: Op, feeding: set[Op]) -> bool:
    """Return whether one of the `feeding` ops reads the memory that this op wrote."""
    written = {use.tensor.storage for use in _written(op)}
    return any(use.tensor.storage in written for each in feeding for use in each.inputs if written)


def _updates_statistics(op: Op) -> bool:
    arguments = op.event.arguments
    return len(arguments) > _TRAINING and bool(arguments[_RUNNING_MEAN] and arguments[_TRAINING])


def _written(op: Op) -> list[Use]:
    """Return the tensors that an op changed, other than those in the graph."""
    return [
        use
        for use in op.inputs
        if use.tensor.id in op.event.writes and use.tensor.storage is not None
        if use.tensor.parameter is None and not use.attached
    ]
