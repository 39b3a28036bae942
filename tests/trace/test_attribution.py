"""Which module pays for an op."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.models import Custom, mlp


def macs(profile, name):
    cost = profile.modules[name].macs
    return cost.forward, cost.backward


def test_sibling_branches_and_the_parents_own_ops():
    def forward(self, x):
        return self.left(x) @ self.right(x).mT

    model = Custom(forward, left=nn.Linear(6, 4), right=nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)))
    profile = tt.estimate(model, torch.randn(2, 6), train=True)
    assert macs(profile, "left") == (48, 48)
    assert macs(profile, "right.0") == (96, 96)
    assert macs(profile, "right.1") == (64, 128)
    assert macs(profile, "right") == (160, 224)
    assert macs(profile, "") == (48 + 160 + 16, 48 + 224 + 32)
    assert list(profile.modules) == [name for name, _ in model.named_modules()]
    assert profile.modules["right.0"].output_shapes == ((2, 8),)


def test_a_list_that_is_never_called_holds_its_children():
    model = Custom(lambda self, x: [layer(x) for layer in self.layers], layers=nn.ModuleList([mlp(), mlp()]))
    profile = tt.estimate(model, torch.randn(1, 64))
    assert (profile.modules["layers"].calls, profile.modules["layers"].macs) == (0, profile.macs)


def test_a_shared_module_counts_under_each_caller():
    shared = nn.Linear(6, 6, bias=False)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared))
    profile = tt.estimate(model, torch.randn(1, 6))
    assert [macs(profile, name)[0] for name in ("0", "1", "0.0", "")] == [36, 72, 108, 108]
    assert (profile.modules["0.0"].calls, profile.modules["1"].params, profile.params) == (3, 36, 36)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_work_of_the_module_that_does_it(reentrant):
    def block(self, x):
        return checkpoint(lambda y: self.out((y @ y.mT).relu()).tanh(), x, use_reentrant=reentrant)

    model = nn.Sequential(nn.Linear(3, 6), Custom(block, out=nn.Linear(5, 2)))
    profile = tt.estimate(model, torch.randn(5, 3), train=True)
    assert macs(profile, "1.out") == (50, 150)
    assert macs(profile, "1") == (200, 600)
    assert macs(profile, "0") == (90, 90)
    assert profile.modules["1.out"].calls == 1
    assert profile.modules["1"].saved == 5 * 6 * 4


def test_adding_to_a_gradient_belongs_to_its_weight():
    profile = tt.estimate(mlp(), torch.randn(1, 64), train=True, accumulate=2)
    assert [op.module for op in profile.ops if op.name == "aten.add_"] == ["2", "2", "0", "0"]


def test_phases_come_in_order_and_add_up():
    profile = tt.estimate(mlp(), torch.randn(1, 64), train=True, optimizer="sgd")
    phases = [op.phase for op in profile.ops]
    assert phases == sorted(phases, key=["forward", "backward", "optimizer"].index)
    for phase in ("forward", "backward", "optimizer"):
        assert sum(op.flops for op in profile.ops if op.phase == phase) == getattr(profile.flops, phase) > 0
