"""Attention, which needs all its keys, and recurrent layers, which need all their steps."""

from typing import Any

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Label, Piece, aten, invoke


@DIMENSIONS.register("aten.scaled_dot_product_attention")
def _attention(call: Call) -> Dimensions:
    query, key, value = call["query"], call["key"], call["value"]
    batch: list[Any] = list(range(call.result.ndim - 2))
    key_batch, sizes = list(batch), dict[Label, int]()
    if call["enable_gqa"] and batch and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        sizes = {"groups": key.shape[-3], "members": query.shape[-3] // key.shape[-3]}
        is_paired = key.shape[-3] == value.shape[-3]
        batch[-1], key_batch[-1] = (("groups", "members"), "groups") if is_paired else (None, None)
    queries, keys = [*batch, "queries", None], [*key_batch, None, None]
    if call["is_causal"] and call["attn_mask"] is not None:
        queries[-2] = None
    return Dimensions(
        {"query": queries, "key": keys, "value": keys, "attn_mask": queries},
        [queries],
        run={"queries": _causal_rows} if call["is_causal"] else {},
        sizes=sizes,
    )


def _causal_rows(call: Call, piece: Piece) -> Tensor:
    """`is_causal` would take the piece's first query for the sequence's. Later keys are left out."""
    key, value = (call[name][..., : piece.end, :] for name in ("key", "value"))
    visible = torch.arange(key.shape[-2], device=key.device) <= piece.positions(key.device)[:, None]
    rows: Tensor = invoke(call, key=key, value=value, attn_mask=visible, is_causal=False)
    return rows


@DIMENSIONS.register(*aten("lstm.input gru.input rnn_tanh.input rnn_relu.input"))
def _recurrent(call: Call) -> Dimensions:
    state = [None, "batch", None]
    sequence = ["batch", None, None] if call["batch_first"] else state
    hidden = state if isinstance(call["hx"], Tensor) else [state] * len(call["hx"])
    return Dimensions({0: sequence, "hx": hidden}, [sequence, *[state] * (len(call.outputs) - 1)])
