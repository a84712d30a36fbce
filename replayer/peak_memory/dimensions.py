"""Says which dimensions of an op's inputs and outputs are the same dimension.

Sizes cannot tell: a batch of 256 looks like a hidden size of 256. Views need no rule here, since
strides say where a dimension went.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...traces.records.ops import Tensor
from .lifetimes import Operation


class Dimension(NamedTuple):
    tensor: Tensor
    position: int

    @property
    def size(self) -> int:
        return self.tensor.shape[self.position]


class Link(NamedTuple):
    """If one of `sources` grows with the batch, so do all `targets`."""

    sources: list[Dimension]
    targets: list[Dimension]


# A letter for each dimension of each argument and result, from the left, as for `einsum`.
_SIGNATURES = {
    "mm": "ab,bc->ac",
    "_int_mm": "ab,bc->ac",
    "_scaled_mm": "ab,bc->ac",
    "addmm": ",ab,bc->ac",
    "_addmm_activation": ",ab,bc->ac",
    "bmm": "nab,nbc->nac",
    "baddbmm": ",nab,nbc->nac",
    "mv": "ab,b->a",
    "addmv": ",ab,b->a",
    "convolution": "n->n",
    "_convolution": "n->n",
    "convolution_backward": "n,n->n",
    "native_group_norm": "n->n,n,n",
    "native_group_norm_backward": "n,n,n,n->n",
    "embedding": ",abcd->abcd",
    "embedding_dense_backward": "abcd,abcd->",
    "_embedding_bag": ",i,n->n,i,n,n",
    "nll_loss_forward": "n,n->n",
    "nll_loss_backward": "n,nc,n->nc",
    "nll_loss2d_forward": "n,n->n",
    "nll_loss2d_backward": "n,n,n->n",
    "_cdist_forward": "a,b->ab",
    "im2col": "n->n",
    "col2im": "n->n",
    "mkldnn_rnn_layer": "tn,,,,,n,n->tn,n,n",
    "mkldnn_rnn_layer_backward": "tn,,,,,n,n,tn,n,n,tn,n,n->tn,,,,,n,n",
}

# For each reduction or stack, the position of the argument that lists the dimensions which its
# inputs have and its outputs lack, or the reverse.
_DROPPED_DIMENSIONS = {
    **dict.fromkeys(("sum", "nansum", "mean", "prod", "logsumexp", "any", "all", "stack"), 1),
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "median"), 1),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), 1),
    **dict.fromkeys(("linalg_vector_norm", "norm", "select_backward"), 2),
}

# The length of the result's first dimension depends on the values in the input.
_SELECTIONS = ("nonzero", "masked_select")
_LENGTHENING = ("cat", "repeat", "repeat_interleave")
_INDEXING = ("index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_")

# These ops take lists of tensors that have nothing to do with each other.
_UNRELATED = ("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")

# For each RNN op, the position of the output that is an opaque buffer for backward. It grows with
# the first output.
_WORKSPACES = {"mkldnn_rnn_layer": 3, "_cudnn_rnn": 3}


def links(op: Operation) -> Iterator[Link]:
    """Yield the links between the dimensions of an op's tensors."""
    for group in _groups(op):
        by_size = defaultdict(list)
        for dimension in group:
            by_size[dimension.size].append(dimension)
        yield from (Link(same, same) for same in by_size.values() if len(same) > 1)
    yield from _one_way(op)


def known_batch_dimension(op: Operation) -> Dimension | None:
    """Return the batch dimension of an op whose definition fixes it, such as a convolution."""
    if not op.inputs or len(op.inputs[0].shape) < 3:
        return None
    if op.name == "convolution" or op.name.startswith("_scaled_dot_product"):
        return Dimension(op.inputs[0], 0)
    return Dimension(op.inputs[0], 1) if op.name in _WORKSPACES else None


def _groups(op: Operation) -> Iterable[list[Dimension]]:
    """Return groups of dimensions that line up.

    Within a group, those of equal size are the same.
    """
    tensors = op.inputs + op.outputs
    is_view = len({tensor.storage for tensor in tensors}) == 1  # `transpose_` counts too
    if is_view or op.name.startswith(_UNRELATED) or not op.inputs:
        return ()
    if op.name in _SIGNATURES:
        return _by_signature(op, _SIGNATURES[op.name])
    if op.name == "matmul" and len(op.inputs) == 2:
        return _by_signature(op, _SIGNATURES["bmm"])  # exact only if both inputs are 3-D
    if (position := _DROPPED_DIMENSIONS.get(op.name)) is not None:
        return _without(tensors, op.items(position) or (op.argument(position, 0),))
    if op.name in _INDEXING:
        return _indexed(op)
    if op.name in ("index_select", "index_add", "index_add_", "index_copy", "index_copy_"):
        return _selected(op)
    if op.name.startswith("_scaled_dot_product"):
        return [[Dimension(t, 0) for t in tensors if len(t.shape) >= 3]]
    if len(op.outputs) == 1 and all(_broadcasts(t, op.outputs[0]) for t in op.inputs):
        return _from_right(tensors)
    # Norms, pooling, padding and the like. A tensor of lower rank is a weight or a statistic.
    rank = max(len(tensor.shape) for tensor in tensors)
    return _from_right([tensor for tensor in tensors if len(tensor.shape) == rank])


