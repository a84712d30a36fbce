"""Estimates the scratch memory that a CPU convolution allocates and frees within one op.

oneDNN computes on copies of its operands, whose channels are padded and laid out in blocks. No op
window sees those copies, yet they can be a third of the peak. These formulas were fitted to the
allocator's events on a CPU with AVX-512, so the result has its own category, marked as an estimate.
"""

import math

from ...traces.records.ops import Tensor
from .lifetimes import Operation

_ITEM_SIZES = {"float32": 4, "bfloat16": 2}  # other types take other kernels

# oneDNN's block size with AVX-512. CPUs with narrower vectors pad less.
_CHANNELS_IN_BLOCK = 16

# An input with this few channels, as in a first layer, is read without a copy.
_MAX_UNCOPIED_CHANNELS = 3

_STRIDE_ARGUMENT = 4  # of `convolution_backward`


def takes_scratch(op: Operation) -> bool:
    """Whether an op is a CPU convolution, or its backward, that these formulas cover."""
    operands = {"convolution": 2, "convolution_backward": 3}.get(op.name)
    if operands is None or len(op.inputs) < operands or not op.outputs:
        return False
    return all(
        t.device == "cpu" and t.dtype in _ITEM_SIZES and len(t.stride) == len(t.shape) >= 3
        for t in (op.inputs[:operands] + op.outputs[:1])
    )


def scratch_bytes(op: Operation, growth: float = 1.0) -> int:
    """Return the bytes that an op needs beyond its results, at `growth` times the batch size."""
    return max(0, int((_forward if op.name == "convolution" else _backward)(op, growth)))


def _forward(op: Operation, growth: float) -> float:
    source, weight, result = op.inputs[0], op.inputs[1], op.outputs[0]
    if _has_channels_last(result):
        return _bytes(weight)
    copy = growth * _padded_bytes(source) if source.shape[1] >= _CHANNELS_IN_BLOCK else 0
    computing = copy + _bytes(weight) + growth * (_padded_bytes(result) - _bytes(result))
    return max(computing, growth * _padded_bytes(result))


def _backward(op: Operation, growth: float) -> float:
    gradient, source, weight = op.inputs[:3]
    if _has_channels_last(source):
        return 2 * _bytes(weight)
    if source.shape[1] <= _MAX_UNCOPIED_CHANNELS:
        return max(growth * _padded_bytes(gradient), _bytes(weight))
    for_weight = growth * (_bytes(gradient) + _bytes(source))
    if op.outputs[0].shape != source.shape:
        for_input = 0.0  # that gradient was not asked for
    elif any(step != 1 for step in op.items(_STRIDE_ARGUMENT)):
        for_input = growth * 2 * _bytes(source) - _bytes(weight)  # it is copied out twice
    else:
        for_input = growth * (_padded_bytes(gradient) + _padded_bytes(source) - _bytes(source))
    return max(for_weight, for_input, _bytes(weight))


def _bytes(tensor: Tensor) -> int:
    """Return a tensor's size in bytes."""
    return math.prod(tensor.shape) * _ITEM_SIZES[tensor.dtype]


def _padded_bytes(tensor: Tensor) -> int:
    """Return a tensor's size in bytes, with its channels padded to whole blocks."""
    channels = max(1, tensor.shape[1])
    return _bytes(tensor) // channels * (channels + -channels % _CHANNELS_IN_BLOCK)


def _has_channels_last(tensor: Tensor) -> bool:
    return len(tensor.shape) > 3 and tensor.stride[1] == 1 and tensor.stride[-1] > 1
