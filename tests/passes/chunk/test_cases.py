"""Small programs with known answers."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchtailor as tt
from support.chunk_models import Function, checked_plan, mlp, regions_of, share_of


def spread(x):
    """A large intermediate: each element becomes 256."""
    return (x[..., None] * torch.linspace(-1, 1, 256)).tanh()


@torch.library.custom_op("chunk_tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()


centre.register_fake(torch.empty_like)

PROGRAMS = {
    "broadcast mask": lambda x, y: (spread(x) + spread(y[:1])).softmax(-1).square().sum(-1),
    "cat along another dimension": lambda x, y: torch.cat([spread(x), spread(y)], -1).sum(-1),
    "cat along each dimension": lambda x, y: torch.cat([spread(x), spread(y)], 0).sin().sum(-1),
    "sum over all": lambda x, y: spread(x).mean(),
    "sum along the cut": lambda x, y: (spread(x) * spread(y)).mean((0, 1)),
    "extremes": lambda x, y: (spread(x).amax((0, 1)), spread(y).amin()),
    "partial slices": lambda x, y: (spread(x)[1:, :, 3:] * spread(y)[:-1, :, :-3]).sum(-1),
    "keywords": lambda x, y: torch.add(input=spread(x), other=spread(y), alpha=2).sum(dim=-1),
    "in place": lambda x, y: spread(x).clone().mul_(3).add_(y[..., None]).relu_().sum(-1),
    "merge and split": lambda x, y: spread(x).reshape(-1, 16, 16).softmax(1).reshape(*x.shape, -1).amax(-1),
    "permute": lambda x, y: spread(x).permute(2, 1, 0).contiguous().cumsum(0).mean(0),
    "several outputs": lambda x, y: (lambda big: (big.sum(-1), big[..., 0], big.mean(0)))(spread(x)),
    "one factor twice": lambda x, y: (lambda row: (row @ row.mT).softmax(-1) @ row)(x.reshape(-1, 1)),
    "einsum": lambda x, y: torch.einsum("ia,jb->ijab", x, y).sin().sum((2, 3)),
    "norm": lambda x, y: F.layer_norm(spread(x), (256,)).abs().mean(-1),
    "unknown op": lambda x, y: spread(centre(spread(x).sum(-1) + y)).sum(-1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    model = Function(lambda _, x, y: PROGRAMS[name](x, y))
    assert regions_of(checked_plan(model, (torch.randn(13, 11), torch.randn(13, 11)), budget=0.4))


@pytest.mark.parametrize("length", [10, 13])
def test_a_last_piece_that_is_shorter(length):
    model = Function(lambda m, x: (m.up(x).softmax(-1) * 3).square().sum(-1), up=nn.Linear(2, 2048))
    (region,) = regions_of(checked_plan(model, (torch.randn(length, 2),), budget=0.45))
    assert region.size == length and length % region.step


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_with_ignored_targets(reduction):
    def forward(_, x, targets):
        return F.cross_entropy((x[..., None] * torch.zeros(7, 512)).sum(-1), targets, reduction=reduction)

    model, args = Function(forward), (torch.ones(10, 1), torch.tensor([0, 1, 2, 3, 4, 5, 6, 0, -100, -100]))
    expected = torch.tensor(math.log(7) if reduction == "mean" else [math.log(7)] * 8 + [0, 0])
    with torch.no_grad():
        torch.testing.assert_close(checked_plan(model, args, budget=0.45).apply(model)(*args), expected)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.rand(1, 199) > 0.2}])
def test_attention(options):
    def forward(_, x, **options):
        return F.scaled_dot_product_attention(x, x, x[..., :2], **options)  # no fused kernel takes this

    assert regions_of(checked_plan(Function(forward), (torch.randn(1, 1, 199, 4),), options, budget=0.2))


def test_convolutions_by_batch():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.Conv2d(32, 1, 3))
    assert regions_of(checked_plan(model, (torch.randn(16, 1, 32, 32),), budget=0.3))


def test_loops_nest_when_one_row_is_too_much():
    model = Function(lambda _, x: (x[:, :, None] * x[:, None, :]).softmax(-1).square().sum(-1))
    (region,) = regions_of(checked_plan(model, (torch.randn(48, 48),), budget=0.02))
    assert region.inner


def test_an_output_takes_over_the_memory_of_a_hidden_input_only():
    def forward(m, x, keep):
        hidden = centre(x)
        return m.mlp(hidden), (hidden if keep else None)

    model, x = Function(forward, mlp=mlp(64, 512)), torch.randn(512, 64)
    copy = x.clone()
    spare, seen = (checked_plan(model, (x, keep), budget="min") for keep in (False, True))
    assert seen.after.memory.peak - spare.after.memory.peak > 0.8 * x.nbytes
    assert torch.equal(x, copy)


def test_a_budget_that_holds_changes_nothing():
    plan = checked_plan(mlp(), (torch.randn(64, 8),), budget=1.1)
    assert not plan.rewrites and plan.after == plan.before
    assert "fits already" in str(plan)


def test_the_minimum_of_an_error_succeeds():
    model, args = mlp(), (torch.randn(300, 8),)
    with pytest.raises(tt.BudgetError, match=r"holds .* of parameters.*Try a budget") as raised:
        tt.chunk(model, args, budget=1000)
    assert (
        raised.value.minimum == tt.chunk(model, args, budget="min").terms.budget < share_of(0.1, model, args)
    )
    checked_plan(model, args, budget=raised.value.minimum)


def test_autocast():
    model, x = mlp().eval(), torch.randn(999, 8)
    budget = share_of(0.3, model, x, autocast=torch.bfloat16)
    assert tt.chunk(model, x, budget=budget, autocast=torch.bfloat16).verify(model, x).peak <= budget


def test_a_gpus_workspaces_do_not_hide_which_module_needs_the_memory():
    narrow = [nn.Linear(64, 64) for _ in range(20)]
    model, x = nn.Sequential(*narrow, mlp(64, 8192), *narrow).eval(), torch.empty(65536, 64, device="meta")
    plan = tt.chunk(model, x, budget=share_of(0.2, model, x, device="h100"), device="h100")
    assert [each.modules for each in plan.rewrites] == [("20",)]
