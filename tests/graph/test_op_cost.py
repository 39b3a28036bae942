"""`op_cost`, against closed forms, autograd's hooks and the allocator."""

import functools
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchtailor as tt
from support.allocator import transient_peak
from support.models import Custom, mlp
from support.saved import really_saved


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def saved(cost):
    return cost.saved_inputs, cost.saved_intermediates, cost.saved_outputs


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (5,), (2, 3), (2, 3, 4)])
def test_linear(batch, bias, device):
    layer, x, rows = nn.Linear(6, 10, bias, device), leaf(*batch, 6, device=device), math.prod(batch)
    weights = 4 * (60 + 10 * bias)
    for cost in (tt.op_cost(layer, x), tt.op_cost(F.linear, (x, layer.weight), {"bias": layer.bias})):
        assert (cost.macs.forward, cost.macs.backward, cost.macs.total) == (60 * rows, 120 * rows, 180 * rows)
        assert cost.flops.forward == 120 * rows + 10 * rows * bias
        assert (cost.forward_memory.activation, cost.forward_memory.parameter) == (40 * rows, weights)
        assert cost.backward_memory.activation == 24 * rows
        assert cost.backward_memory.parameter == weights
        assert saved(cost) == (24 * rows, 0, 0)
        assert cost.seconds.total == cost.seconds.forward + cost.seconds.backward > 0
    assert x.grad is None and layer.weight.grad is None


def test_only_wanted_gradients_count():
    layer = nn.Linear(6, 10)
    cost = tt.op_cost(layer, torch.randn(5, 6))
    assert (cost.macs.backward, cost.backward_memory.activation) == (300, 0)
    cost = tt.op_cost(layer.requires_grad_(False), leaf(5, 6))
    assert (cost.macs.backward, cost.backward_memory.parameter, saved(cost)) == (300, 0, (0, 0, 0))
    cost = tt.op_cost(layer, torch.randn(5, 6))
    assert (cost.macs.forward, cost.flops.backward) == (300, 0)


@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        torch.sigmoid,
        torch.tanh,
        torch.exp,
        torch.sqrt,
        nn.Softmax(-1),
        nn.LogSoftmax(0),
        nn.ReLU(True),
    ],
)
def test_ops_that_save_their_output(function):
    assert saved(tt.op_cost(function, leaf(4, 8))) == (0, 0, 128)


@pytest.mark.parametrize("function", [F.gelu, F.silu, torch.sin, torch.log])
def test_ops_that_save_their_input(function):
    assert saved(tt.op_cost(function, leaf(4, 8))) == (128, 0, 0)


@pytest.mark.parametrize(
    "function", [lambda x: x.t(), lambda x: x.view(-1), lambda x: x.add_(1), torch.Tensor.size]
)
def test_views_and_writes_need_no_memory(function):
    assert tt.op_cost(function, leaf(4, 8)).forward_memory.activation == 0


