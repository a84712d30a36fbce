"""Finds the rows of a batch that dominate its loss."""

import operator
from itertools import accumulate
from typing import Any

import torch

from .interpreter import Interpreter
from .outcome import Row

_MAX_ROWS = 5

# A row dominates if it has this many times its even share, within these bounds.
_TIMES_EVEN_SHARE, _LEAST, _MOST = 4, 0.05, 0.75

_MAX_OPS_AFTER_FLATTENING = 4

_NO_REDUCTION = 0  # in the `reduction` argument of torch's losses


def dominant_rows(run: Interpreter) -> tuple[list[Row] | None, int]:
    """Return them by their share of the loss's largest term, and how many rows that has.

    They are None if it has no rows.
    """
    for call, _ in sorted(run.reductions, key=lambda reduction: -reduction[-1])[:1]:
        with torch.no_grad():
            terms = _terms(*call)
        if terms is None or not terms.dim():
            break
        is_flattened = _rows_before_flattening(call[1][0], len(terms)) == run.batch_size > 0
        size = run.batch_size if is_flattened else len(terms)
        sums = terms.double().reshape(size, -1).sum(1).abs()
        shares, positions = (sums / sums.sum()).topk(min(size, _MAX_ROWS))
        rows = map(Row, positions.tolist(), shares.tolist())
        enough = min(max(_TIMES_EVEN_SHARE / size, _LEAST), _MOST)
        return [row for row in rows if row.share >= enough], size
    return None, 0


def _rows_before_flattening(tensor: torch.Tensor, length: int) -> int:
    """Return the first dimension of what was just viewed as so many rows, as tokens' logits are."""
    node: Any = tensor.grad_fn
    for _ in range(_MAX_OPS_AFTER_FLATTENING):
        if node is None or not node.next_functions:
            break
        if node.name().startswith(("View", "UnsafeView", "ReshapeAlias")):
            sizes = list(node._saved_self_sym_sizes)
            return int(sizes[0]) if length in accumulate(sizes, operator.mul) else 0
        node = node.next_functions[0][0]
    return 0


def largest_gradient(run: Interpreter) -> tuple[str, float] | None:
    """Return the weight with the largest gradient, and its share of the squared norm."""
    gradients = {name: weight.grad for name, weight in run.weights.items() if weight.is_leaf}
    squares = {n: float(g.double().square().sum()) for n, g in gradients.items() if g is not None}
    if not (total := sum(squares.values())):
        return None
    name = max(squares, key=squares.__getitem__)
    return name, squares[name] / total


def _terms(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Return what an op adds up to get a scalar."""
    names = [argument.name for argument in overload._schema.arguments]
    if "reduction" in names:
        given = dict(zip(names, args, strict=False)) | kwargs | {"reduction": _NO_REDUCTION}
        result = overload(*[given.pop(name) for name in names[: len(args)]], **given)
        return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]
    kind = overload.overloadpacket.__name__
    if kind in ("sum", "mean", "nansum"):
        return args[0]  # type: ignore[no-any-return]
    return args[0].square() if kind in ("norm", "linalg_vector_norm") else None
