"""Elementwise ops. One that torch tags `pointwise` costs 1 an element unless it is named here."""

from torchtailor.ops.arithmetic.formulas import elements, output_elements, per_input, per_output, rule
from torchtailor.ops.call import Call, tensors_in

# An op costs what its usual spelling in simpler ops does.
_FLOPS_PER_ELEMENT = {
    1: """floor_divide __irshift__ __ilshift__ _masked_scale hardtanh_backward hardshrink_backward
        softshrink_backward rrelu_with_noise_backward _amp_update_scale""",
    2: """leaky_relu leaky_relu_backward _prelu_kernel rrelu_with_noise rrelu_with_noise_functional hardtanh
        silu glu xlogy _add_relu native_dropout _fused_dropout hardsigmoid_backward log_sigmoid_forward
        softshrink dequantize _amp_foreach_non_finite_check_and_unscale""",
    3: """addcmul addcdiv lerp elu celu softplus logit hardsigmoid sigmoid_backward tanh_backward
        logit_backward elu_backward softplus_backward log_sigmoid_backward _prelu_kernel_backward glu_backward
        linalg_cross quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic""",
    4: "hardswish hardswish_backward hypot logaddexp logaddexp2 polar",
    5: "gelu mish",
    6: """silu_backward fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fake_quantize_learnable_per_tensor_affine
        _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_tensor_affine_backward
        _fake_quantize_learnable_per_channel_affine_backward _fused_moving_avg_obs_fq_helper
        _fused_moving_avg_obs_fq_helper_functional""",
    10: "gelu_backward mish_backward",
}
for _flops, _names in _FLOPS_PER_ELEMENT.items():
    rule("pointwise", _names, per_output(_flops))


def _scaled_sum(call: Call) -> int:
    is_sparse_update = any(tensor.is_sparse for tensor in tensors_in(call[1]))
    return (elements(call[1]) if is_sparse_update else output_elements(call)) * (
        1 if call.get("alpha", 1) == 1 else 2
    )


rule("pointwise", "add sub rsub", _scaled_sum)
rule("pointwise", "equal allclose", per_input(1))
