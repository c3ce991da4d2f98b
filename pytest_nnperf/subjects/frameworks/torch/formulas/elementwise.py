"""Formulas for the torch ops that compute but are not contractions, by the same conventions as their ONNX forms.

An op that torch tags as pointwise costs 1 per output, and needs no entry. A norm's gradient costs twice the norm.
"""

from __future__ import annotations

from math import prod
from typing import Any

from ....arithmetic import (
    PER_SOFTMAX_ELEMENT,
    ROOT_MEAN_SQUARE,
    SCALE_AND_SHIFT,
    STANDARDISE,
    Cost,
    decomposition_flops,
    fourier_flops,
    resampling_flops,
)
from ..costs import TorchCall, each_rank, formula, with_gradients
from ..tensors import tensors_in

_PER_OPTIMISED_VALUE = 4
_PER_ROI_SAMPLE = 8
_GRID_TAPS = (2, 0, 4)
"""The taps per axis for each `interpolation_mode`: bilinear, nearest, bicubic."""


def _flops(count: int) -> Cost:
    return Cost(elementwise_flops=count)


@formula("arange linspace logspace range floor_divide rsub polar complex bucketize searchsorted isin glu _prelu_kernel")
@formula("rand randn randint randperm rand_like randn_like randint_like random uniform normal normal_functional")
@formula("bernoulli binomial poisson exponential cauchy geometric log_normal _standard_gamma _sample_dirichlet")
@formula("cumsum cumprod cummax cummin hardswish log_sigmoid_forward rrelu_with_noise _masked_scale linalg_cross")
@formula("hann_window hamming_window blackman_window bartlett_window kaiser_window fft_fftfreq fft_rfftfreq")
@formula("elu_backward glu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward")
@formula("leaky_relu_backward log_sigmoid_backward softplus_backward softshrink_backward rrelu_with_noise_backward")
@formula("__ilshift__ __irshift__ __lshift__ __rshift__ leaky_relu")
@formula("add add_scalar mul mul_scalar celu clamp elu hardswish leaky_relu prelu relu6 sigmoid threshold", "quantized")
def one_per_output(call: TorchCall) -> Cost:
    return _flops(call.output_size)


@formula("addcmul addcdiv lerp _add_relu native_dropout _fused_dropout _prelu_kernel_backward")
@formula("_logcumsumexp logcumsumexp")
@formula("quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize _transform_bias_rescale_qkv")
@formula("add_relu add_scalar_relu mul_relu mul_scalar_relu", "quantized")
@formula("embedding_byte embedding_4bit", "quantized")
@formula(
    "quantize_per_tensor quantize_per_channel dequantize_per_tensor dequantize_per_channel", "quantized_decomposed"
)
def two_per_output(call: TorchCall) -> Cost:
    return _flops(2 * call.output_size)


