"""Matrix products and convolutions, quantised or not, and their gradients."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from ....arithmetic import Cost, convolution_macs
from ..costs import TorchCall, each_rank, formula
from ..shapes_only import has_no_values
from ..tensors import parts_of


def _stored_elements(tensor: Any) -> int:
    """The number of values that a tensor stores, which for a sparse one is less than its size."""
    return int(list(parts_of(tensor))[-1].numel())


def _product_macs(left: Any, right: Any) -> int:
    """The MACs of a matrix product: the left's elements x the right's columns, counting only stored values."""
    if left.is_nested:
        return sum(_product_macs(*pair) for pair in zip(left.unbind(), right.unbind(), strict=True))
    if right.layout != torch.strided and right.dim() > 1:
        return _stored_elements(right) * int(left.shape[-2])
    return _stored_elements(left) * (int(right.shape[-1]) if right.dim() > 1 else 1)


@formula("mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 hspmm")
def product(call: TorchCall) -> Cost:
    return Cost(_product_macs(*call.inputs[:2]))


@formula("addmm baddbmm addbmm addmv _addmm_activation _sparse_addmm")
def product_and_sum(call: TorchCall) -> Cost:
    per_output = 2 if call.name == "_addmm_activation" else 1
    return Cost(_product_macs(*call.inputs[1:3]), per_output * call.output_size)


@formula("_cslt_sparse_mm")
def two_in_four_product(call: TorchCall) -> Cost:
    """MACs: half those of the dense product, since two of every four weights are stored."""
    return Cost(call.output_size * call["dense_B"].shape[0] // 2, call.output_size * (call["bias"] is not None))


@formula("addr")
def outer_product(call: TorchCall) -> Cost:
    return Cost(call.output_size, call.output_size)


@formula("matmul")
@formula("matmul", "quantized")
def broadcast_product(call: TorchCall) -> Cost:
    if call.inputs[0].is_nested:
        return product(call)
    return Cost(call.output_size * call.inputs[0].shape[-1])


@formula("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
@formula("grouped_mm_fallback", "transformers")
def grouped_product(call: TorchCall) -> Cost:
    """MACs: those of one product, since the groups split whichever operand has no group axis between them."""
    left, right = call.inputs[:2]
    macs = left.shape[-2] * right.numel() if left.dim() > right.dim() else left.numel() * right.shape[-1]
    ends = call["offs"]
    if ends is None or not ends.numel() or has_no_values(ends):
        return Cost(macs)
    split = right.shape[-1] if left.dim() > right.dim() else left.shape[0 if left.dim() < right.dim() else 1]
    return Cost(macs * int(ends[-1]) // max(split, 1))  # Whatever lies beyond the last group is not computed.


def _epilogue_flops(call: TorchCall, bias: Any) -> int:
    """1 per output for each of a bias, a residual and an activation."""
    fused = [bias is not None, "_add" in call.name, "relu" in call.name or "tanh" in call.name]
    return call.output_size * sum(fused)


def _packed_bias(call: TorchCall) -> Any:
    return next((each for each in call.weights(call.args[1:]) if each.dim() == 1), None)


@formula("linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@formula("_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear")
@formula("int4mm_packed_weight_cpu linear_dynamic_fp16_unpacked_weight", "quantized")
@formula("qlinear_pointwise qlinear_dynamic", "onednn")
@formula("_linear_pointwise", "mkldnn")
def linear(call: TorchCall) -> Cost:
    """MACs: outputs x input features, whatever the layout of the weights."""
    return Cost(call.output_size * call.inputs[0].size(-1), _epilogue_flops(call, call["bias"]))


@formula("linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic", "quantized")
@formula("linear_dynamic_fp16 linear_relu_dynamic_fp16 linear_with_input_q_dq_qweight_dq_output_fp32", "quantized")
@formula("linear_with_input_q_dq_qweight_dq_relu_output_fp32", "quantized")
def packed_linear(call: TorchCall) -> Cost:
    return Cost(call.output_size * call.inputs[0].shape[-1], _epilogue_flops(call, _packed_bias(call)))


@formula("linear_backward mkldnn_linear_backward")
def linear_backward(call: TorchCall) -> Cost:
    return Cost(call["grad_output"].numel() * call["weight"].shape[-1] * sum(call["output_mask"][:2]))


@formula("_trilinear")
def bilinear(call: TorchCall) -> Cost:
    """MACs: pairwise from the left, as Einsum is counted."""
    shapes = []
    for tensor, added in zip(call.args[:3], call.args[3:6], strict=True):
        sizes = iter(tensor.shape)
        shapes.append([1 if axis in added else next(sizes) for axis in range(tensor.dim() + len(added))])
    first = list(map(max, *shapes[:2]))
    left = [1 if axis in call["sumdim"] and shapes[2][axis] == 1 else size for axis, size in enumerate(first)]
    return Cost(prod(first) + prod(map(max, left, shapes[2])))


@formula("_cdist_forward _euclidean_dist _pdist_forward")
def distances(call: TorchCall) -> Cost:
    return Cost(call.output_size * call.inputs[0].shape[-1], 3 * call.output_size)


@formula("_cdist_backward _pdist_backward")
def distances_backward(call: TorchCall) -> Cost:
    return Cost(call.size * call.inputs[1].shape[-1], 3 * call.size)


def _convolution(call: TorchCall, weight: Any, bias: Any, *, is_transposed: bool) -> Cost:
    values = call.size if is_transposed and call.conv_transpose == "input" else call.output_size
    if is_transposed and call.conv_transpose == "output":
        weight = (1, weight[0] * weight[1] // call.outputs[0].shape[1], *weight[2:])  # As the padded convolution.
    return Cost(convolution_macs(values, weight), _epilogue_flops(call, bias))


@formula("convolution _convolution convolution_overrideable mkldnn_convolution cudnn_convolution _mps_convolution")
@formula("cudnn_convolution_relu cudnn_convolution_add_relu cudnn_convolution_transpose _slow_conv2d_forward")
@formula("slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d")
@formula("_conv_depthwise2d conv_depthwise3d _nnpack_spatial_convolution")
def convolution(call: TorchCall) -> Cost:
    is_transposed = bool(call["transposed"]) or "transpose" in call.name
    return _convolution(call, call["weight"].shape, call["bias"], is_transposed=is_transposed)


@formula(each_rank("conv{}d", "conv{}d_relu", "conv{}d_dynamic", "conv{}d_add", "conv{}d_add_relu"), "quantized")
@formula(each_rank("conv_transpose{}d", "conv_transpose{}d_dynamic"), "quantized")
def packed_convolution(call: TorchCall) -> Cost:
    packed = next(each for each in call.args if isinstance(each, torch.ScriptObject))
    return _convolution(call, call.weight_shape(packed), packed.bias(), is_transposed="transpose" in call.name)


@formula("conv_tbc")
def time_first_convolution(call: TorchCall) -> Cost:
    return Cost(call.output_size * prod(call["weight"].shape[:2]), call.output_size)


@formula("convolution_backward convolution_backward_overrideable")
def convolution_backward(call: TorchCall) -> Cost:
    """MACs: those of the forward convolution for each of the input's gradient and the weight's."""
    gradient, (of_input, of_weight, of_bias) = call["grad_output"], call["output_mask"]
    values = (call["input"] if call["transposed"] else gradient).numel()
    macs = convolution_macs(values, call["weight"].shape) * sum((of_input, of_weight))
    return Cost(macs, gradient.numel() if of_bias else 0)
