"""Quantised ops, counted as their floating-point originals are. Rescaling is left out."""

import functools

from torchtailor.ops.arithmetic.convolution import convolution_macs
from torchtailor.ops.arithmetic.formulas import elements, per_output, rule
from torchtailor.ops.arithmetic.matmul import product
from torchtailor.ops.arithmetic.norms import STANDARDIZE
from torchtailor.ops.arithmetic.recurrent import ELMAN, GRU, LSTM, Cell
from torchtailor.ops.arithmetic.reductions import SOFTMAX
from torchtailor.ops.call import Call, tensors_in

_quantized_rule = functools.partial(rule, library="quantized")

rule(
    "matmul",
    """_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear""",
    macs=product(),
)
_quantized_rule("matmul", "matmul int4mm_packed_weight_cpu", macs=product())

# A packed weight hides whether it has a bias, so one is counted.
_quantized_rule(
    "matmul",
    """linear linear_dynamic linear_dynamic_fp16 linear_dynamic_fp16_unpacked_weight
    linear_with_input_q_dq_qweight_dq_output_fp32""",
    per_output(1),
    macs=product(),
)
_quantized_rule(
    "matmul",
    """linear_relu linear_relu_dynamic linear_relu_dynamic_fp16 linear_leaky_relu linear_tanh
    linear_with_input_q_dq_qweight_dq_relu_output_fp32""",
    per_output(2),
    macs=product(),
)
rule("matmul", "qlinear_pointwise linear_dynamic_fp16", per_output(1), macs=product(), library="onednn")


def _packed_convolution(call: Call) -> int:
    packed = call.get("packed_weight", call[1])
    return convolution_macs(call[0], packed.weight(), call.result, transposed=packed.transpose())


for _dims in (1, 2, 3):
    _quantized_rule(
        "convolution",
        f"conv{_dims}d conv{_dims}d_dynamic conv_transpose{_dims}d conv_transpose{_dims}d_dynamic",
        per_output(1),
        macs=_packed_convolution,
    )
    _quantized_rule("convolution", f"conv{_dims}d_relu", per_output(2), macs=_packed_convolution)
    _quantized_rule("norm", f"batch_norm{_dims}d", per_output(4))
    _quantized_rule("norm", f"batch_norm{_dims}d_relu", per_output(5))
    _quantized_rule("copy", f"conv{_dims}d_prepack conv_transpose{_dims}d_prepack")
_quantized_rule("convolution", "conv2d_add", per_output(2), macs=_packed_convolution)
_quantized_rule("convolution", "conv2d_add_relu", per_output(3), macs=_packed_convolution)


def _recurrent(cell: Cell, names: str, library: str) -> None:
    """For a stack of layers or a lone cell, from the sizes of its input and its state."""

    def units(call: Call) -> tuple[int, int, int]:
        """Hidden units in one layer over all steps, the layers, and the state's width."""
        width = tensors_in(call["hx"])[0].shape[-1]
        directions = 2 if call.get("bidirectional") else 1
        return call[0].shape[:-1].numel() * directions * width, call.get("num_layers", 1), width

    def macs(call: Call) -> int:
        per_layer, layers, width = units(call)
        inputs = call[0].shape[-1] + (layers - 1) * call.outputs[0].shape[-1]
        return int(per_layer * cell.gates * (inputs + layers * width))

    def other_flops(call: Call) -> int:
        per_layer, layers, _ = units(call)
        return per_layer * layers * (cell.flops + 2 * cell.gates)

    rule("recurrent", names, other_flops, macs=macs, library=library)


_recurrent(LSTM, "quantized_lstm", "aten")
_recurrent(GRU, "quantized_gru", "aten")
_recurrent(LSTM, "quantized_lstm_cell_dynamic", "quantized")
_recurrent(GRU, "quantized_gru_cell_dynamic", "quantized")
_recurrent(ELMAN, "quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic", "quantized")

_FLOPS_PER_ELEMENT = {
    1: "add add_scalar mul mul_scalar cat_relu clamp sigmoid threshold",
    2: "add_relu add_scalar_relu mul_relu mul_scalar_relu leaky_relu prelu relu6",
    3: "elu celu",
    4: "hardswish",
}
for _flops, _names in _FLOPS_PER_ELEMENT.items():
    _quantized_rule("pointwise", _names, per_output(_flops))

_quantized_rule("reduction", "softmax", per_output(SOFTMAX))
_quantized_rule("norm", "layer_norm group_norm instance_norm", per_output(STANDARDIZE + 2))
_quantized_rule("copy", "cat dropout linear_prepack linear_prepack_fp16 linear_unpack linear_unpack_fp16")
_quantized_rule("indexing", "embedding_byte embedding_4bit")
_quantized_rule(
    "indexing",
    """embedding_bag_byte embedding_bag_4bit embedding_bag_byte_rowwise_offsets
    embedding_bag_4bit_rowwise_offsets embedding_bag_2bit_rowwise_offsets""",
    lambda call: elements(call["indices"]) * call.result.shape[-1],
)
