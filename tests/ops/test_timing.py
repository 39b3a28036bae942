"""The time model against closed forms, and against the orderings that real kernels show."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchtailor as tt
from torchtailor.hardware.catalogue import CATALOGUE
from torchtailor.ops.timing import OpTime, overlapped

HALF = {"device": "meta", "dtype": torch.float16}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def profile(function, *args, device="h100", **options):
    module = function if isinstance(function, nn.Module) else Function(function)
    return tt.estimate(module, args, device=device, **options)


def seconds(function, *args, **options):
    return profile(function, *args, **options).seconds.total


def bound(function, *args, **options):
    return max(profile(function, *args, **options).ops, key=lambda op: op.seconds).bound


def product(rows, depth, columns, dtype=torch.float16, **options):
    return seconds(
        functional.linear, empty(rows, depth, dtype=dtype), empty(columns, depth, dtype=dtype), **options
    )


@pytest.mark.parametrize(("device", "measured"), [("a100", 271e12), ("h100", 795e12), ("b200", 1745e12)])
def test_a_large_product_runs_near_the_best_published_rate(device, measured):
    assert 2 * 16384**3 / product(16384, 16384, 16384, device=device) == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize("device", CATALOGUE)
def test_large_ops_approach_the_datasheet_but_never_beat_it(device):
    gpu, x = CATALOGUE[device], empty(2**28)
    assert 0.7 < 3 * 2**29 / gpu.bandwidth / seconds(torch.add, x, x.clone(), device=device) < 1
    assert 0.4 < 2 * 8192**3 / gpu.peak(torch.float16) / product(8192, 8192, 8192, device=device) < 1


def test_bounds():
    assert bound(torch.mm, empty(8192, 8192), empty(8192, 8192)) == "compute"
    assert bound(torch.mm, empty(1, 8192), empty(8192, 32768)) == "bandwidth"
    assert bound(torch.relu, empty(2**28)) == "bandwidth"
    assert bound(torch.relu, empty(16)) == "launch"


def test_a_users_figures_set_the_time():
    slow = tt.Device("slow", flops={torch.float16: 98.9e12}, bandwidth=335e9)
    assert product(8192, 8192, 8192, device=slow) == pytest.approx(10 * product(8192, 8192, 8192), rel=0.03)
    x = empty(2**28)
    assert seconds(torch.relu, x, device=slow) == pytest.approx(10 * seconds(torch.relu, x), rel=0.03)


def test_an_odd_vocabulary_is_slow():
    assert product(8192, 768, 50257) > 3 * product(8192, 768, 50304)


@pytest.fixture
def swap_tf32_defaults():
    def allow(matmul):
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, not matmul

    yield lambda: allow(matmul=True)
    allow(matmul=False)


def test_tf32_follows_torchs_flags(swap_tf32_defaults):
    convolution, images = nn.Conv2d(256, 256, 3, device="meta"), empty(64, 256, 56, 56, dtype=torch.float32)
    exact, default = product(8192, 8192, 8192, torch.float32), seconds(convolution, images)
    on_t4 = product(4096, 4096, 4096, torch.float32, device="t4")
    swap_tf32_defaults()
    assert product(8192, 8192, 8192, torch.float32) < exact / 5
    assert seconds(convolution, images) > 2 * default
    assert product(4096, 4096, 4096, torch.float32, device="t4") == on_t4
    square = profile(torch.mm, *[empty(8192, 8192, dtype=torch.float32)] * 2)
    assert square.peak_flops == pytest.approx(494.5e12)


def test_channels_last_saves_the_layout_changes():
    convolution, images = nn.Conv2d(64, 64, 3, padding=1, **HALF), empty(256, 64, 56, 56)
    last = images.contiguous(memory_format=torch.channels_last)
    assert seconds(convolution, last) < 0.7 * seconds(convolution, images)


def test_depthwise_convolutions_get_no_tensor_cores():
    depthwise = profile(nn.Conv2d(256, 256, 7, padding=3, groups=256, **HALF), empty(128, 256, 56, 56))
    assert 1e12 < depthwise.flops.total / depthwise.seconds.total < 20e12


@pytest.mark.parametrize("device", ["h100", "a100", "cpu"])
def test_causal_attention_saves_time_but_not_macs(device):
    inputs = [empty(1, 32, 8192, 128) for _ in range(3)]
    dense = profile(functional.scaled_dot_product_attention, *inputs, device=device)
    causal = profile(
        lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True), *inputs, device=device
    )
    assert causal.macs == dense.macs
    assert 0.5 < causal.seconds.total / dense.seconds.total < 0.6


def test_the_encoders_fast_path_takes_as_long_as_on_a_real_h200():
    layer = nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, norm_first=True, **HALF)
    fused = profile(layer, empty(16, 1024, 2048), device="h200")
    assert "aten._transformer_encoder_layer_fwd" in {op.name for op in fused.ops}
    assert fused.seconds.total == pytest.approx(2.67e-3, rel=0.1)


def test_only_the_bytes_that_are_touched_count():
    table, ids = empty(10**6, 1024), torch.zeros(16, dtype=torch.int64)
    whole = seconds(torch.clone, table)
    assert seconds(functional.embedding, ids, table) < whole / 20
    assert seconds(lambda x: x.index_add_(0, ids, x[:16].clone()), table) < whole / 20
    assert seconds(lambda x: x.t()[5:], table) < whole / 20
    assert seconds(torch.zeros_like, table) == pytest.approx(whole / 2, rel=0.1)


def test_the_order_of_access_matters():
    x = empty(16384, 16384)
    in_order, broadcast, across = (seconds(torch.add, x, other) for other in (x.clone(), x[0], x.t()))
    assert in_order < broadcast < across


@pytest.mark.parametrize("device", ["h100", "cpu"])
def test_pieces_never_take_less_than_the_whole(device):
    times = [pieces * product(8192 // pieces, 4096, 1024, device=device) for pieces in (1, 4, 32, 256, 8192)]
    assert times == sorted(times)


def test_long_kernels_hide_the_launch_of_short_ones():
    short, long = (
        OpTime(10.0, "launch", waiting=8.0, busy_bound="bandwidth"),
        OpTime(1e3, "compute", slack=990.0),
    )
    assert sum(time.seconds for time in overlapped([short] * 50)) == pytest.approx(500)
    hidden = overlapped([long, *[short] * 10])
    assert sum(time.seconds for time in hidden) == pytest.approx(1020)
    assert {time.bound for time in hidden[1:]} == {"bandwidth"}


@pytest.mark.parametrize("device", ["h100", "cpu"])
def test_times_add_up(device):
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True, device="meta")
    step = profile(
        layer, empty(8, 128, 256, dtype=torch.float32), device=device, train=True, optimizer="adamw"
    )
    for phase in ("forward", "backward", "optimizer"):
        by_op = sum(op.seconds for op in step.ops if op.phase == phase)
        assert getattr(step.seconds, phase) == pytest.approx(by_op) and by_op > 0
    assert step.modules["linear1"].seconds.backward > step.modules["linear1"].seconds.forward


@pytest.mark.parametrize("device", ["h100", "cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:0].softmax(-1).sum(0),
        lambda x: x[:, :0] @ x[:0],
        lambda x: torch._foreach_norm(torch._foreach_pow(2.0, [x, x[0]])),
        lambda x: x[0, 0].softmax(0).cumsum(0).sort(0)[0].amax(0),
        lambda x: functional.layer_norm(x[:0], (8,)),
        lambda x: functional.conv1d(x[None][:0], x[..., None]),
        lambda x: functional.conv_transpose3d(x.view(1, 8, 2, 2, 2), x.view(8, 8, 1, 1, 1), stride=2),
        lambda x: functional.scaled_dot_product_attention(x[None, None, :0], x[None, None], x[None, None]),
        lambda x: torch.cat([x[:0], x]).roll(1).flip(0)[x[:0, 0].long()],
        lambda x: torch.fft.rfft(x).abs().expand(3, 8, 5).amax(),
    ],
)
def test_degenerate_shapes_have_a_time(function, device):
    x = empty(8, 8, dtype=torch.float32).requires_grad_()
    assert 0 < seconds(function, x, device=device, train=True) < 1e-2
