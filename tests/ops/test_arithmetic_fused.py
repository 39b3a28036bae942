"""A fused kernel counts as its spelling in simple ops does, whichever inputs are frozen."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from support.counting import tally, tally_call, tally_step
from support.reference_macs import unfused

aten = torch.ops.aten
BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 4, 24, 40, 8


def patterns(count):
    return list(itertools.product([False, True], repeat=count))


def assert_alike(fused, spelt, tolerance=0.3):
    for ours, theirs in zip(fused, spelt, strict=True):
        assert ours.macs == theirs.macs
        assert ours.other_flops == pytest.approx(theirs.other_flops, rel=tolerance)


def spelt_attention(query, key, value, bias=None):
    key, value = (tensor.repeat_interleave(HEADS // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * SIZE**-0.5
    return (scores if bias is None else scores + bias).softmax(-1) @ value


def attention_inputs(wanted, device="cpu", key_heads=HEADS, value_size=SIZE):
    shapes = [
        (BATCH, HEADS, QUERIES, SIZE),
        (BATCH, key_heads, KEYS, SIZE),
        (BATCH, key_heads, KEYS, value_size),
        (BATCH, HEADS, QUERIES, KEYS),
    ]
    return [
        torch.randn(shape, device=device, requires_grad=want)
        for shape, want in zip(shapes, wanted, strict=False)
    ]


@pytest.mark.parametrize("key_heads", [HEADS, 2])
@pytest.mark.parametrize("wanted", patterns(3))
def test_cpu_attention(wanted, key_heads):
    inputs = attention_inputs(wanted, key_heads=key_heads)
    fused = tally_step(F.scaled_dot_product_attention, *inputs, enable_gqa=True)
    spelt = tally_step(spelt_attention, *attention_inputs(wanted, key_heads=key_heads))
    assert "_scaled_dot_product_flash_attention_for_cpu" in fused[0].names
    assert [phase.macs for phase in fused] == [phase.macs for phase in spelt]
    if key_heads == HEADS:
        assert_alike(fused, spelt, tolerance=0)


def length_first(kernel):
    return lambda *tensors: kernel(*(tensor.transpose(1, 2) for tensor in tensors))


GPU_KERNELS = {
    "flash": aten._scaled_dot_product_flash_attention,
    "efficient": lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True),
    "cudnn": lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True),
    "flash, length first": length_first(
        lambda *qkv: aten._flash_attention_forward(*qkv, None, None, QUERIES, KEYS, 0.0, False, False)
    ),
    "efficient, length first": length_first(
        lambda *qkv: aten._efficient_attention_forward(*qkv, None, None, None, None, None, 0.0, 0, True)
    ),
}


@pytest.mark.parametrize("name", GPU_KERNELS)
def test_gpu_attention(name):
    value_size = SIZE if "flash" in name else 2 * SIZE
    for wanted in patterns(3):
        inputs = attention_inputs(wanted, "meta", value_size=value_size)
        fused = tally_step(lambda *qkv: GPU_KERNELS[name](*qkv)[0], *inputs)
        spelt = tally_step(spelt_attention, *attention_inputs(wanted, value_size=value_size))
        assert_alike(fused, spelt, tolerance=0)


@pytest.mark.parametrize("wanted", patterns(4))
def test_attention_with_a_learnt_bias(wanted):
    fused = tally_step(
        lambda *inputs: aten._scaled_dot_product_efficient_attention(*inputs, True)[0],
        *attention_inputs(wanted, "meta"),
    )
    assert_alike(fused, tally_step(spelt_attention, *attention_inputs(wanted)))


def test_overrideable_attention():
    inputs = attention_inputs([True, False, True])
    forward = tally_call(aten._scaled_dot_product_fused_attention_overrideable.default, *inputs)
    unread = (None, [True] * 4, None, None, None, None, QUERIES, KEYS, 0.0, False, None, None)
    op = aten._scaled_dot_product_fused_attention_overrideable_backward.default
    assert_alike((forward, tally_call(op, None, *inputs, *unread)), tally_step(spelt_attention, *inputs))


def test_a_backward_kernel_outside_autograd_counts_every_gradient():
    inputs = attention_inputs([False] * 3)
    output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*inputs)
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward
    assert (
        tally(op, output, *inputs, output, logsumexp, 0.0, False).macs
        == 2 * tally(spelt_attention, *inputs).macs
    )


def test_sequences_end_to_end_count_as_padded():
    tokens, starts = torch.empty(5 + 3, HEADS, SIZE), torch.tensor([0, 5, 8])
    op = aten._flash_attention_forward.default
    packed = tally_call(op, tokens, tokens, tokens, starts, starts, 5, 5, 0.0, False, False)
    assert packed.macs == tally(spelt_attention, *[torch.randn(2, HEADS, 5, SIZE)] * 3).macs


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_encoder_fast_path(activation):
    layer = nn.TransformerEncoderLayer(16, 2, 40, activation=activation, batch_first=True).eval()
    source = torch.randn(3, 11, 16)
    fused = tally(layer, source)
    with unfused():
        spelt = tally(layer, source)
    assert "_transformer_encoder_layer_fwd" in fused.names
    assert_alike([fused], [spelt], tolerance=0.1)


def test_multi_head_fast_path():
    attention, source = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(3, 11, 16)
    fused = tally(attention, source, source, source, need_weights=False)
    with unfused():
        spelt = tally(attention, source, source, source, need_weights=False)
    assert "_native_multi_head_attention" in fused.names
    assert_alike([fused], [spelt], tolerance=0.15)


def freeze_at_random(tensors, generator):
    share = generator.choice([0.1, 0.5, 1])
    for tensor in tensors:
        tensor.grad = None
        tensor.requires_grad_(generator.random() < share)
    generator.choice(tensors).requires_grad_()


@pytest.mark.parametrize(("batch_first", "bias"), patterns(2))
def test_onednn_lstm(batch_first, bias):
    lstm = nn.LSTM(6, 8, 2, bias, batch_first, bidirectional=True)
    source = torch.randn((3, 5, 6) if batch_first else (5, 3, 6))
    state = (torch.randn(4, 3, 8), torch.randn(4, 3, 8))
    generator = random.Random(0)
    for _ in range(15):
        freeze_at_random([source, *state, *lstm.parameters()], generator)
        fused = tally_step(lstm, source, state)
        with unfused():
            spelt = tally_step(lstm, source, state)
        assert "mkldnn_rnn_layer" in fused[0].names
        assert [phase.macs for phase in fused] == [phase.macs for phase in spelt]


def tally_cudnn(rnn, source, state, batch_sizes):
    mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(rnn.mode)
    hidden, cell = state if rnn.mode == "LSTM" else (state, None)
    weights = list(rnn.parameters())
    tensors = (source, weights, len(rnn.all_weights[0]), None, hidden, cell)
    sizes = (mode, rnn.hidden_size, rnn.proj_size, rnn.num_layers)
    settings = (*sizes, rnn.batch_first, 0.0, True, rnn.bidirectional, batch_sizes, None)
    return (
        tally_call(aten._cudnn_rnn.default, *tensors, *settings),
        tally_call(aten._cudnn_rnn_backward.default, *tensors, *[None] * 4, *settings, None, [True] * 4),
    )


RECURRENT = {
    "lstm": lambda **options: nn.LSTM(6, 8, 2, **options),
    "projected": lambda **options: nn.LSTM(6, 8, 2, proj_size=5, **options),
    "gru": lambda **options: nn.GRU(6, 8, 3, **options),
    "elman": lambda **options: nn.RNN(6, 8, 2, **options),
}


@pytest.mark.parametrize(("packed", "bidirectional"), patterns(2))
@pytest.mark.parametrize("name", RECURRENT)
def test_cudnn_rnn(name, packed, bidirectional):
    rnn = RECURRENT[name](bidirectional=bidirectional, batch_first=True, bias=packed)
    sweeps = len(rnn.all_weights)
    states = [torch.randn(sweeps, 3, rnn.proj_size or 8), torch.randn(sweeps, 3, 8)]
    state = tuple(states) if rnn.mode == "LSTM" else states[0]
    source, generator = torch.randn(3, 7, 6), random.Random(1)
    for _ in range(6):
        freeze_at_random([source, *states, *rnn.parameters()], generator)
        given = pack_padded_sequence(source, [7, 5, 2], batch_first=True) if packed else source
        fused = tally_cudnn(rnn, given.data if packed else given, state, given[1].tolist() if packed else [])
        with unfused():
            spelt = tally_step(rnn, given, state)
        assert [phase.macs for phase in fused] == [phase.macs for phase in spelt]
        assert fused[0].other_flops == spelt[0].other_flops


def test_fused_cells_do_the_gates_arithmetic():
    source, state = torch.randn(3, 6), torch.randn(3, 8)
    for cell, gates, op in (
        (nn.LSTMCell(6, 8), 4, aten._thnn_fused_lstm_cell.default),
        (nn.GRUCell(6, 8), 3, aten._thnn_fused_gru_cell.default),
    ):
        fused = tally_call(op, *[torch.randn(3, 8 * gates)] * 2, state, cell.bias_ih, cell.bias_hh)
        assert (fused.macs, fused.other_flops) == (0, tally(cell, source).other_flops)


def spelt_layer_norm(source, weight, bias):
    centred = source - source.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def spelt_softmax(source):
    powers = (source - source.detach().amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


SPELLINGS = {
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), spelt_layer_norm),
    "softmax": (lambda x, *_: x.softmax(-1), lambda x, *_: spelt_softmax(x)),
    "silu": (lambda x, *_: F.silu(x), lambda x, *_: x * x.sigmoid()),
    "gelu": (lambda x, *_: F.gelu(x), lambda x, *_: 0.5 * x * (1 + (x * 0.5**0.5).erf())),
    "mse": (lambda x, *_: F.mse_loss(x, x.detach()), lambda x, *_: (x - x.detach()).square().mean()),
    "dropout": (lambda x, *_: torch.native_dropout(x, 0.5, True), lambda x, *_: F.dropout(x)),
    "linear": (lambda x, w, b: F.linear(x, w.expand(512, -1), b), lambda x, w, b: x @ w.expand(512, -1) + b),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_flops_follow_the_spelling(name):
    inputs = [torch.randn(shape) for shape in ((4, 512), (512,), (512,))]
    assert_alike(*([tally(function, *inputs)] for function in SPELLINGS[name]), tolerance=0.01)


OPTIMIZERS = [
    (torch.optim.SGD, {}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (torch.optim.Adam, {}),
    (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (torch.optim.AdamW, {}),
    (torch.optim.Adagrad, {}),
]


@pytest.mark.parametrize("variant", ["foreach", "fused"])
@pytest.mark.parametrize(("optimizer_class", "options"), OPTIMIZERS)
def test_optimizer_variants(optimizer_class, options, variant):
    def step(**choice):
        parameters = [torch.randn(size, requires_grad=True) for size in (3000, 500)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer = optimizer_class(parameters, **options, **choice)
        optimizer.step()
        return tally(optimizer.step)

    # torch's `foreach` Adagrad really multiplies each gradient once more.
    extra = 3500 if (optimizer_class, variant) == (torch.optim.Adagrad, "foreach") else 0
    expected = step(foreach=False).other_flops + extra
    assert step(**{variant: True}).other_flops == pytest.approx(expected, abs=4)
