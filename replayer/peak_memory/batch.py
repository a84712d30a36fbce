"""Finds the batch dimension of a forward's input, and follows it to every storage that has it.

To predict another batch size we must know which storages grow with the batch. Sizes cannot tell,
since a batch of 256 looks like a hidden size of 256. So the batch dimension is chosen once, on the
input of a forward, and is then propagated through the window's ops. `dimensions.py` says which
dimensions of each op's tensors are the same one. Propagation runs upstream too, so that it reaches
labels, masks and zeros that were made to fit. It stops at weights, gradients and optimizer state,
and at a dataset from which batches are only sliced.

What is propagated is not an index into a shape, which every `view` or `transpose` would change. It
is an *axis* of the storage: a stride and a number of samples. Any view of that storage contains the
axis in the dimension whose stride and size enclose it, even after `[batch, length]` has been
flattened into one dimension. So views need no rules. A storage with two separate axes, such as a
matrix of pairwise similarities, grows with the square of the batch size.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...traces.records.ops import Tensor
from . import dimensions
from .dimensions import Dimension, Link, all_dimensions
from .lifetimes import MODEL_STATE, Block, Lifetimes

# Pairwise losses are quadratic in the batch. Nothing real goes beyond triplets.
_MAX_POWER = 3

# A storage has an axis or two. This bounds the work on one that is viewed in very many ways.
_MAX_AXES = 8


class Scaling(NamedTuple):
    """How a window's memory grows with the batch size.

    `source` is the input dimension that was taken for the batch. Each block in `powers` grows with
    that power of the batch size, and the others do not grow.
    """

    batch_size: int
    source: Dimension
    powers: dict[Block, int]


class _Axis(NamedTuple):
    """Where the batch lies in a storage: `extent` samples, `stride` elements apart."""

    stride: int
    extent: int


_Axes = dict[int | None, set[_Axis]]  # by storage


def find_scaling(window: Lifetimes, stated: int | None = None) -> Scaling | None:
    """Return how the window's storages grow, or None if it holds no input of a forward.

    `stated` is the batch size that the run had, if the user gave it.
    """
    propagator, inputs = _Propagator(window), list(_forward_inputs(window))
    if not inputs:
        return None
    expected = stated or window.loader_batch_size
    source = max(all_dimensions(inputs[0]), key=lambda d: propagator.plausibility(d, expected))
    axes: _Axes = defaultdict(set)
    for tensor in inputs:
        fitting = [d for d in all_dimensions(tensor) if d.size == source.size]
        if fitting and not any(_axis_in(d, axes) for d in all_dimensions(tensor)):
            propagator.propagate(min(fitting, key=lambda d: d.position != source.position), axes)
    size = source.size
    # The forward may get a part of each batch, or several views of each sample.
    if expected:
        gets_part = expected % size == 0
        gets_views = expected > 1 and size % expected == 0
        if stated or gets_part or gets_views:
            size = expected
    return Scaling(size, source, propagator.powers(axes))


class _Propagator:
    """Propagates a dimension through the ops of one window."""

    def __init__(self, window: Lifetimes) -> None:
        self._blocks = window.blocks
        self._fixed = {None, *(b.storage for b in window.blocks if b.category in MODEL_STATE)}
        self._long_lived = {
            b.storage for b in window.blocks if not b.from_op and b.freed_at is None
        }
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
        """Return a sort key for how likely a dimension is to be the batch.

        The evidence, strongest first: it has the expected size, it reaches the batch dimension of
        an op such as a convolution, and it never lines up with a dimension of a weight.
        """
        axes: _Axes = defaultdict(set)
        meets_weights = self.propagate(candidate, axes)
        is_known = any(_axis_in(dimension, axes) for dimension in self._known)
        return (candidate.size == expected, is_known, not meets_weights or candidate.position == 0)

    def propagate(self, start: Dimension, axes: _Axes) -> bool:
        """Add to `axes` every axis that `start` reaches, and return whether it met a weight."""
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
                if not _contains(source, axis) or self._is_dataset(source, axis):
                    continue
                found = _Axis(axis.stride // _stride(source), axis.extent)
                if (id(link), found) not in followed:
                    followed.add((id(link), found))
                    pending += [(target, _fitted(found, target)) for target in link.targets]
        return meets_weights

    def powers(self, axes: _Axes) -> dict[Block, int]:
        """Return the power of the batch size with which each growing block grows."""
        powers = {}
        for block in self._blocks:
            if found := axes.get(block.storage):
                views = [all_dimensions(tensor) for tensor in self._views[block.storage]]
                if not any(self._is_dataset(d, a) for view in views for d in view for a in found):
                    powers[block] = min(_count_separate(found), _MAX_POWER)
        # No op reads what the previous step left behind, so no axis reaches it. But this step makes
        # a block of the same shape, whose power applies.
        alike = {(block.shape, block.size): power for block, power in powers.items()}
        for block in self._blocks:
            is_left_over = block.freed_at is not None and block.storage not in self._views
            if is_left_over and block.category not in MODEL_STATE:
                powers[block] = alike.get((block.shape, block.size), 0)
        return powers

    def _is_dataset(self, dimension: Dimension, axis: _Axis) -> bool:
        """Whether a dimension belongs to a long-lived tensor of which batches are only slices."""
        is_longer = _stride(dimension) * dimension.size > axis.stride * axis.extent
        return (
            is_longer
            and dimension.tensor.storage in self._long_lived
            and _contains(dimension, axis)
        )


def _forward_inputs(window: Lifetimes) -> Iterator[Tensor]:
    """Yield, for each forward, the first tensor that it read from outside."""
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


def _stride(dimension: Dimension) -> int:
    strides = dimension.tensor.stride
    return max(0, strides[dimension.position]) if dimension.position < len(strides) else 0


def _contains(dimension: Dimension, axis: _Axis) -> bool:
    """Whether the axis lies within this dimension, which may be several that a view merged."""
    stride = _stride(dimension)
    if not stride or axis.stride % stride or axis.stride * axis.extent > stride * dimension.size:
        return False
    if axis.extent > 1:
        return True
    # A batch of one lies on the boundary between two dimensions. Prefer the first dimension of size
    # one at that stride.
    own = (d for d in all_dimensions(dimension.tensor) if d.size == 1 and _stride(d) == axis.stride)
    first = next(own, None)
    return first == dimension if first else axis.stride > stride


def _axis_in(dimension: Dimension, axes: _Axes) -> bool:
    return any(_contains(dimension, axis) for axis in axes.get(dimension.tensor.storage, ()))


def _fitted(axis: _Axis, target: Dimension) -> _Axis:
    """Return the axis as it lies in `target`.

    A dimension that is no multiple of the batch, such as the length of a selection, grows as a
    whole.
    """
    fits = target.size % (axis.stride * axis.extent) == 0
    return axis if fits else _Axis(1, max(1, target.size))


def _count_separate(axes: set[_Axis]) -> int:
    """Count the separate axes of a storage.

    Axes that overlap are one. Axes of length one cannot be told apart, so they count as one too.
    """
    count, end = 0, 0
    for axis in sorted(axis for axis in axes if axis.extent > 1):
        if axis.stride >= end:
            count += 1
        end = max(end, axis.stride * axis.extent)
    return max(count, 1)