def _one_way(op: Operation) -> Iterator[Link]:
    """Yield the links by which an output grows with an input, but not the reverse."""
    if not op.outputs or not op.outputs[0].shape:
        return
    result = op.outputs[0]
    if op.name in _LENGTHENING:
        for group in _from_right([result, *op.inputs]):
            yield Link(group[1:], group[:1])
    elif op.name in _SELECTIONS or (op.name == "index" and _masks(op)):
        sources = [d for tensor in _masks(op) or op.inputs for d in all_dimensions(tensor)]
        yield Link(sources, [Dimension(result, 0)])
    elif op.name in _WORKSPACES and len(op.outputs) > _WORKSPACES[op.name]:
        yield Link(all_dimensions(result), all_dimensions(op.outputs[_WORKSPACES[op.name]]))


def _by_signature(op: Operation, signature: str) -> Iterable[list[Dimension]]:
    arguments, _, results = signature.partition("->")
    given = [_tensor(op, argument) for argument in op.event.arguments]
    named = [
        *zip(arguments.split(","), given, strict=False),
        *zip(results.split(","), _results(op), strict=False),
    ]
    groups = defaultdict(list)
    for letters, tensor in named:
        for letter, dimension in zip(
            letters, all_dimensions(tensor) if tensor else (), strict=False
        ):
            groups[letter].append(dimension)
    return groups.values()


def _results(op: Operation) -> list[Tensor | None]:
    """Return an op's outputs by position, with None for each that was not computed.

    A backward op leaves out the gradients that its last argument, a list of flags, does not ask
    for.
    """
    wanted = op.items(-1)
    if not wanted or not all(type(flag) is bool for flag in wanted):
        return list(op.outputs)
    outputs = iter(op.outputs)
    return [next(outputs, None) if flag else None for flag in wanted]


def _without(tensors: list[Tensor], dropped: tuple[Any, ...]) -> Iterable[list[Dimension]]:
    """Line up the dimensions that remain when the `dropped` ones are taken out."""
    rank = max(len(tensor.shape) for tensor in tensors)
    gone = {d % rank for d in dropped if type(d) is int and rank}
    rows = [
        [d for d in all_dimensions(tensor) if len(tensor.shape) < rank or d.position not in gone]
        for tensor in tensors
    ]
    return map(list, zip(*rows, strict=False))


def _indexed(op: Operation) -> Iterator[list[Dimension]]:
    """Line up the dimensions in `part = whole[:, indices]`, or in `whole[:, indices] = part`."""
    whole, puts = op.inputs[0], "put" in op.name
    indices = [_tensor(op, item) for item in op.items(1)]
    part = _tensor(op, op.argument(2)) if puts else next(iter(op.outputs), None)
    if puts:
        yield from _from_right([whole, *op.outputs])
    before = next((n for n, index in enumerate(indices) if index is not None), 0)
    for mask in _masks(op)[:1]:
        yield from map(
            list, zip(all_dimensions(whole)[before:], all_dimensions(mask), strict=False)
        )
    if part is None or _masks(op):
        return
    after = max(0, len(whole.shape) - len(indices))
    yield from map(list, zip(all_dimensions(whole)[:before], all_dimensions(part), strict=False))
    yield from map(
        list, zip(all_dimensions(whole)[::-1][:after], all_dimensions(part)[::-1], strict=False)
    )
    picked = all_dimensions(part)[before : len(part.shape) - after]
    for index in filter(None, indices):
        yield from map(list, zip(all_dimensions(index)[::-1], picked[::-1], strict=False))


def _selected(op: Operation) -> Iterator[list[Dimension]]:
    """Line up the dimensions of an op that indexes along one dimension, such as `index_select`."""
    along = op.argument(1)
    if len(op.inputs) < 2 or type(along) is not int:
        return
    whole, index, *rest = op.inputs
    wholes, parts = ([whole, *op.outputs], rest) if rest else ([whole], op.outputs)
    for position in range(len(whole.shape)):
        of_whole, of_part = (
            [Dimension(t, position) for t in side if position < len(t.shape)]
            for side in (wholes, parts)
        )
        if position == along % len(whole.shape):
            yield from (of_whole, of_part + all_dimensions(index))
        else:
            yield of_whole + of_part


def _from_right(tensors: list[Tensor]) -> Iterator[list[Dimension]]:
    """Line up dimensions from the last to the first, as broadcasting does."""
    for back in range(1, max((len(tensor.shape) for tensor in tensors), default=0) + 1):
        yield [Dimension(t, len(t.shape) - back) for t in tensors if len(t.shape) >= back]


def _broadcasts(tensor: Tensor, to: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(to.shape), strict=False)
    return len(tensor.shape) <= len(to.shape) and all(a in (1, b) for a, b in pairs)


def _masks(op: Operation) -> list[Tensor]:
    return [tensor for tensor in op.inputs[1:] if tensor.dtype == "bool"]


def all_dimensions(tensor: Tensor) -> list[Dimension]:
    return [Dimension(tensor, position) for position in range(len(tensor.shape))]


def _tensor(op: Operation, argument: Any) -> Tensor | None:
    """Return the input tensor that a recorded argument refers to, if it is one."""
    return next((tensor for tensor in op.inputs if argument == ("tensor", tensor.id)), None)
