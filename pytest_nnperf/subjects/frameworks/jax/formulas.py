"""What each JAX primitive costs, by the arithmetic that graphs and torch share. Nothing here imports JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ....core.results import Shape
from ... import arithmetic
from ...arithmetic import Cost


class Primitive(NamedTuple):
    """One application of a primitive."""

    name: str
    params: Mapping[str, Any]
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    is_backward: bool = False
    producers: Sequence[str] = ()
    """The primitive that made each input, where that is known."""
    is_complex: bool = False

    @property
    def size(self) -> int:
        return prod(self.inputs[0])

    @property
    def output_size(self) -> int:
        return prod(self.outputs[0])


Rule = Callable[[Primitive], Cost]
FORMULAS: dict[str, Rule] = {}
VIEWS = frozenset(
    "reshape squeeze stop_gradient name stage optimization_barrier sharding_constraint layout_constraint pvary tie "  # noqa: SIM905
    "random_wrap random_unwrap to_edtype from_edtype create_token after_all platform_index "
    "xla_metadata_value with_memory_space_constraint preduced vary_unreduced_cast_p reduced_vary_cast_p".split()
)
"""They only describe their input in another way, and get no row."""
COLLECTIVES = (
    "psum psum_invariant unreduced_psum pmax pmin ppermute pbroadcast psend all_to_all ragged_all_to_all all_gather "
    "all_gather_invariant all_gather_reduced reduce_scatter unreduced_reduce_scatter"
)
"""As in torch, they do no counted arithmetic, and cost the bytes that they are given."""


def _formula(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        FORMULAS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_formula("broadcast_in_dim broadcast_to transpose rev slice dynamic_slice dynamic_update_slice concatenate split")
@_formula("stack unstack tile pad gather scatter iota iota_2x32_shape empty empty2 zeros_like copy device_put reshard")
@_formula("convert_element_type bitcast_convert_type real imag complex lu_pivots_to_permutation axis_index")
@_formula("random_seed random_split random_fold_in random_clone debug_callback debug_print check relayout")
@_formula(f"{COLLECTIVES} precv")
def _nothing(primitive: Primitive) -> Cost:
    return Cost()


@_formula("abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz conj")
@_formula("cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac integer_pow")
@_formula("is_finite le le_to lgamma log log1p logistic lt lt_to max min mul mulhi ne neg nextafter not or polygamma")
@_formula("population_count pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic")
@_formula("shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta cumsum cumprod cummax cummin")
@_formula("cumlogsumexp acospi asinpi atanpi atan2pi cospi sinpi tanpi exp2m1 log2 log2p1 igamma_grad_a")
@_formula("regularized_incomplete_beta random_bits raw_bits random_gamma random_gamma_grad random_poisson rng_uniform")
@_formula("threefry2x32 threefry4x32 philox2x32 philox4x32")
def _one_per_output(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=primitive.output_size)


@_formula("fma fmuladd one_minus_square")
def _two_per_output(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=2 * primitive.output_size)


@_formula("polynomial")
def _polynomial(primitive: Primitive) -> Cost:
    """Horner's rule multiplies and adds once for each degree. The inputs are the variable and the coefficients."""
    return Cost(elementwise_flops=2 * max(len(primitive.inputs) - 2, 0) * primitive.output_size)


@_formula("reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor reduce argmax argmin")
@_formula("top_k approx_top_k")
def _one_per_input(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=primitive.size)


@_formula("scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _one_per_update(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=prod(primitive.inputs[2]))


@_formula("sort")
def _sort(primitive: Primitive) -> Cost:
    length = primitive.inputs[0][primitive.params["dimension"]]
    return Cost(elementwise_flops=primitive.size * max(length - 1, 0).bit_length())


@_formula("reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add")
def _pooling(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=primitive.output_size * prod(primitive.params["window_dimensions"]))


@_formula("select_and_scatter_add")
def _pooling_backward(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=primitive.size * prod(primitive.params["window_dimensions"]))


@_formula("dot_general")
def _product(primitive: Primitive) -> Cost:
    (summed, _), _ = primitive.params["dimension_numbers"]
    return Cost(primitive.output_size * prod(primitive.inputs[0][axis] for axis in summed))


@_formula("ragged_dot_general")
def _grouped_product(primitive: Primitive) -> Cost:
    """MACs: those of one product over all rows, since the groups share them out."""
    numbers, (left, right, *_) = primitive.params["ragged_dot_dimension_numbers"], primitive.inputs
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    taken = {*summed, *batch, *numbers.rhs_group_dimensions}
    return Cost(prod(left) * prod(size for axis, size in enumerate(right) if axis not in taken))


@_formula("conv_general_dilated")
def _convolution(primitive: Primitive) -> Cost:
    """A transposed convolution counts on its input, and each gradient as the convolution that it belongs to."""
    params, (left, right) = primitive.params, primitive.inputs
    of_left, (outputs, inputs, *spatial), _ = params["dimension_numbers"]
    kernel, is_dilated = prod(right[axis] for axis in spatial), any(each > 1 for each in params["lhs_dilation"])
    is_of_the_input = primitive.is_backward and primitive.producers[1:2] == ["rev"]
    if primitive.is_backward and is_dilated and not is_of_the_input:
        return Cost(primitive.output_size * right[inputs] * prod(left[axis] for axis in of_left[2:]))
    if is_dilated or (is_of_the_input and set(params["window_strides"]) == {1}):
        return Cost(primitive.size * kernel * right[outputs] // params["feature_group_count"])
    return Cost(arithmetic.convolution_macs(primitive.output_size, (1, right[inputs], kernel)))


@_formula("fft")
def _fourier(primitive: Primitive) -> Cost:
    lengths = primitive.params["fft_lengths"]
    transforms = prod(primitive.outputs[0][: -len(lengths)])
    return Cost(elementwise_flops=arithmetic.fourier_flops(transforms, prod(lengths)))


@_formula("lu cholesky qr geqrf geqp3 householder_product eigh eig svd")
def _decomposition(primitive: Primitive) -> Cost:
    kind = {"geqrf": "qr", "geqp3": "qr", "householder_product": "qr", "cholesky": "lu"}.get(primitive.name)
    return Cost(elementwise_flops=arithmetic.decomposition_flops(kind or primitive.name, primitive.inputs[0]))


@_formula("triangular_solve")
def _substitution(primitive: Primitive) -> Cost:
    return Cost(elementwise_flops=primitive.output_size * primitive.inputs[0][-1])


def cost_of(primitive: Primitive) -> Cost | None:
    """None if there is no formula, or it does not fit this release's form of the primitive."""
    try:
        cost = FORMULAS[primitive.name](primitive)
    except (LookupError, AttributeError, TypeError, ValueError):
        return None
    return arithmetic.in_complex_numbers(cost) if primitive.is_complex and primitive.name != "fft" else cost
