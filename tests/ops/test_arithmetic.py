"""The table covers what it should and no more, and its rules agree with closed forms."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.counting import tally, tally_call, tally_step
from torchtailor._torch.schema import is_composite, is_dispatched
from torchtailor._torch.selfcheck import NEWEST
from torchtailor.ops.flex import flex_ops
from torchtailor.ops.registry import RULES, rule_of

aten = torch.ops.aten
LIBRARIES = (
    "bitsandbytes",
    "torch.distributed.fsdp",
    "torch.nn.attention.varlen",
    "torch.nn.modules.linear_cross_entropy",
    "torchvision",
    "transformers.integrations.moe",
)


def lookup(name):
    library, packet = name.split(".")[:2]
    return getattr(getattr(torch.ops, library), packet, None)


def aten_ops():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def test_all_of_core_aten_has_a_rule():
    core = [op for op in aten_ops() if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [op for op in core if rule_of(op).family is None] == []


def test_every_foreach_op_has_a_rule():
    assert [op for op in aten_ops() if "_foreach_" in str(op) and rule_of(op).family is None] == []


@pytest.mark.skipif(torch.__version__ < NEWEST, reason="some ops exist only in the newest torch")
def test_every_named_op_exists():
    for module in LIBRARIES:
        pytest.importorskip(module)
    flex_ops()  # defined on first use
    assert [name for name in RULES.by_name if lookup(name) is None] == []


def plausible(argument):
    """A value of the argument's type. Tensors are four-dimensional."""
    kind = str(argument.type)
    if "Tensor" in kind:
        return [torch.empty(2, 2, 2, 2)] * 16 if "List" in kind else torch.empty(2, 2, 2, 2)
    if kind == "List[bool]":
        return [True] * (argument.N or 4)
    return [0, 1, 2, 3] if "List" in kind else {"weight_stride0": 4}.get(argument.name, 2)


def test_rules_read_only_arguments_that_their_ops_have():
    """Many ops run only on a GPU, where a misspelt name would be found first."""
    misread = []
    for name in (name for name, rule in RULES.by_name.items() if rule.family):
        packet = lookup(name)
        for op in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            if is_dispatched(op) and not is_composite(op):
                try:
                    tally_call(op, *map(plausible, op._schema.arguments), result=torch.empty(2, 2, 2, 2))
                except KeyError as error:
                    misread.append((str(op), error))
                except AttributeError:
                    assert "__torch__" in str(op._schema), "only a packed weight has no stand-in"
    assert misread == []