@pytest.mark.parametrize(
    "module",
    [
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 16, 3),
        nn.MaxPool2d(2),
        nn.Dropout(),
        nn.LayerNorm(32),
        mlp(32, 128),
        Custom(lambda self, x: F.scaled_dot_product_attention(x, x, x)),
        Custom(lambda self, x: (x.sin() * x.cos()).topk(3)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_the_parts_add_up_to_a_real_forward(module):
    x = leaf(4, 8, 32, 32)
    cost = tt.op_cost(module, x)
    memory = cost.forward_memory
    assert sum(saved(cost)) == really_saved(module, (x,))
    held = memory.activation + memory.temporary + cost.saved_intermediates
    assert held == pytest.approx(transient_peak(lambda: module(x)), rel=0.01)
    assert memory.parameter == tt.parameter_size(module)
    assert memory.buffer == tt.activation_size(list(module.buffers()))


def test_autocast_saves_the_cast_copies():
    cost = tt.op_cost(nn.Linear(6, 10, bias=False), leaf(5, 6), autocast=torch.bfloat16)
    assert (cost.forward_memory.activation, saved(cost)) == (100, (0, 2 * (30 + 60), 0))
    assert cost.backward_memory.parameter == 240


def test_a_gpu_keeps_one_byte_of_dropout_mask():
    assert saved(tt.op_cost(nn.Dropout(), leaf(4, 8), device="h100")) == (0, 32, 0)


@pytest.mark.parametrize(
    "wrap",
    [lambda layer: lambda x: layer(x), lambda layer: layer.forward, lambda layer: functools.partial(layer)],
)
def test_a_function_that_holds_a_meta_module(wrap):
    layer, x = nn.Linear(6, 10, device="meta"), leaf(5, 6, device="meta")
    assert tt.op_cost(wrap(layer), x) == tt.op_cost(layer, x)


def test_equal_calls_are_memoised():
    assert tt.op_cost(nn.Linear(6, 11), leaf(5, 6)) is tt.op_cost(nn.Linear(6, 11), leaf(5, 6))
    assert tt.op_cost(F.gelu, leaf(7, device="meta")) is tt.op_cost(F.gelu, leaf(7, device="meta"))
    assert tt.op_cost(torch.mm, (leaf(2, 2), leaf(2, 2))) is tt.op_cost(torch.mm, (leaf(2, 2), leaf(2, 2)))


def test_the_memo_notices_every_change():
    layer, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Dropout()), leaf(1, 2, 12)
    costs = [tt.op_cost(layer, x)]
    for change in (
        lambda: setattr(layer[0], "stride", (2,)),
        layer.eval,
        lambda: layer.requires_grad_(False),
    ):
        change()
        costs.append(tt.op_cost(layer, x))
    assert len(set(costs)) == 4
    sizes = [tt.op_cost(lambda x, n=n: x.repeat(n, 1, 1), x).forward_memory.activation for n in (1, 2)]
    assert sizes == [96, 192]
    y = leaf(1, 2, 12)
    assert [tt.op_cost(torch.mul, pair).saved_inputs for pair in ((x, x), (x, y))] == [96, 192]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_memo_notices_values_that_matter(dtype):
    def select(x, keep):
        return x[keep > 0]

    masks = (torch.tensor(mask, dtype=dtype) for mask in ([1, 0, 0], [1, 1, 0]))
    assert [tt.op_cost(select, (leaf(3), mask)).forward_memory.activation for mask in masks] == [4, 8]


REPEATS = 1


class Repeat(nn.Module):
    more = 1

    def forward(self, x):
        return x.repeat(REPEATS * self.more)


def test_the_memo_notices_globals_and_class_attributes(monkeypatch):
    def size():
        return tt.op_cost(Repeat(), leaf(1)).forward_memory.activation

    assert size() == 4 and tt.op_cost(Repeat(), leaf(1)) is tt.op_cost(Repeat(), leaf(1))
    monkeypatch.setitem(globals(), "REPEATS", 2)
    assert size() == 8
    monkeypatch.setattr(Repeat, "more", 3)
    assert size() == 24


def test_the_memo_notices_listed_values():
    costs = [
        tt.op_cost(lambda x, n: x.repeat(int(n.tolist())), (leaf(1), torch.tensor(n))) for n in (2.0, 8.0)
    ]
    assert [cost.forward_memory.activation for cost in costs] == [8, 32]


def test_a_function_that_holds_a_meta_weight():
    weight, x = nn.Parameter(torch.empty(10, 6, device="meta")), leaf(5, 6, device="meta")
    expected = tt.op_cost(F.linear, (x, weight))
    assert tt.op_cost(lambda x: F.linear(x, weight), x) == expected
    assert tt.op_cost(functools.partial(F.linear, weight=weight), x) == expected


def test_the_memo_notices_a_new_rule():
    @torch.library.custom_op("tailor_cost_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    assert tt.op_cost(twice, torch.ones(3)).uncounted == ("tailor_cost_test.twice",)
    tt.register_op(twice, macs=lambda x: x.numel())
    assert tt.op_cost(twice, torch.ones(3)).macs.forward == 3


def test_the_memo_keeps_nothing_alive():
    layer, x = nn.Linear(3, 13), leaf(3)
    tt.op_cost(layer, x)
    references = weakref.ref(layer), weakref.ref(layer.weight), weakref.ref(x)
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_errors():
    with pytest.raises(tt.TailorError, match="function or a module"):
        tt.op_cost("linear", leaf(2))
    with pytest.raises(tt.TailorError, match=r"aten\.mm"):
        tt.op_cost(torch.mm, (leaf(2, 3), leaf(4, 5)))


def test_sizes():
    x = torch.empty(3, 4, dtype=torch.float16, device="meta")
    assert tt.activation_size({"a": [x, x, 5], "b": (torch.ones(2, dtype=torch.long), None)}) == 24 + 16
    layer = nn.Linear(16, 8)
    assert tt.parameter_size(nn.Sequential(layer, layer)) == 544
