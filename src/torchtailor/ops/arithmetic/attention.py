"""Fused attention, counted as its spelling in `matmul` and `softmax` is: dense, and nothing recomputed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from torchtailor.ops.arithmetic.formulas import elements, given, needs_grad, per_input, rule
from torchtailor.ops.arithmetic.norms import STANDARDIZE
from torchtailor.ops.arithmetic.reductions import SOFTMAX, SOFTMAX_BACKWARD
from torchtailor.ops.call import Call

_MASKS = ("attn_mask", "attn_bias", "bias")
_FLASH_ALIGNMENT = 8


def _heads_first_scores(call: Call) -> int:
    """Tensors are (batch, heads, length, size). Grouped queries have the scores of the query's heads."""
    return int(call["query"].shape[:-1].numel() * call["key"].shape[-2])


def _length_first_scores(call: Call) -> int:
    """Tensors are (batch, length, heads, size), or sequences end to end, which count as padded."""
    query, key = call["query"], call["key"]
    starts = [call.get(name) for name in ("cum_seq_q", "cu_seq_q", "cu_seqlens_q")]
    if elements(starts):
        longest_query = call.get("max_q", call.get("max_seqlen_q"))
        longest_key = call.get("max_k", call.get("max_seqlen_k")) or key.shape[-3]
        return int((elements(starts) - 1) * query.shape[-2] * longest_query * longest_key)
    return int(query.shape[:-1].numel() * key.shape[-3])


def _cudnn_scores(call: Call) -> int:
    return _length_first_scores(call) if call["query"].dim() == 3 else _heads_first_scores(call)


def _scores_need_grad(call: Call) -> bool:
    return needs_grad(call, call["query"], call["key"], *map(call.get, _MASKS))


def _head_sizes(call: Call) -> tuple[int, int]:
    """Of keys, and of values."""
    return call["query"].shape[-1], call["value"].shape[-1]


def _unpadded_head_sizes(call: Call) -> tuple[int, int]:
    """torch pads the heads for the flash kernel, and passes the scale that goes with their true size.

    A scale of 1 is no evidence: models that scale their own queries pass it.
    """
    padded, scale = call["query"].shape[-1], call["scale"] or 0
    for size in range(max(padded - _FLASH_ALIGNMENT + 1, 2), padded):
        if math.isclose(scale, size**-0.5):
            return size, size
    return _head_sizes(call)


@dataclass(frozen=True)
class _Kernel:
    scores: Callable[[Call], int]
    head_sizes: Callable[[Call], tuple[int, int]] = _head_sizes

    def macs(self, call: Call) -> int:
        return self.scores(call) * sum(self.head_sizes(call))

    def other_flops(self, call: Call) -> int:
        masked = bool(given(call, *_MASKS) or call.get("is_causal") or call.get("custom_mask_type"))
        return self.scores(call) * (1 + masked + SOFTMAX + 2 * bool(call.get("dropout_p")))

    def backward_macs(self, call: Call) -> int:
        query, key, value = call["query"], call["key"], call["value"]
        key_size, value_size = self.head_sizes(call)
        through_scores = key_size * (needs_grad(call, query) + needs_grad(call, key))
        through_values = value_size * (needs_grad(call, value) + _scores_need_grad(call))
        return self.scores(call) * (through_scores + through_values)

    def backward_other_flops(self, call: Call) -> int:
        return (
            self.scores(call) * _scores_need_grad(call) * (1 + SOFTMAX_BACKWARD + bool(call.get("dropout_p")))
        )

    def register(self, forward: str, backward: str, library: str = "aten") -> None:
        rule("attention", forward, self.other_flops, macs=self.macs, library=library)
        rule("attention", backward, self.backward_other_flops, macs=self.backward_macs, library=library)


for _name in (
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
):
    _Kernel(_heads_first_scores).register(
        f"_scaled_dot_product_{_name}", f"_scaled_dot_product_{_name}_backward"
    )
_Kernel(_heads_first_scores).register("_scaled_dot_product_attention_math_for_mps", backward="")
_Kernel(_heads_first_scores, _unpadded_head_sizes).register(
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"
)
_Kernel(_cudnn_scores).register("_cudnn_attention_forward", "_cudnn_attention_backward")
_Kernel(_length_first_scores).register(
    "_flash_attention_forward _flash_attention_forward_no_dropout_inplace _efficient_attention_forward",
    "_flash_attention_backward _efficient_attention_backward",
)
_Kernel(_length_first_scores).register("_varlen_attn _varlen_attn_out", "_varlen_attn_backward", "torch_attn")


def _block_macs(query: Tensor, key: Tensor) -> int:
    """Multi-head attention on (batch, length, width) inputs, with its four projections."""
    return 2 * (query.numel() + key.numel()) * query.shape[-1] + 2 * query.numel() * key.shape[-2]


def _block_other_flops(query: Tensor, key: Tensor, heads: int, *, masked: bool) -> int:
    scores = query.shape[:-1].numel() * heads * key.shape[-2]
    biases = 2 * (query.numel() + key.numel())
    return biases + query.numel() + scores * (SOFTMAX + masked)


def _is_masked(call: Call) -> bool:
    return bool(given(call, "mask")) or call.lengths is not None


def _multi_head_other_flops(call: Call) -> int:
    return _block_other_flops(call["query"], call["key"], call["num_head"], masked=_is_masked(call))


def _hidden_elements(call: Call) -> int:
    return int(call["src"].shape[:-1].numel() * call["ffn_weight_1"].shape[0])


def _encoder_macs(call: Call) -> int:
    return _block_macs(call["src"], call["src"]) + 2 * _hidden_elements(call) * int(call["embed_dim"])


def _encoder_other_flops(call: Call) -> int:
    source = call["src"]
    attention = _block_other_flops(source, source, call["num_heads"], masked=_is_masked(call))
    feed_forward = _hidden_elements(call) * (1 + (5 if call["use_gelu"] else 1)) + elements(source)
    norms_and_residuals = 2 * elements(source) * (STANDARDIZE + 2 + 1)
    return attention + feed_forward + norms_and_residuals


rule(
    "attention",
    "_native_multi_head_attention",
    _multi_head_other_flops,
    macs=lambda call: _block_macs(call["query"], call["key"]),
)
rule("attention", "_transformer_encoder_layer_fwd", _encoder_other_flops, macs=_encoder_macs)
rule("pointwise", "_transform_bias_rescale_qkv", per_input(1))
