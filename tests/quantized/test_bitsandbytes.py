"""Models that bitsandbytes has really quantised, against the allocator and the unquantised model."""

import copy
import os

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import storage_bytes
from support.quantized import batch, gradients, llama_config, loaded, scale_bytes, whole_peak, with_lora
from torchtailor.state.snapshot import borrowed

bnb = pytest.importorskip("bitsandbytes")
BF16 = torch.bfloat16
SLOW = os.environ.get("TORCHTAILOR_SLOW") == "1"


def four_bit(inputs=128, outputs=64, **options):
    torch.manual_seed(0)
    return bnb.nn.Linear4bit(inputs, outputs, **{"bias": False, "quant_type": "nf4"} | options).to("cpu")


def eight_bit(inputs=128, outputs=64, threshold=6.0):
    torch.manual_seed(0)
    return bnb.nn.Linear8bitLt(inputs, outputs, False, has_fp16_weights=False, threshold=threshold).to("cpu")


@pytest.mark.parametrize("make", [four_bit, eight_bit])
@pytest.mark.parametrize("device", ["cpu", "a100"])
def test_a_layer_counts_its_logical_weights_and_products(make, device):
    layer = make()
    profile = tt.estimate(layer, torch.randn(4, 128), device=device)
    assert (profile.params, profile.macs.total, profile.uncounted) == (8192, 32768, ())
    trained = tt.estimate(layer, torch.randn(4, 128, requires_grad=True), train=True, device=device)
    assert (trained.macs.forward, trained.macs.backward) == (32768, 32768)


@pytest.mark.parametrize("make", [four_bit, eight_bit])
def test_scales_are_parameters_and_no_verb_disturbs_them(make):
    layer, data = make(), torch.randn(4, 128)
    expected = make().eval()(data)
    stored = storage_bytes(layer.parameters()) + scale_bytes(layer)
    assert tt.measure(layer, data).memory.parameters == tt.estimate(layer, data).memory.parameters
    assert tt.estimate(layer, data).memory.parameters == stored
    assert torch.equal(layer.eval()(data), expected)


@pytest.mark.parametrize("autocast", [None, BF16])
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("rows", [8, 1024])
@pytest.mark.parametrize(
    "make",
    [
        lambda: four_bit(512, 768, bias=True),
        lambda: four_bit(512, 768, quant_type="fp4", compress_statistics=False, compute_dtype=BF16),
        lambda: four_bit(512, 768, quant_storage=BF16),
        lambda: eight_bit(512, 768),
        lambda: eight_bit(512, 64, threshold=0.0),
    ],
)
def test_a_layers_peak_is_the_allocators(make, rows, train, autocast):
    layer, data = make(), torch.rand(rows, 512, requires_grad=train)
    step = {"train": train, "autocast": autocast}
    estimated = tt.estimate(layer, data, **step).memory.peak
    assert estimated == pytest.approx(whole_peak(layer, data, **step), rel=0.02)


def test_a_gpu_dequantises_the_weight_unless_there_are_few_rows():
    layer = four_bit(4096, 4096, compute_dtype=BF16, compress_statistics=False)
    plain = nn.Linear(4096, 4096, bias=False, dtype=BF16)

    def profile(model, rows):
        return tt.estimate(model, torch.ones(rows, 4096, dtype=BF16), device="t4")

    def added(model, rows):
        memory = profile(model, rows).memory
        return memory.peak - memory.parameters

    assert added(layer, 256) - added(plain, 256) == plain.weight.nbytes
    assert added(layer, 1) <= added(plain, 1)
    assert profile(layer, 1).seconds.total < profile(plain, 1).seconds.total / 2
    assert profile(layer, 256).seconds.total > profile(plain, 256).seconds.total


def test_a_gpu_trains_through_integer_products_and_says_what_it_assumes():
    profile = tt.estimate(eight_bit(), torch.randn(4, 128, requires_grad=True), train=True, device="a100")
    assert "bitsandbytes.int8_mixed_scaled_mm" in {op.name for op in profile.ops}
    assert any("outliers" in line for line in profile.assumptions)


def test_a_gpu_never_repacks_for_a_cpus_kernel():
    layer = four_bit()
    layer.support_avx512bf16_for_cpu = True
    names = {
        device: {op.name for op in tt.estimate(layer, torch.ones(4, 128), device=device).ops}
        for device in ("cpu", "h100")
    }
    assert names["h100"] == {"bitsandbytes.gemm_4bit", "aten.view"}
    assert names["cpu"] == {"bitsandbytes.gemv_4bit"}
    tt.measure(layer, torch.ones(4, 128), repeat=1)
    assert torch.equal(layer.train()(torch.ones(4, 128)), four_bit()(torch.ones(4, 128)))
    assert layer.support_avx512bf16_for_cpu and layer.weight.shape == (4096, 1) and layer.quant_state.nested


def test_an_8_bit_layers_first_call_can_be_recomputed():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(128, 128), eight_bit(128, 128), *[nn.GELU()] * 4) for _ in range(3))
    model, data = nn.Sequential(*blocks), torch.randn(256, 128)
    plain = copy.deepcopy(model)
    plan = tt.checkpoint(model, data, train=True, budget="min")
    assert plan.after.memory.peak < plan.before.memory.peak
    plan.apply(model)(data).sum().backward()
    plain(data).sum().backward()
    assert torch.equal(model[0][0].weight.grad, plain[0][0].weight.grad)


@pytest.mark.parametrize(
    ("scheme", "lora", "autocast"),
    [
        ("nf4", {"checkpointing": True}, None),
        *[("fp4", {"prepared": True, "checkpointing": True}, BF16), ("int8", {}, None)] * SLOW,
    ],
)
def test_qlora_is_estimated_and_measured(scheme, lora, autocast):
    config, inputs = llama_config(intermediate_size=2048), batch(1, 16)
    model = with_lora(loaded(config, scheme), **lora)
    step = {"train": True, "optimizer": torch.optim.AdamW, "autocast": autocast}
    profile = tt.estimate(model, (), inputs, **step)
    plain = tt.estimate(with_lora(loaded(config, None), **lora), (), inputs, **step)
    assert (profile.params, profile.trainable_params) == (plain.params, plain.trainable_params)
    assert profile.macs.forward == plain.macs.forward
    real = whole_peak(model, (), inputs, **step)
    assert profile.memory.peak == pytest.approx(real, rel=0.01)
    assert tt.measure(model, (), inputs, repeat=1, **step).memory.peak == pytest.approx(real, rel=0.01)


@pytest.mark.skipif(not SLOW, reason="set TORCHTAILOR_SLOW=1")
def test_the_loss_of_a_4_bit_model_with_lora_is_chunked():
    config, inputs = llama_config(vocab_size=8192, num_hidden_layers=1), batch(2, 128)
    model = with_lora(loaded(config, "nf4"), targets=["q_proj", "v_proj"])
    budget = tt.estimate(model, (), inputs, train=True).memory.peak // 2
    fitted = tt.fit(model, (), inputs, train=True, loss_only=True, budget=budget).apply(model)
    assert whole_peak(fitted, (), inputs, train=True) <= budget
    torch.testing.assert_close(gradients(fitted, inputs), gradients(model, inputs))


def test_a_borrowed_layer_gets_its_layout_back():
    layer, x = bnb.nn.Linear4bit(128, 256, quant_type="nf4").to("cpu"), torch.randn(4, 128)
    expected, layer.support_avx512bf16_for_cpu = layer(x), True
    with borrowed(layer):
        layer.eval()(x)
        assert layer.weight.shape == (256, 64)
    torch.testing.assert_close(layer(x), expected)
