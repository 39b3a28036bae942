"""Ops that allocate, fill, copy or index. Only those that accumulate do arithmetic."""

from torchtailor.ops.arithmetic.formulas import elements, per_input, rule
from torchtailor.ops.call import Call

rule(
    "view",
    """empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided
    _empty_affine_quantized _empty_per_channel_affine_quantized _efficientzerotensor resize resize_as
    _resize_output set _unsafe_view unsafe_split unsafe_split_with_sizes lift _lazy_clone record_stream
    shallow_copy_data_ _local_scalar_dense is_same_size is_set_to is_pinned _has_same_storage_numel
    sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous sym_constrain_range
    sym_constrain_range_for_size _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors
    _print _fused_sdp_choice _use_cudnn_ctc_loss _use_miopen_ctc_loss _cudnn_init_dropout_state
    q_scale q_zero_point qscheme q_per_channel_axis q_per_channel_scales q_per_channel_zero_points
    _nnz sparse_dim dense_dim _dimI _dimV is_coalesced _coalesced sparse_coo_tensor sparse_compressed_tensor
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _sparse_compressed_tensor_with_dims
    _validate_compressed_sparse_indices sparse_resize sparse_resize_and_clear resize_as_sparse
    _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _nested_get_offsets
    _nested_get_lengths _nested_get_ragged_idx _nested_get_min_seqlen _nested_get_max_seqlen
    _nested_get_jagged_dummy _nested_compute_contiguous_strides_offsets""",
)
rule(
    "fill",
    """zeros zeros_like new_zeros zero _new_zeros_with_same_feature_meta ones ones_like new_ones full
    full_like new_full fill scalar_tensor eye arange range linspace logspace tril_indices triu_indices
    fft_fftfreq fft_rfftfreq hann_window hamming_window bartlett_window blackman_window kaiser_window
    rand rand_like randn randn_like randint randint_like randperm random uniform normal normal_functional
    bernoulli binomial cauchy exponential geometric log_normal poisson _standard_gamma _sample_dirichlet""",
)
rule(
    "copy",
    """clone copy _to_copy _copy_from _copy_from_and_resize _pin_memory _reshape_copy narrow_copy complex
    cat stack _stack _chunk_cat block_diag repeat flip roll rot90 tril triu diag_embed im2col
    pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    select_backward slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter
    as_strided_scatter _pack_padded_sequence _cudnn_rnn_flatten_weight
    int_repr _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight
    to_mkldnn _mkldnn_reshape _mkldnn_transpose mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight
    _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce sparse_mask
    copy_sparse_to_sparse _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo
    to_padded_tensor _nested_from_padded _nested_from_padded_tensor _nested_from_padded_and_nested_example
    _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned _nested_tensor_from_tensor_list
    _nested_select_backward _nested_sum_backward _jagged_to_padded_dense_forward
    _padded_dense_to_jagged_forward""",
)
rule(
    "copy",
    """col2im unfold_backward reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward""",
    per_input(1),
)


def _scattered(call: Call) -> int:
    return elements(call["index"]) if call.get("reduce") else 0


def _index_put(call: Call) -> int:
    return elements(call["values"]) if call["accumulate"] else 0


def _bagged(call: Call) -> int:
    """Each looked-up row is added to its bag, after its weight if it has one."""
    rows = call["indices"].numel() * call[0].shape[-1]
    return int(rows if call["per_sample_weights"] is None else 2 * rows)


rule(
    "indexing",
    """embedding index _unsafe_index _unsafe_masked_index index_select gather take index_copy index_fill
    masked_select masked_scatter masked_scatter_backward nonzero nonzero_static repeat_interleave
    max_unpool2d max_unpool3d value_selecting_reduction_backward""",
)
rule("indexing", "scatter scatter_reduce", _scattered)
rule("indexing", "scatter_add", per_input(1, "index"))
rule("indexing", "index_add index_reduce", per_input(1, "source"))
rule("indexing", "index_put _index_put_impl _unsafe_index_put", _index_put)
rule("indexing", "_unsafe_masked_index_put_accumulate", per_input(1, "values"))
rule("indexing", "put", lambda call: call["accumulate"] * elements(call["source"]))
rule("indexing", "embedding_dense_backward bincount histc histogram", per_input(1))
rule("indexing", "embedding_renorm", lambda call: 3 * call["indices"].numel() * call[0].shape[-1])
rule(
    "indexing",
    "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward",
    _bagged,
)
rule(
    "indexing",
    "_embedding_bag_per_sample_weights_backward",
    lambda call: 2 * call["indices"].numel() * call[0].shape[-1],
)