@formula("fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
@formula("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper")
@formula(with_gradients("_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine"))
def fake_quantisation(call: TorchCall) -> Cost:
    return _flops(4 * call.output_size)


@formula("sum mean prod nansum amax amin max min argmax argmin any all _is_all_true _is_any_true count_nonzero")
@formula("topk sort kthvalue median nanmedian mode nonzero nonzero_static multinomial bincount histc histogram trace")
@formula("_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive equal allclose segment_reduce")
@formula("col2im unfold_backward embedding_dense_backward _coalesce")
@formula("nms", "torchvision")
def one_per_input(call: TorchCall) -> Cost:
    """1 per input element, or per output if that is more, as for the maximum of two broadcast tensors."""
    return _flops(max(call.size, call.output_size if call.outputs else 0))


@formula("linalg_vector_norm norm native_norm linalg__powsum logsumexp aminmax _aminmax dist renorm")
def two_per_input(call: TorchCall) -> Cost:
    return _flops(2 * call.size)


@formula("var std var_mean std_mean batch_norm_stats batch_norm_update_stats")
def variance(call: TorchCall) -> Cost:
    return _flops((STANDARDISE - 1) * call.size)


@formula("_foreach _amp_foreach_non_finite_check_and_unscale")
def for_each_tensor(call: TorchCall) -> Cost:
    """What the same op costs on each tensor by itself."""
    op = call.name.removeprefix("_foreach_").removesuffix("_")
    per_element = 0 if op in ("copy", "zero", "clone") else 2 if op in ("addcmul", "addcdiv", "lerp", "norm") else 1
    return _flops(per_element * sum(each.numel() for each in tensors_in(call.args[:1])))


@formula("_fused_adam _fused_adamw _fused_adagrad _fused_sgd")
def optimiser(call: TorchCall) -> Cost:
    """4 per value that is updated: each parameter, and each moment of it."""
    moments = 2 if "adam" in call.name else 1
    return _flops(_PER_OPTIMISED_VALUE * (1 + moments) * sum(each.numel() for each in call.args[0]))


@formula("_softmax _log_softmax _safe_softmax _masked_softmax _nested_tensor_softmax_with_shape")
@formula("_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward")
@formula("softmax", "quantized")
def softmax(call: TorchCall) -> Cost:
    return _flops(PER_SOFTMAX_ELEMENT * call.size)


@formula("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def likelihood(call: TorchCall) -> Cost:
    return _flops(2 * call["target"].numel())


@formula(with_gradients("mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy multi_margin_loss"))
@formula("binary_cross_entropy_with_logits multilabel_margin_loss_forward multilabel_margin_loss_backward")
def loss(call: TorchCall) -> Cost:
    """3 per element: a difference, a function of it, and a sum."""
    return _flops(3 * call["self"].numel())


@formula("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss")
def alignment_loss(call: TorchCall) -> Cost:
    """A softmax over each frame's states: the labels, and a blank around each."""
    frames, batch, _ = call["log_probs"].shape
    return _flops(PER_SOFTMAX_ELEMENT * frames * (2 * call["targets"].numel() + batch))


def _normalised(call: TorchCall, per_element: int) -> Cost:
    return _flops((2 if call.is_backward else 1) * per_element * call.size)


@formula(with_gradients("native_batch_norm cudnn_batch_norm miopen_batch_norm"))
@formula("_native_batch_norm_legit _native_batch_norm_legit_no_training _native_batch_norm_legit_functional")
@formula("_batch_norm_no_update _batch_norm_with_update batch_norm_backward quantized_batch_norm")
@formula("batch_norm_elemt batch_norm_backward_elemt batch_norm_backward_reduce")
@formula(" ".join(f"batch_norm{rank} batch_norm{rank}_relu" for rank in ("", "1d", "2d", "3d")), "quantized")
def batch_norm(call: TorchCall) -> Cost:
    is_training = call["training"] or call["train"] or call["update"] or call.name.endswith("with_update")
    return _normalised(call, SCALE_AND_SHIFT + (STANDARDISE if is_training else 0))


@formula(with_gradients("native_layer_norm native_group_norm"))
@formula("layer_norm group_norm instance_norm", "quantized")
def layer_norm(call: TorchCall) -> Cost:
    return _normalised(call, STANDARDISE + sum(call[name] is not None for name in ("weight", "bias")))


@formula(with_gradients("_fused_rms_norm _weight_norm_interface"))
def rms_norm(call: TorchCall) -> Cost:
    return _normalised(call, ROOT_MEAN_SQUARE + 1)


def _forward_output(call: TorchCall) -> Any:
    """The forward op's output or, in a backward op, the gradient of that output, which has the same shape."""
    return call.inputs[0] if call.is_backward else call.outputs[0]


@formula(with_gradients(each_rank("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "mkldnn_max_pool{}d")))
@formula(with_gradients(each_rank("fractional_max_pool{}d")) + " " + each_rank("quantized_max_pool{}d"))
@formula("max_pool1d max_pool2d", "quantized")
def pool(call: TorchCall) -> Cost:
    kernel, rank = call["kernel_size"], next(rank for rank in (1, 2, 3) if f"{rank}d" in call.name)
    return _flops(_forward_output(call).numel() * (kernel[0] ** rank if len(kernel) == 1 else prod(kernel)))


@formula(with_gradients(each_rank("_adaptive_avg_pool{}d", "adaptive_avg_pool{}d", "adaptive_max_pool{}d")))
@formula(with_gradients("mkldnn_adaptive_avg_pool2d"))
def adaptive_pool(call: TorchCall) -> Cost:
    return _flops(max(call.size, call.output_size))


@formula(with_gradients("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"))
@formula(with_gradients("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"))
def resize(call: TorchCall) -> Cost:
    taps = 2 if "linear" in call.name else 4 if "cubic" in call.name else 6
    axes = sum(old != new for old, new in zip(call.inputs[0].shape, call.outputs[0].shape, strict=True))
    return _flops(resampling_flops(_forward_output(call).numel(), taps, axes))


@formula(with_gradients("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _grid_sampler_2d_cpu_fallback"))
def grid_sample(call: TorchCall) -> Cost:
    sampled = call["grad_output"] if call.is_backward else call.outputs[0]
    return _flops(resampling_flops(sampled.numel(), _GRID_TAPS[call["interpolation_mode"] or 0], sampled.dim() - 2))


@formula("roi_align ps_roi_align roi_pool ps_roi_pool", "torchvision")
def region_pool(call: TorchCall) -> Cost:
    """8 per sample for RoI align, with 2 x 2 samples per output if adaptive. 1 per output for RoI pooling."""
    ratio = call["sampling_ratio"]
    return _flops(call.output_size * (1 if ratio is None else _PER_ROI_SAMPLE * (ratio if ratio > 0 else 2) ** 2))


@formula("affine_grid_generator cudnn_affine_grid_generator")
def affine_grid(call: TorchCall) -> Cost:
    return _flops(2 * call.output_size * call.outputs[0].shape[-1])


@formula("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward")
@formula("_embedding_bag_per_sample_weights_backward")
@formula(
    " ".join(f"embedding_bag_{bits} embedding_bag_{bits}_rowwise_offsets" for bits in ("byte", "4bit", "2bit")),
    "quantized",
)
def embedding_bag(call: TorchCall) -> Cost:
    """1 per value that is looked up."""
    return _flops(call["indices"].numel() * _forward_output(call).shape[-1])


@formula("scatter scatter_add scatter_reduce index_add index_reduce index_put _index_put_impl _unsafe_index_put put")
def scatter(call: TorchCall) -> Cost:
    """1 per update if there is a reduction, and otherwise nothing."""
    reduces = call["accumulate"] or call["reduce"] or "_add" in call.name
    return _flops(call.inputs[-1].numel() if reduces else 0)


@formula("_fft_r2c _fft_c2r _fft_c2c")
def fourier(call: TorchCall) -> Cost:
    signal = call.outputs[0] if call.name == "_fft_c2r" else call.inputs[0]
    lengths = [signal.shape[axis] for axis in call["dim"]]
    return _flops(sum(fourier_flops(signal.numel() // max(length, 1), length) for length in lengths))


@formula("_linalg_det _linalg_slogdet linalg_lu_factor_ex linalg_lu linalg_cholesky_ex cholesky")
def factorisation(call: TorchCall) -> Cost:
    """2 n^3 / 3 for each n x n matrix."""
    return _flops(decomposition_flops("lu", call.inputs[0].shape))


@formula("linalg_qr geqrf linalg_householder_product _linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals")
@formula("_linalg_svd linalg_pinv linalg_lstsq")
def decomposition(call: TorchCall) -> Cost:
    kinds = {"eigh": "eigh", "eig": "eig", "svd": "svd", "pinv": "svd"}
    kind = next((kind for part, kind in kinds.items() if part in call.name), "qr")
    return _flops(decomposition_flops(kind, call.inputs[0].shape))


@formula("linalg_lu_solve cholesky_solve _cholesky_solve_helper triangular_solve")
def substitutions(call: TorchCall) -> Cost:
    """n^2 for each right-hand side and triangle."""
    triangles = 1 if call.name == "triangular_solve" else 2
    return _flops(triangles * call.output_size * call.outputs[0].shape[-2])


@formula("linalg_inv_ex cholesky_inverse")
def inverse(call: TorchCall) -> Cost:
    return _flops(2 * call.size * call.inputs[0].shape[-1])


@formula("_linalg_solve_ex linalg_solve_triangular")
def solve(call: TorchCall) -> Cost:
    substitution = call.output_size * call.inputs[0].shape[-1]
    return _flops(
        substitution if "triangular" in call.name else 2 * substitution + factorisation(call).elementwise_flops
    )