def test_nothing_is_guessed_about_unknown_ops():
    with torch.library._scoped_library("arithmetic_test", "DEF") as library:
        library.define("add(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
        assert rule_of(torch.ops.arithmetic_test.add.default).family is None
    assert rule_of(aten._sparse_sparse_matmul.default).family is None


@pytest.mark.parametrize(
    ("op", "family"),
    [
        (aten.view.default, "view"),
        (aten.transpose_.default, "view"),
        (aten.split.Tensor, "view"),
        (aten.empty.memory_format, "view"),
        (aten.permute_copy.default, "copy"),
        (aten.clone.default, "copy"),
        (aten._foreach_zero_.default, "fill"),
        (aten.sin_.default, "pointwise"),
        (aten.addmm_.default, "matmul"),
        (aten.mm.out, "matmul"),
        (aten._foreach_norm.Scalar, "reduction"),
        (torch.ops.profiler._record_function_enter_new.default, "view"),
        (torch.ops.c10d.allreduce_.default, "copy"),
    ],
    ids=str,
)
def test_families(op, family):
    assert rule_of(op).family == family


def test_forms_of_an_op_cost_the_same():
    x, y = torch.randn(3, 5), torch.randn(5)
    forms = [
        lambda: torch.add(x, y, alpha=2),
        lambda: x.add_(y, alpha=2),
        lambda: torch.add(x, y, alpha=2, out=x),
        lambda: torch._foreach_add([x[:1], x[1:]], [y, y], alpha=2),
        lambda: torch._foreach_add_([x[:1], x[1:]], [y, y], alpha=2),
    ]
    assert [tally(form).other_flops for form in forms] == [30] * len(forms)


def ones(*shapes, dtype=None):
    return [torch.ones(shape, dtype=dtype) for shape in shapes]


PRODUCTS = {
    "mm": (torch.mm, ones((3, 5), (5, 7))),
    "mv": (torch.mv, ones((3, 5), (5,))),
    "dot": (torch.dot, ones((5,), (5,))),
    "bmm": (torch.bmm, ones((2, 3, 5), (2, 5, 7))),
    "empty": (torch.mm, ones((3, 0), (0, 7))),
    "int": (torch._int_mm, ones((3, 8), (8, 16), dtype=torch.int8)),
    "addmm": (torch.addmm, [torch.zeros(7), *ones((3, 5), (5, 7))]),
    "addmv": (torch.addmv, [torch.zeros(3), *ones((3, 5), (5,))]),
    "addr": (torch.addr, [torch.zeros(3, 5), *ones((3,), (5,))]),
    "addbmm": (torch.addbmm, [torch.zeros(7), *ones((2, 3, 5), (2, 5, 7))]),
    "baddbmm": (torch.baddbmm, [torch.zeros(7), *ones((2, 3, 5), (2, 5, 7))]),
    "activated": (torch._addmm_activation, [torch.zeros(7), *ones((3, 5), (5, 7))]),
    "int8 weights": (
        torch._weight_int8pack_mm,
        [*ones((3, 16)), *ones((4, 16), dtype=torch.int8), *ones((4,))],
    ),
    "tbc": (torch.conv_tbc, [*ones((9, 2, 3), (4, 3, 5)), torch.zeros(5)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_ones_adds_up_to_its_macs(name):
    function, inputs = PRODUCTS[name]
    assert tally(function, *inputs).macs == function(*inputs).sum()


@pytest.mark.parametrize(
    ("left", "right", "offsets"),
    [
        ((24, 8), (3, 8, 16), [4, 16, 24]),
        ((3, 4, 8), (8, 24), [4, 16, 24]),
        ((4, 24), (24, 16), [4, 16, 24]),
        ((3, 4, 8), (3, 8, 16), None),
    ],
)
def test_grouped_products_of_ones(left, right, offsets):
    inputs = [*ones(left, right), offsets and torch.tensor(offsets, dtype=torch.int32)]
    assert tally(torch._grouped_mm, *inputs).macs == torch._grouped_mm(*inputs).sum()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("multiply", [torch.mm, torch.sparse.mm])
def test_sparse_products_count_stored_elements(layout, multiply):
    inputs = torch.ones(5, 6).triu(2).to_sparse(layout=layout), torch.ones(6, 3)
    assert tally(multiply, *inputs).macs == multiply(*inputs).sum() == 30


def test_a_sparse_update_counts_stored_elements():
    assert tally(torch.ones(5, 5).add_, torch.eye(5).to_sparse(), alpha=0.1).other_flops == 2 * 5


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs a newer torch")
def test_linear_cross_entropy():
    source, weight = torch.randn(12, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=5)
    phases = tally_step(F.linear_cross_entropy, source, weight, torch.arange(12) % 9, options=options)
    assert sum(phase.macs for phase in phases) == 3 * 12 * 4 * 9


def test_scaled_products():
    for dtype, per_byte in ((torch.float8_e4m3fn, 1), (torch.float4_e2m1fn_x2, 2)):
        left, right = torch.empty(3, 16, dtype=dtype), torch.empty(16, 32, dtype=dtype)
        counted = tally_call(aten._scaled_mm.default, left, right, None, None, result=torch.empty(3, 32))
        assert counted.macs == 3 * 16 * per_byte * 32


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_of_ones(seed):
    choose = random.Random(seed)
    dims, groups = choose.randint(1, 3), choose.randint(1, 3)
    layer = getattr(nn, f"Conv{choose.choice(['', 'Transpose'])}{dims}d")(
        *(groups * choose.randint(1, 2) for _ in range(2)),
        kernel_size=[choose.randint(1, 3) for _ in range(dims)],
        stride=choose.randint(1, 2),
        dilation=choose.randint(1, 2),
        groups=groups,
        bias=False,
    )
    nn.init.ones_(layer.weight).requires_grad_(choose.random() < 0.5)
    source = torch.ones(2, layer.in_channels, *[6] * dims, requires_grad=choose.random() < 0.5)
    forward, backward = tally_step(layer, source)
    assert forward.macs == layer(source).sum()
    assert backward.macs == sum(leaf.grad.sum() for leaf in (source, layer.weight) if leaf.requires_grad)


def test_bilinear():
    left, right, weight = torch.randn(2, 3), torch.randn(2, 5), torch.randn(7, 3, 5)
    spelt = tally(lambda: (left @ weight.transpose(0, 1).flatten(1)).view(2, 7, 5) @ right[..., None])
    forward, backward = tally_step(F.bilinear, left, right, weight.requires_grad_())
    assert (forward.macs, backward.macs) == (spelt.macs, 2 * weight.numel())


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_euclidean_distances_do_not_depend_on_the_kernel(mode):
    left, right = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 5, 4, requires_grad=True)
    forward, backward = tally_step(torch.cdist, left, right, compute_mode=mode)
    assert (forward.macs, backward.macs) == (120, 240)


def test_deformable_convolution():
    deform_conv2d = pytest.importorskip("torchvision.ops").deform_conv2d
    source, weight = torch.randn(2, 4, 6, 6), torch.randn(6, 2, 3, 3, requires_grad=True)
    for wanted in (False, True):
        source.requires_grad_(wanted)
        deformed = tally_step(deform_conv2d, source, torch.zeros(2, 18, 4, 4), weight)
        plain = tally_step(F.conv2d, source, weight, groups=2)
        assert [phase.macs for phase in deformed] == [phase.macs for phase in plain]


QUANTISED = {
    "linear": (lambda: nn.Linear(6, 10), (2, 7, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), stride=2), (2, 4, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    "lstm": (lambda: nn.LSTM(6, 8, 2, bidirectional=True), (4, 2, 6)),
    "gru": (lambda: nn.GRU(6, 8, 3), (4, 2, 6)),
    "lstm cell": (lambda: nn.LSTMCell(6, 8), (2, 6)),
    "elman cell": (lambda: nn.RNNCell(6, 8), (2, 6)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", QUANTISED)
def test_quantising_keeps_the_macs(name):
    build, shape = QUANTISED[name]
    layer, source = build(), torch.randn(shape)
    layer.qconfig = torch.ao.quantization.default_dynamic_qconfig
    quantised = getattr(torch.ao.nn.quantized.dynamic, type(layer).__name__).from_float(layer)
    assert tally(quantised, source).macs == tally(layer, source).macs > 0


OTHER_FLOPS = {
    "view": (lambda x: x.flatten()[2:].unsqueeze(0), 0),
    "copy": (lambda x: torch.cat([x, x]).double(), 0),
    "broadcast": (lambda x: x[..., :1] * x[..., :1, :], 384),
    "sum": (lambda x: x.sum(1), 384),
    "pool": (lambda x: F.max_pool2d(x, 3, stride=1), 6 * 36 * 9),
    "uneven pool": (lambda x: F.avg_pool2d(x, (2, 4)), 384),
    "global pool": (lambda x: F.adaptive_max_pool2d(x, 1), 384),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), 0),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), 4 * 384 * 8),
    "sort": (lambda x: x.sort(), 384 * 3),
    "fft": (lambda x: torch.fft.fft2(x.to(torch.complex64)), 6 * 5 * 64 * 6),
    "real fft and back": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), 48 * 5 * 8 * 3),
    "inverse": (lambda x: torch.linalg.inv(x), 6 * 2 * 8**3),
    "batch norm in eval": (lambda x: F.batch_norm(x, *ones((3,), (3,), (3,), (3,))), 4 * 384),
}


@pytest.mark.parametrize("name", OTHER_FLOPS)
def test_other_flops(name):
    function, expected = OTHER_FLOPS[name]
    counted = tally(function, torch.randn(2, 3, 8, 8))
    assert (counted.macs, counted.other_flops) == (0, expected)
