"""Finds the batch dimension of a forward's input, and follows it to every storage that has it.

It is followed both ways, so that it also reaches labels, masks and zeros that were made to fit.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...traces.records.ops import Tensor
from . import dimensions
from .dimensions import Dimension, Link
from .lifetimes import MODEL_STATE, Block, Lifetimes

# Pairwise losses are quadratic in the batch. Nothing real goes beyond triplets.
_HIGHEST_POWER = 3

# A storage has an axis or two. This bounds the work on one that is viewed in very many ways.
_MAX_AXES = 8


class Scaling(NamedTuple):
    """Each block in `powers` grows with that power of the batch size, and the others not at all."""

    batch_size: int
    source: Dimension
    powers: dict[Block, int]


class _Axis(NamedTuple):
    """Where the batch lies in a storage: `extent` samples, `stride` elements apart."""

    stride: int
    extent: int


_Axes = dict[int | None, set[_Axis]]  # by storage


def find_scaling(window: Lifetimes, stated: int | None = None) -> Scaling | None:
    """`stated` is the batch size that the run had, if the user gave it."""
    flow, inputs = _Flow(window), list(_forward_inputs(window))
    if not inputs:
        return None
    expected = stated or window.loader_batch_size
    source = max(_candidates(inputs[0]), key=lambda d: flow.plausibility(d, expected))
    axes: _Axes = defaultdict(set)
    for tensor in inputs:
        fitting = [d for d in _candidates(tensor) if d.size == source.size]
        if fitting and not any(_axis_in(d, axes) for d in _candidates(tensor)):
            flow.spread(min(fitting, key=lambda d: d.position != source.position), axes)
    size = source.size
    if expected and (stated or expected % size == 0 or (expected > 1 and size % expected == 0)):
        size = expected  # the forward gets a part of each batch, or several views of each sample
    return Scaling(size, source, flow.powers(axes))


class _Flow:
    def __init__(self, window: Lifetimes) -> None:
        self._blocks = window.blocks
        self._fixed = {None, *(b.storage for b in window.blocks if b.category in MODEL_STATE)}
        self._lasting = {b.storage for b in window.blocks if not b.made and b.died is None}
        self._views: dict[int | None, list[Tensor]] = defaultdict(list)
        self._links: dict[int | None, list[tuple[Dimension, Link]]] = defaultdict(list)
        for op in window.operations:
            for tensor in op.inputs + op.outputs:
                self._views[tensor.storage].append(tensor)
            for link in dimensions.links(op):
                for source in link.sources:
                    self._links[source.tensor.storage].append((source, link))
        self._known = list(filter(None, map(dimensions.known_batch_dimension, window.operations)))

    def plausibility(self, candidate: Dimension, expected: int | None) -> tuple[bool, ...]:
        """Among equals the first dimension wins."""
        axes: _Axes = defaultdict(set)
        meets_weights = self.spread(candidate, axes)
        is_known = any(_axis_in(dimension, axes) for dimension in self._known)
        return (candidate.size == expected, is_known, not meets_weights or candidate.position == 0)

    def spread(self, start: Dimension, axes: _Axes) -> bool:
        """Adds to `axes`. Returns whether it ran into a dimension of a weight."""
        meets_weights = False
        pending = [(start, _Axis(1, start.size))]  # strides count positions in the dimension
        followed: set[tuple[int, _Axis]] = set()
        while pending:
            dimension, within = pending.pop()
            storage = dimension.tensor.storage
            if storage in self._fixed:
                meets_weights |= dimension.size > 1
                continue
            axis = _Axis(_stride(dimension) * within.stride, within.extent)
            if not axis.stride or axis in axes[storage] or len(axes[storage]) >= _MAX_AXES:
                continue
            axes[storage].add(axis)
            for source, link in self._links[storage]:
                if not _holds(source, axis) or self._is_dataset(source, axis):
                    continue
                found = _Axis(axis.stride // _stride(source), axis.extent)
                if (id(link), found) not in followed:
                    followed.add((id(link), found))
                    pending += [(target, _fitted(found, target)) for target in link.targets]
        return meets_weights

    def powers(self, axes: _Axes) -> dict[Block, int]:
        powers = {}
        for block in self._blocks:
            if found := axes.get(block.storage):
                views = [_candidates(tensor) for tensor in self._views[block.storage]]
                if not any(self._is_dataset(d, a) for view in views for d in view for a in found):
                    powers[block] = min(_count_apart(found), _HIGHEST_POWER)
        # No op reads what the step before left behind, but this step makes the same again.
        alike = {(block.shape, block.size): power for block, power in powers.items()}
        for block in self._blocks:
            is_left_over = block.died is not None and block.storage not in self._views
            if is_left_over and block.category not in MODEL_STATE:
                powers[block] = alike.get((block.shape, block.size), 0)
        return powers

    def _is_dataset(self, dimension: Dimension, axis: _Axis) -> bool:
        """Whether batches are only slices of it."""
        is_longer = _stride(dimension) * dimension.size > axis.stride * axis.extent
        return is_longer and dimension.tensor.storage in self._lasting and _holds(dimension, axis)


def _forward_inputs(window: Lifetimes) -> Iterator[Tensor]:
    """For each forward, the first tensor that it read from outside."""
    fixed = {None, *(block.storage for block in window.blocks if block.category in MODEL_STATE)}
    outside: dict[int, list[Tensor]] = defaultdict(list)
    made_in: dict[int | None, int] = {}
    for op in window.operations:
        data = [t for t in op.inputs if t.storage not in fixed and t.shape and min(t.shape) > 0]
        if op.forward:
            outside[op.forward] += [t for t in data if made_in.get(t.storage) != op.forward]
        elif op.event.grad_enabled and any(t.parameter is not None for t in op.inputs):
            outside[0] += data  # for a job without modules
        for tensor in op.inputs:
            made_in.setdefault(tensor.storage, 0)
        for tensor in op.outputs:
            made_in.setdefault(tensor.storage, op.forward)
    for forward, tensors in outside.items():
        if tensors and (forward or len(outside) == 1):
            yield next((t for t in tensors if t.shape in window.input_shapes), tensors[0])


def _candidates(tensor: Tensor) -> list[Dimension]:
    return [Dimension(tensor, position) for position in range(len(tensor.shape))]


def _stride(dimension: Dimension) -> int:
    strides = dimension.tensor.stride
    return max(0, strides[dimension.position]) if dimension.position < len(strides) else 0


def _holds(dimension: Dimension, axis: _Axis) -> bool:
    """Whether the axis lies within this dimension, which may be several that a view merged."""
    stride = _stride(dimension)
    if not stride or axis.stride % stride or axis.stride * axis.extent > stride * dimension.size:
        return False
    if axis.extent > 1:
        return True
    # A batch of one lies at the edge of two dimensions. It is the first that has only room for it.
    own = (d for d in _candidates(dimension.tensor) if d.size == 1 and _stride(d) == axis.stride)
    first = next(own, None)
    return first == dimension if first else axis.stride > stride


def _axis_in(dimension: Dimension, axes: _Axes) -> bool:
    return any(_holds(dimension, axis) for axis in axes.get(dimension.tensor.storage, ()))


def _fitted(axis: _Axis, target: Dimension) -> _Axis:
    """A dimension that is no multiple of the batch, such as a selection's, grows as a whole."""
    fits = target.size % (axis.stride * axis.extent) == 0
    return axis if fits else _Axis(1, max(1, target.size))


def _count_apart(axes: set[_Axis]) -> int:
    """Axes that overlap are one. Those of length one cannot be told apart, and count as one too."""
    count, end = 0, 0
    for axis in sorted(axis for axis in axes if axis.extent > 1):
        count += axis.stride >= end
        end = max(end, axis.stride * axis.extent)
    return max(count, 1)
