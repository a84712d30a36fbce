"""What a replayed graph calls besides ATen. An exported script holds a copy of this file."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def tensor(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, requires_grad: bool = False
) -> torch.Tensor:
    """Return a tensor with a shape but no memory, for a weight, an input or a gradient."""
    return torch.empty_strided(
        shape, stride, dtype=dtype, device="meta", requires_grad=requires_grad
    )


class StandIn(torch.autograd.Function):
    """Passes a gradient to each of its sources, and saves nothing."""

    @staticmethod
    def forward(ctx: Any, layout: Any, *sources: torch.Tensor) -> torch.Tensor:
        ctx.sources = [(source.shape, source.dtype) for source in sources]
        return tensor(*layout)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(torch.empty(s, dtype=dtype, device="meta") for s, dtype in ctx.sources)


def stand_in(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, sources: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Return a tensor that replaces the result of an op that cannot run on meta."""
    with torch.enable_grad():
        sources = sources or [tensor((), (), torch.float32, requires_grad=True)]
        apply: Callable[..., torch.Tensor] = StandIn.apply
        return apply((shape, stride, dtype), *sources)


def make_leaf(detached: torch.Tensor) -> torch.Tensor:
    return detached.requires_grad_()


def overwrite(written: torch.Tensor) -> None:
    """Tell autograd about an in-place write that cannot run on meta."""
    torch.autograd.graph.increment_version(written)


def backward(
    roots: Sequence[torch.Tensor], retain_graph: bool, inputs: Sequence[torch.Tensor] | None = None
) -> None:
    gradients = [torch.ones_like(root) for root in roots]
    torch.autograd.backward(roots, gradients, retain_graph=retain_graph, inputs=inputs)
