"""Fused attention, and the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import FLOAT, copied, is_16_bit, nbytes, round_up
from torchtailor.ops.kernels.cuda.rules import as_on_cpu, cpu_rule, workspace
from torchtailor.ops.registry import OUTPUTS, WORKSPACE

as_on_cpu(OUTPUTS, "_native_multi_head_attention.default _transformer_encoder_layer_fwd.default")


def _query_sums(call: Call, rows: int, columns: int) -> int:
    """The queries' gradient is summed in float32, in tiles, beside one number for each row."""
    batch, heads, length, size = call["query"].shape
    return int(batch * heads * round_up(length, rows) * (round_up(size, columns) + 1) * FLOAT)


def _ungrouped_gradients(call: Call) -> int:
    """Shared keys and values get a gradient for each head of the queries first."""
    group = call["query"].shape[1] // call["key"].shape[1]
    return int((nbytes(call["key"]) + nbytes(call["value"])) * group * (group > 1))


def _copied_length_first(tensor: Tensor) -> int:
    return copied(tensor.transpose(1, 2))


@workspace("aten._scaled_dot_product_flash_attention_backward")
def _flash_backward(call: Call) -> int:
    copies = _copied_length_first(call["grad_out"]) + _copied_length_first(call["out"])
    return copies + _query_sums(call, 128, 32) + _ungrouped_gradients(call)


@workspace("aten._scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(call: Call) -> int:
    gradient: Tensor = call["grad_out"]
    return (
        nbytes(gradient) * (gradient.stride(-1) != 1) + _query_sums(call, 1, 1) + _ungrouped_gradients(call)
    )


@workspace("aten._scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: Call) -> int:
    query, key, value = call["query"], call["key"], call["value"]
    # In 16 bits, the gradients of keys and values outgrow the registers for the largest heads.
    spills = is_16_bit(query) and max(query.shape[-1], value.shape[-1]) > 128
    spilled = (key.numel() + value.numel()) * FLOAT * spills
    return int(
        _copied_length_first(call["grad_out_"])
        + _query_sums(call, 64, 64)
        + spilled
        + _ungrouped_gradients(call)
    )


def _tokens(call: Call, width: int | None = None) -> int:
    """The bytes of one vector for each token that is not padding."""
    count, length, features = call[0].shape
    tokens = sum(call.lengths) if call.lengths else count * length
    return int(tokens * (width or features) * call[0].element_size())


def _attends_fused(call: Call, heads: int) -> bool:
    """Without a mask the fast path calls `scaled_dot_product_attention`; with one it runs the CPU's steps."""
    return (
        call["mask"] is None
        and not call.get("need_weights")
        and call["embed_dim"] // heads % 8 == 0
        and call[0].dtype != torch.float64
    )


@workspace("aten._native_multi_head_attention.default")
def _multi_head_attention(call: Call) -> int:
    """Queries, keys, values and their mixture, beside the projection that is returned."""
    return 4 * _tokens(call) if _attends_fused(call, call["num_head"]) else cpu_rule(WORKSPACE, call)


@workspace("aten._transformer_encoder_layer_fwd.default")
def _encoder_layer(call: Call) -> int:
    if not _attends_fused(call, call["num_heads"]):
        return int(cpu_rule(WORKSPACE, call))
    tokens, hidden = _tokens(call), _tokens(call, call["ffn_weight_1"].shape[0])
    return int(max(4 * tokens, tokens + hidden) + tokens * call["norm_first"])


@workspace("aten.to_padded_tensor")
def _padding(call: Call) -> int:
    """Neither direction has a kernel for bfloat16."""
    return int(cpu_rule(WORKSPACE, call)) if call[0].dtype == torch.bfloat16 else 0


@workspace("aten._nested_tensor_from_mask")
def _nesting(call: Call) -> int:
    """A mask of every element, in pieces and stacked, and three coordinates for each that is kept."""
    data = call[0]
    return int(2 * data.numel() + 3 * 8 * _tokens(call) // 2) if data.dtype == torch.bfloat16 else 0
