"""The ops that a step runs for a GPU, on a machine that need not have one."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from torchtailor._torch.cuda import torch_is_at_least

HALF, BF16, FULL = torch.float16, torch.bfloat16, torch.float32


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        self.seen.append(getattr(output := self.function(*args, *self.layers), "dtype", None))
        return output

    seen = []  # noqa: RUF012 (on the class, since an estimate puts an instance's state back)


def blank(*shape, dtype=FULL, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def names(model, args, device="h100", **step):
    return [op.name.removeprefix("aten.") for op in tt.estimate(model, args, device=device, **step).ops]


def result_dtype(function, args, *layers, **step):
    tt.estimate(Calls(function, *layers), args, device="h100", **step)
    return Calls.seen[-1]


def attention_kernel(device, dtype=BF16, size=64, groups=8, keys=32, mask=None, **options):
    query, key = blank(2, 8, 32, size, dtype=dtype, grad=True), blank(2, groups, keys, size, dtype=dtype)
    model = Calls(lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m, enable_gqa=True, **options))
    profile = tt.estimate(model, (query, key, mask), train=True, device=device)
    assert profile.macs.forward // (2 * 8 * 32 * keys * 2) in (size, -(-size // 8) * 8)
    fused = [op.name for op in profile.ops if "scaled_dot_product" in op.name]
    return fused[0].split("_")[4] if fused else "math"


@pytest.mark.parametrize(
    ("device", "case", "kernel"),
    [
        ("a100", {}, "flash"),
        ("a100", {"groups": 2, "is_causal": True}, "flash"),
        ("a100", {"size": 20}, "flash"),
        ("a100", {"dtype": FULL}, "efficient"),
        ("a100", {"dtype": FULL, "groups": 2}, "efficient" if torch_is_at_least(2, 14) else "math"),
        ("a100", {"dtype": torch.float64}, "math"),
        ("a100", {"mask": blank(32, 32, dtype=torch.bool)}, "efficient"),
        ("a100", {"keys": 48, "is_causal": True}, "efficient"),
        ("a100", {"size": 320}, "efficient"),
        ("rtx4090", {"size": 224}, "efficient"),
        ("h100", {}, "cudnn"),
        ("h100", {"mask": blank(2, 1, 32, 32, dtype=torch.bool)}, "cudnn"),
        ("h100", {"mask": blank(2, 8, 32, 32, dtype=BF16, grad=True)}, "efficient"),
        ("h100", {"keys": 1}, "flash"),
        ("t4", {"dtype": HALF}, "efficient"),
        ("t4", {}, "math"),
    ],
)
def test_the_attention_kernel(device, case, kernel):
    assert attention_kernel(device, **case) == kernel


def test_the_users_choice_of_attention_kernel():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):
        assert attention_kernel("h100") == "efficient"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert attention_kernel("a100") == "cudnn"
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert attention_kernel("a100") == "math"
    with (
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        pytest.raises(tt.TailorError, match="none of the attention"),
    ):
        attention_kernel("a100", dtype=FULL)


def test_padding_a_head_for_the_flash_kernel_adds_no_macs():
    model, query = (
        Calls(lambda q: F.scaled_dot_product_attention(q, q, q, scale=1.0)),
        blank(2, 4, 32, 20, dtype=HALF, grad=True),
    )
    on_gpu, on_cpu = (tt.estimate(model, query, train=True, device=device) for device in ("a100", "cpu"))
    assert (2, 4, 32, 24) in [shape for op in on_gpu.ops for shape in op.output_shapes]
    assert on_gpu.macs == on_cpu.macs


class SpeltOutLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        query, key, value = (
            self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.dropout((query @ key.mT / 8).softmax(-1), 0.1) @ value
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + F.dropout(self.mlp(self.norms[1](x)), 0.1)


@pytest.mark.parametrize(("s", "b", "h", "a"), [(2048, 4, 6144, 64), (512, 2, 1024, 16)])
def test_a_layer_saves_what_korthikanti_et_al_derived(s, b, h, a):
    with torch.device("meta"):
        layer = SpeltOutLayer(h, a).half()
    saved = tt.estimate(layer, blank(b, s, h, dtype=HALF, grad=True), train=True, device="a100").memory.saved
    assert saved == pytest.approx(s * b * h * (34 + 5 * a * s / h), rel=0.005)


@pytest.mark.parametrize(
    ("layer", "shape", "op"),
    [
        (nn.BatchNorm2d(8), (4, 8, 6, 6), "cudnn_batch_norm_backward"),
        (nn.BatchNorm1d(8), (4, 8), "native_batch_norm_backward"),
        (nn.BatchNorm2d(1), (4, 1, 6, 6), "cudnn_batch_norm_backward"),
        (nn.RMSNorm(8), (4, 8), "_fused_rms_norm_backward"),
        (nn.RMSNorm(8, elementwise_affine=False), (4, 8), "_fused_rms_norm_backward"),
        (nn.LSTM(8, 6, 2, bidirectional=True, batch_first=True), (4, 5, 8), "_cudnn_rnn_backward"),
        (nn.LSTM(8, 6, proj_size=3, bias=False), (5, 4, 8), "_cudnn_rnn_backward"),
        (nn.GRU(8, 6), (5, 8), "_cudnn_rnn_backward"),
        (nn.RNN(8, 6, nonlinearity="relu"), (5, 4, 8), "_cudnn_rnn_backward"),
        (nn.LSTMCell(8, 6), (4, 8), "_thnn_fused_lstm_cell_backward_impl"),
        (nn.GRUCell(8, 6), (4, 8), "_thnn_fused_gru_cell_backward"),
    ],
)
@pytest.mark.parametrize("autocast", [None, HALF])
def test_layers_run_cudas_kernels_and_the_same_macs(layer, shape, op, autocast):
    data = torch.randn(shape, requires_grad=True)
    profile = tt.estimate(layer, data, train=True, autocast=autocast, device="h100")
    assert f"aten.{op}" in [op.name for op in profile.ops]
    assert profile.macs == tt.estimate(layer, data, train=True).macs
    assert not profile.uncounted


def test_a_packed_batch_counts_only_its_tokens():
    def run(x, layer):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 1]))[0].data

    profile = tt.estimate(Calls(run, nn.GRU(8, 6)), blank(5, 3, 8), train=True, device="h100")
    assert profile.macs.forward == 9 * 3 * 6 * (8 + 6)


def test_convolutions_keep_channels_last():
    def run(x, convolution, norm):
        assert norm(convolution(x)).is_contiguous(memory_format=torch.channels_last)
        return x

    data = blank(2, 8, 6, 6).to(memory_format=torch.channels_last)
    assert "clone" not in names(Calls(run, nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), data)


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: x @ x, FULL, BF16),
        (lambda x: x @ x, torch.float64, torch.float64),
        (lambda x: x.softmax(-1), BF16, FULL),
        (lambda x: x.sum(0, dtype=HALF), BF16, HALF),
        (lambda x: x.norm(), BF16, FULL),
        (lambda x: x.pow(2), BF16, FULL),
        (lambda x: F.layer_norm(x, (4,)), BF16, FULL),
        (lambda x: F.cross_entropy(x, torch.zeros(4).long()), BF16, FULL),
        (lambda x: torch.addcmul(x, x.float(), x), BF16, FULL),
        (lambda x: x.trace(), BF16, BF16),
    ],
)
def test_autocast_follows_cudas_lists(function, given, expected):
    assert result_dtype(function, blank(4, 4, dtype=given), autocast=BF16) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [lambda x: "cuda", lambda x: x.device.type])
def test_autocast_inside_a_model(name):
    def region(**options):
        def run(x):
            with torch.autocast(name(x), **options):
                assert torch.is_autocast_enabled() == options.get("enabled", True)
                return x @ x

        return run

    assert result_dtype(region(), blank(4, 4)) == HALF
    assert result_dtype(region(dtype=BF16), blank(4, 4)) == BF16
    assert result_dtype(region(enabled=False), blank(4, 4), autocast=HALF) == FULL


def test_autocast_casts_a_weight_once_and_holds_the_copy():
    layer = nn.Linear(1024, 1024, bias=False, device="meta")
    profile = tt.estimate(nn.Sequential(layer, layer, layer), blank(1, 1024), autocast=HALF, device="h100")
    assert [op.input_shapes for op in profile.ops if op.name == "aten._to_copy"].count(((1024, 1024),)) == 1
    assert profile.ops[-1].live >= 6 * 2**20 + 32 * 2**20


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_runs_as_forward_did(reentrant):
    def block(x, layer):
        return F.dropout(layer(x.cuda())).softmax(-1)

    model = Calls(lambda x, layer: checkpoint(block, x, layer, use_reentrant=reentrant), nn.Linear(8, 8))
    profile = tt.estimate(model, blank(4, 8, grad=True), train=True, autocast=HALF, device="h100")
    assert [op.dtype for op in profile.ops if op.name == "aten.native_dropout"] == ["float16"] * 2


def test_inference_mode_inside_a_model():
    attend = torch.inference_mode()(lambda x: F.scaled_dot_product_attention(x, x, x))
    assert "_scaled_dot_product_cudnn_attention" in names(Calls(attend), blank(1, 2, 8, 16), autocast=HALF)


def within_device_contexts(x):
    with torch.cuda.device(x.device), torch.device("cuda"):
        torch.cuda.synchronize()
        return x + torch.ones(4)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.cuda(1, non_blocking=True),
        lambda x: x.to("cuda:0", HALF),
        lambda x: x.to(0),
        lambda x: x.to(device=torch.device("cuda", torch.cuda.current_device())),
        lambda x: x.type("torch.cuda.FloatTensor"),
        lambda x: x.cpu().pin_memory().to(torch.device("cuda")),
        lambda x: x + torch.ones(4, device="cuda"),
        lambda x: x * torch.tensor(2.0, device="cuda"),
        lambda x: x + nn.Linear(4, 4).cuda().bias,
        within_device_contexts,
    ],
)
def test_models_may_ask_for_cuda(move):
    model = Calls(lambda x, layer: layer(move(x).float()), nn.Linear(4, 3))
    assert tt.estimate(model, blank(2, 4), train=True, device="h100").macs.forward == 24


def test_the_encoder_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(64, 4, batch_first=True)
    assert names(layer, blank(2, 16, 64)) == ["_transformer_encoder_layer_fwd"]


@pytest.mark.parametrize(
    ("options", "op", "counters"),
    [
        ({}, "_foreach_addcdiv_", 0),
        ({"foreach": False}, "addcdiv_", 0),
        ({"capturable": True}, "_foreach_addcdiv_", 512),
        ({"fused": True}, "_fused_adam_", 512),
    ],
)
def test_optimizers(options, op, counters):
    model, step = nn.Linear(512, 512, bias=False), {"optimizer": lambda p: torch.optim.Adam(p, **options)}
    profile = tt.estimate(model, blank(2, 512), train=True, device="h100", **step)
    assert f"aten.{op}" in [op.name for op in profile.ops]
    assert profile.memory.optimizer == 2 * 2**20 + counters


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "AdamW",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "ASGD",
        "Adafactor",
        "Muon",
    ],
)
def test_every_optimizer_keeps_the_state_that_it_does_on_a_cpu(name):
    model, step = nn.Linear(512, 512, bias=False), {"train": True, "optimizer": name}
    on_gpu, on_cpu = (tt.estimate(model, blank(2, 512), device=device, **step) for device in ("h100", "cpu"))
    assert on_gpu.memory.optimizer == pytest.approx(on_cpu.memory.optimizer, abs=3 * 512)
    assert not on_gpu.uncounted


def cpu_behaviour():
    data = torch.ones(4, 4, requires_grad=True)
    with torch.autocast("cpu", BF16):
        dtypes = (
            (data @ data).softmax(-1).dtype,
            (data @ data).trace().dtype,
            torch.is_autocast_enabled("cuda"),
        )
    return dtypes, F.dropout(data).grad_fn.name(), torch.device("cuda").type


def test_nothing_leaks_to_another_thread_or_outlives_a_failure():
    expected, patchable = cpu_behaviour(), (torch.set_autocast_enabled, torch.cuda.current_device)

    def fail(x):
        thread = threading.Thread(target=lambda: Calls.seen.append(cpu_behaviour()))
        thread.start()
        thread.join()
        torch.autocast("cuda", BF16).__enter__()
        torch.autocast_decrement_nesting()
        raise ValueError("stop")

    with pytest.raises(tt.TailorError, match="stop"):
        tt.estimate(Calls(fail), blank(4), autocast=HALF, device="h100")
    assert Calls.seen[-1] == cpu_behaviour() == expected
    assert (torch.set_autocast_enabled, torch.cuda.current_device) == patchable
    assert (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")) == (BF16, HALF)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
