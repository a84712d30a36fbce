"""The operators that re-execution may call.

A trace may come from a stranger, so any other name in it is never looked up, let alone called.
"""

import functools
import keyword
import re
from collections.abc import Callable
from typing import Any

import torch

# ATen's tensor arithmetic. Nothing here reads values, prints, opens a file or takes a storage.
# A name also stands for its in-place, `_foreach_` and `_backward` forms.
_POINTWISE = """
abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min complex
conj_physical copysign cos cosh deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor
floor_divide fmax fmin fmod frac ge gt hypot isfinite isin isinf isnan isneginf isposinf le lerp
lgamma log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit lt
masked_fill maximum minimum mul nan_to_num ne neg polar pow rad2deg reciprocal remainder round
rsqrt rsub sgn sign signbit sin sinc sinh sqrt square sub tan tanh trunc where xlogy
"""
_LAYERS = """
_adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update _batch_norm_with_update
_convolution _cudnn_rnn _embedding_bag _embedding_bag_dense _embedding_bag_forward_only
_fused_rms_norm _log_softmax _log_softmax_backward_data _native_batch_norm_legit
_native_batch_norm_legit_no_training _prelu_kernel _safe_softmax _softmax _softmax_backward_data
_thnn_fused_gru_cell _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl
_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d _weight_norm_interface
adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d batch_norm celu
col2im constant_pad_nd conv1d conv2d conv3d convolution cudnn_batch_norm dropout elu embedding
embedding_dense gelu glu grid_sampler_2d grid_sampler_3d group_norm hardshrink hardsigmoid
hardswish hardtanh im2col layer_norm leaky_relu linear log_sigmoid log_sigmoid_forward log_softmax
max_pool2d max_pool2d_with_indices max_pool3d_with_indices mish mkldnn_rnn_layer native_batch_norm
native_dropout native_group_norm native_layer_norm pixel_shuffle pixel_unshuffle reflection_pad1d
reflection_pad2d reflection_pad3d relu replication_pad1d replication_pad2d replication_pad3d
sigmoid silu softmax softplus softshrink threshold upsample_bicubic2d upsample_bilinear2d
upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss nll_loss2d
nll_loss2d_forward nll_loss_forward smooth_l1_loss soft_margin_loss
"""
_REDUCTIONS_AND_ALGEBRA = """
_cdist _cdist_forward _euclidean_dist _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh
_linalg_slogdet _linalg_solve_ex _linalg_svd _scaled_mm _trilinear addbmm addmm addmv addr all amax
amin aminmax any argmax argmin baddbmm bmm bucketize count_nonzero cummax cummin cumprod cumsum dot
kthvalue linalg_cholesky_ex linalg_cross linalg_eigvalsh linalg_inv_ex linalg_qr
linalg_solve_triangular linalg_svdvals linalg_vector_norm logcumsumexp logsumexp matmul max mean
median min mm mv nansum norm prod renorm searchsorted sort std std_mean sum topk trace var var_mean
vdot
"""
_SHAPES_AND_INDEXING = """
_conj _index_put_impl _reshape_alias _to_copy _unsafe_index _unsafe_view alias as_strided cat clone
contiguous copy detach diag_embed diagonal expand flatten flip gather index index_add index_copy
index_fill index_put index_select lift_fresh masked_scatter narrow permute repeat reshape resize
roll scatter scatter_add scatter_reduce select select_scatter slice slice_scatter split
split_with_sizes squeeze stack t transpose tril triu unbind unfold unsafe_split unsqueeze view
view_as_complex view_as_real
"""
_FACTORIES_AND_UPDATES = """
_amp_foreach_non_finite_check_and_unscale _amp_update_scale _fused_adagrad _fused_adam _fused_adamw
_fused_sgd arange bernoulli empty empty_like empty_strided exponential eye fill full full_like
linspace multinomial new_empty new_empty_strided new_full new_ones new_zeros normal ones ones_like
rand rand_like randint randint_like randn randn_like random randperm scalar_tensor uniform zero
zeros zeros_like
"""
_FAMILIES = (_POINTWISE, _LAYERS, _REDUCTIONS_AND_ALGEBRA, _SHAPES_AND_INDEXING)
_NAMES = frozenset(" ".join((*_FAMILIES, _FACTORIES_AND_UPDATES)).split())

# These have no use on meta tensors, since they read values.
_WITH_VALUES = """
_assert_async _cholesky_solve_helper _ctc_loss _linalg_check_errors _pack_padded_sequence
_pdist_forward _unique2 bincount cholesky_inverse cholesky_solve histc linalg_lu_factor_ex
linalg_matrix_exp masked_select mode multi_margin_loss nanmedian nonzero poisson repeat_interleave
take unique_consecutive unique_dim
"""
_NAMES_WITH_VALUES = frozenset(_WITH_VALUES.split())

# With values, these trust their arguments, and could reach outside a tensor. A gradient penalty has
# backward ops in its forward, so only those that take indices are left out.
_UNCHECKED = re.compile(
    r"resize|_reshape_alias|_unsafe_index|_index_put_impl|_fused_(ad|sgd)|_amp_"
    r"|.*(pool|embedding|nll|rnn).*_backward"
)

# These are among them, or need a device. With values, each is replaced by another op, which takes
# so many of its arguments.
EQUIVALENTS = {
    "aten._reshape_alias.default": (torch.ops.aten.reshape.default, 2),
    "aten._unsafe_index.Tensor": (torch.ops.aten.index.Tensor, 2),
    "aten._index_put_impl_.default": (torch.ops.aten.index_put_.default, 4),
    "aten.cudnn_batch_norm.default": (torch.ops.aten.native_batch_norm.default, 8),
}
DEVICE_ATTENTION = tuple(
    f"aten._scaled_dot_product_{kind}_attention.default" for kind in ("flash", "efficient", "cudnn")
)

_FULL_NAME = re.compile(r"aten\.(\w+)\.([A-Za-z]\w*)", re.ASCII)


def resolve(full_name: str) -> Any | None:
    """Return the overload with a name like `aten.add.Tensor`, if it is allowed and exists."""
    return _resolve(full_name, _is_listed)


def resolve_for_values(full_name: str) -> Any | None:
    """Like `resolve`, for an op that is to run on real tensors."""
    return _resolve(full_name, _is_listed if full_name in EQUIVALENTS else _is_listed_for_values)


@functools.lru_cache(4096)
def _resolve(full_name: str, is_listed: Callable[[str], bool]) -> Any | None:
    parts = _FULL_NAME.fullmatch(full_name)
    if parts is None or not is_listed(parts[1]) or keyword.iskeyword(parts[2]):
        return None
    packet = getattr(torch.ops.aten, parts[1], None)
    if packet is None or parts[2] not in packet.overloads():
        return None
    overload = getattr(packet, parts[2])
    # TorchScript has overloads of the same names for lists and strings, which use real memory.
    if not torch._C._dispatch_has_kernel(overload.name()):
        return None
    # A real window holds only the parts of a composite backward op. Called whole, such an op may
    # loop over a forged dimension.
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    return None if is_composite and parts[1].endswith("_backward") else overload


def _is_listed_for_values(name: str) -> bool:
    return name in _NAMES_WITH_VALUES or (_is_listed(name) and not _UNCHECKED.match(name))


def _is_listed(name: str) -> bool:
    stem = name.removesuffix("_").removeprefix("_foreach_")
    return stem in _NAMES or stem.removesuffix("_backward") in _NAMES
