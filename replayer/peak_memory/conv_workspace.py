"""Estimates what a convolution on the CPU allocates and frees within one op.

oneDNN computes on copies of its operands, with their channels in blocks. No window sees those, and
they can be a third of the peak. These formulas follow the allocator's events inside its kernels.
"""

import math

from ...traces.records.ops import Tensor
from .lifetimes import Operation

_ITEM_SIZES = {"float32": 4, "bfloat16": 2}  # other types take other kernels

# As with AVX-512. Narrower vectors pad less.
_CHANNELS_IN_BLOCK = 16

# A first layer's few channels are read where they lie.
_IMAGE_CHANNELS = 3

_STRIDE_ARGUMENT = 4  # of `convolution_backward`


def takes_scratch(op: Operation) -> bool:
    operands = {"convolution": 2, "convolution_backward": 3}.get(op.name)
    if operands is None or len(op.inputs) < operands or not op.outputs:
        return False
    return all(
        t.device == "cpu" and t.dtype in _ITEM_SIZES and len(t.stride) == len(t.shape) >= 3
        for t in (op.inputs[:operands] + op.outputs[:1])
    )


def scratch_bytes(op: Operation, growth: float = 1.0) -> int:
    """Beyond its results, if its input and output were `growth` times as large."""
    return max(0, int((_forward if op.name == "convolution" else _backward)(op, growth)))


def _forward(op: Operation, growth: float) -> float:
    source, weight, result = op.inputs[0], op.inputs[1], op.outputs[0]
    if _has_channels_last(result):
        return _plain(weight)
    copy = growth * _blocked(source) if source.shape[1] >= _CHANNELS_IN_BLOCK else 0
    computing = copy + _plain(weight) + growth * (_blocked(result) - _plain(result))
    return max(computing, growth * _blocked(result))


def _backward(op: Operation, growth: float) -> float:
    gradient, source, weight = op.inputs[:3]
    if _has_channels_last(source):
        return 2 * _plain(weight)
    if source.shape[1] <= _IMAGE_CHANNELS:
        return max(growth * _blocked(gradient), _plain(weight))
    for_weight = growth * (_plain(gradient) + _plain(source))
    if op.outputs[0].shape != source.shape:
        for_input = 0.0  # that gradient was not asked for
    elif any(step != 1 for step in op.items(_STRIDE_ARGUMENT)):
        for_input = growth * 2 * _plain(source) - _plain(weight)  # it is copied out twice
    else:
        for_input = growth * (_blocked(gradient) + _blocked(source) - _plain(source))
    return max(for_weight, for_input, _plain(weight))


def _plain(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * _ITEM_SIZES[tensor.dtype]


def _blocked(tensor: Tensor) -> int:
    channels = max(1, tensor.shape[1])
    return _plain(tensor) // channels * (channels + -channels % _CHANNELS_IN_BLOCK)


def _has_channels_last(tensor: Tensor) -> bool:
    return len(tensor.shape) > 3 and tensor.stride[1] == 1 and tensor.stride[-1] > 1
