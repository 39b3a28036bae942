"""Ops whose kernels allocate nothing but their results.

An op belongs here once it has been held against the allocator with strided and 16-bit inputs. The scratch
memory of an op that is in no table is unknown, and reported as such.
"""

import torch

from torchtailor._torch.schema import Op
from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import aten, workspace
from torchtailor.ops.registry import WORKSPACE, Scratch

_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"}


@workspace(
    *aten("""zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full fill fill_ eye
    scalar_tensor arange linspace logspace tril_indices triu_indices fft_fftfreq fft_rfftfreq hann_window
    hamming_window rand rand_like randn randn_like randint randint_like randperm random_ uniform_ normal_
    bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_"""),
    *aten("""block_diag complex polar constant_pad_nd diag_embed flip repeat rot90 stack diagonal_backward
    diagonal_scatter select_backward select_scatter slice_backward slice_scatter unfold_backward
    index_copy index_copy_ index_fill index_fill_ nonzero take trace equal"""),
    *aten("""max min amax amin std var std_mean var_mean topk mode cummax cummin logcumsumexp _is_all_true
    _is_any_true dot vdot addr addr_ linalg_cross"""),
    *aten("""_adaptive_avg_pool3d adaptive_max_pool3d grid_sampler_2d grid_sampler_3d grid_sampler_3d_backward
    _ctc_loss binary_cross_entropy_backward nll_loss_backward nll_loss2d_backward glu glu_backward
    _pdist_forward _pdist_backward fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine_cachemask _nested_tensor_from_mask_left_aligned"""),
    *aten("""_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ _amp_update_scale_
    _amp_foreach_non_finite_check_and_unscale_"""),
)
def _nothing(call: Call) -> int:
    return 0


@workspace(
    *("c10d._allgather_base_", "c10d._reduce_scatter_base_"),
    *("_c10d_functional.all_gather_into_tensor", "_c10d_functional.reduce_scatter_tensor"),
)
def _whole_buffer(call: Call) -> int:
    """gloo gathers into a buffer of its own, and scatters from an all-reduce of a copy."""
    from torchtailor._torch.distributed import is_fake  # not every torch has `distributed`

    group = call.get("process_group", call.get("group_name"))
    return 0 if is_fake(group) else max(t.nbytes for t in (*call.inputs, *call.outputs))


@WORKSPACE["cpu"].default
def _by_kind(op: Op) -> Scratch | None:
    """Other collectives work on the tensors that they are given, and a view's copy is only its result."""
    return _nothing if op.namespace in _COLLECTIVES or torch.Tag.view_copy in op.tags else None
