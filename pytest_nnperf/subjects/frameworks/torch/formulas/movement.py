"""The ops that cost nothing: they allocate, move, convert or look up data, or read its metadata."""

from __future__ import annotations

from ....arithmetic import Cost
from ..costs import TorchCall, each_rank, formula, with_gradients

METADATA_OPS = (
    "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous is_contiguous size stride numel dim "
    "is_same_size is_set_to is_pinned is_coalesced sparse_dim dense_dim _nnz _dimI _dimV _has_same_storage_numel "
    "q_scale q_zero_point qscheme q_per_channel_axis _fused_sdp_choice _use_cudnn_ctc_loss _nested_tensor_size "
    "_nested_tensor_strides _nested_tensor_storage_offsets _assert_tensor_metadata _assert_scalar record_stream "
    "sym_constrain_range sym_constrain_range_for_size _unsafe_view unsafe_split unsafe_split_with_sizes lift"
)
"""Ops that read only metadata. Like views, they get no row in the op table."""


@formula(METADATA_OPS)
@formula(with_gradients(each_rank("reflection_pad{}d", "replication_pad{}d")))
@formula(with_gradients(each_rank("upsample_nearest{}d", "_upsample_nearest_exact{}d")))
@formula("empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided scalar_tensor")
@formula(
    "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full eye fill zero _efficientzerotensor"
)
@formula("_empty_affine_quantized _empty_per_channel_affine_quantized _new_zeros_with_same_feature_meta")
@formula("clone _lazy_clone copy _to_copy _copy_from _copy_from_and_resize _pin_memory resize resize_as set")
@formula("cat stack _stack _chunk_cat repeat repeat_interleave flip roll rot90 constant_pad_nd block_diag diag_embed")
@formula("tril triu tril_indices triu_indices pixel_shuffle pixel_unshuffle channel_shuffle im2col")
@formula("embedding embedding_renorm index _unsafe_index _unsafe_masked_index index_select gather take masked_select")
@formula("index_copy index_fill masked_scatter masked_scatter_backward max_unpool2d max_unpool3d")
@formula("select_scatter slice_scatter diagonal_scatter as_strided_scatter")
@formula("select_backward slice_backward diagonal_backward _pack_padded_sequence _local_scalar_dense")
@formula("_to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc sparse_mask _coalesced")
@formula("_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_coo_tensor")
@formula("sparse_compressed_tensor _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo")
@formula("to_mkldnn _mkldnn_reshape _mkldnn_transpose to_padded_tensor _nested_tensor_from_tensor_list")
@formula(
    "_nested_tensor_from_mask _nested_tensor_from_mask_left_aligned _nested_from_padded _nested_from_padded_tensor"
)
@formula("_jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _cudnn_rnn_flatten_weight")
@formula("int_repr _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor q_per_channel_scales")
@formula("q_per_channel_zero_points _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu")
@formula("split_with_sizes_copy split_copy unbind_copy lu_unpack")
@formula("all_gather_copy_in split_with_sizes_copy chunk_cat copy", "fsdp")
@formula("_assert_async _linalg_check_errors _amp_update_scale _print")
@formula("cat cat_relu dropout linear_prepack linear_unpack conv2d_prepack conv2d_unpack", "quantized")
def nothing(call: TorchCall) -> Cost:
    return Cost()
