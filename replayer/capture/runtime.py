"""What a captured graph calls besides ATen. An exported script holds a copy of this file."""

from collections.abc import Sequence
from typing import Any

import safetensors
import torch


def read(paths: Sequence[str], name: str, dimension: int = 0) -> torch.Tensor:
    """Return a saved tensor, joined from its shards if there are several files."""
    parts = []
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            parts.append(file.get_tensor(name))
    return torch.cat(parts, dimension) if len(parts) > 1 else parts[0].clone()


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return the same values, with their dimensions in the same order in memory as the job's."""
    shape = tensor.shape
    if tensor.stride() == tuple(strides) or not tensor.numel():
        return tensor
    for axis in (axis for axis, stride in enumerate(strides) if not stride):
        tensor = tensor.narrow(axis, 0, 1)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    dense = tensor.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))
    return dense if dense.shape == shape else dense.expand(shape)


def make_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def as_recorded(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Follow the job's `detach` and `requires_grad_`, which are no ops of the graph."""
    if tensor.requires_grad == requires_grad:
        return tensor
    return make_leaf(tensor) if requires_grad else tensor.detach()


def attention(*inputs: torch.Tensor, **options: Any) -> tuple[torch.Tensor]:
    """Stand in for a device's fused attention."""
    is_grouped = inputs[0].shape[-3] != inputs[1].shape[-3]
    function: Any = torch.nn.functional.scaled_dot_product_attention
    return (function(*inputs, enable_gqa=is_grouped, **options),)


def backward(roots: Sequence[torch.Tensor]) -> None:
    attached = [root for root in roots if root.requires_grad]
    torch.autograd.backward(attached, [torch.ones_like(root) for root in attached])


def check(value: Any) -> None:
    """Raise if an op's result has a NaN or an infinity."""
    result = value if isinstance(value, torch.Tensor) else value[0]
    if not result.isfinite().all():
        raise FloatingPointError("this result is not finite")


def check_backward(value: Any) -> None:
    """Make backward raise if the derivative of an op gives a NaN or an infinity."""

    def hook(gradients: Any, _: Any) -> None:
        if not all(each.isfinite().all() for each in gradients if each is not None):
            raise FloatingPointError("the backward of the marked op is not finite")

    result: Any = value if isinstance(value, torch.Tensor) else value[0]
    result.grad_fn.register_hook(hook)
