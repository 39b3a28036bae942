import pytest
import torch
from torch import nn

import torchtailor as tt
from torchtailor.errors import InputError
from torchtailor.ops import custom


@torch.library.custom_op("custom_test::mix", mutates_args=())
def mix(x: torch.Tensor, rounds: int = 3, *, wide: bool = False) -> torch.Tensor:
    return x * rounds


@torch.library.custom_op("custom_test::mix_backward", mutates_args=())
def mix_backward(gradient: torch.Tensor) -> torch.Tensor:
    return gradient * 3


mix.register_fake(lambda x, rounds=3, *, wide=False: torch.empty_like(x))
mix_backward.register_fake(torch.empty_like)
mix.register_autograd(lambda context, gradient: (mix_backward(gradient), None))


class Mixed(nn.Linear):
    def forward(self, x):
        return mix(super().forward(x))


@pytest.fixture(autouse=True)
def _forget_rules():
    before = dict(custom.CUSTOM_RULES)
    yield
    custom.CUSTOM_RULES.clear()
    custom.CUSTOM_RULES.update(before)


def estimate(**options):
    return tt.estimate(Mixed(6, 4), torch.randn(2, 6), **options)


def test_an_op_without_a_rule_is_named():
    profile = estimate()
    assert profile.macs.total == 48
    assert list(profile.uncounted) == ["custom_test.mix"]
    assert "custom_test.mix" in str(profile)


@pytest.mark.parametrize(
    "op", [mix, torch.ops.custom_test.mix, torch.ops.custom_test.mix.default, "custom_test::mix"], ids=repr
)
def test_a_registered_cost_is_added(op):
    before = estimate()
    tt.register_op(op, macs=lambda x: 5 * x.numel(), other_flops=lambda x: 7)
    after = estimate()
    assert (after.macs.total, after.flops.total) == (48 + 40, before.flops.total + 80 + 7)
    assert not after.uncounted


def test_registering_again_replaces_the_rule():
    for cost in (10, 20):
        tt.register_op(mix, macs=constant(cost))
        assert estimate().macs.total == 48 + cost


def constant(amount):
    return lambda *args, **kwargs: amount


def test_a_formula_sees_default_arguments():
    tt.register_op(mix, macs=lambda x, rounds, wide: rounds * (100 if wide else 10))
    assert estimate().macs.total == 48 + 30


def test_a_backward_op_has_its_own_rule():
    tt.register_op(mix, macs=constant(5))
    assert list(estimate(train=True).uncounted) == ["custom_test.mix_backward"]
    tt.register_op(mix_backward, macs=constant(11))
    macs = estimate(train=True).macs
    assert (macs.forward, macs.backward) == (48 + 5, 48 + 11)


def test_workspace_raises_the_peak_but_counts_no_arithmetic():
    before = estimate()
    tt.register_op(mix, workspace=constant(4096))
    after = estimate()
    assert after.memory.peak == before.memory.peak + 4096
    assert list(after.uncounted) == ["custom_test.mix"]


def test_one_quantity_of_a_built_in_op_is_replaced():
    tt.register_op("aten::addmm", other_flops=constant(0))
    profile = estimate()
    assert (profile.macs.total, profile.flops.total) == (48, 96)


@pytest.mark.parametrize(
    ("op", "formulas", "message"),
    [
        (mix, {}, "at least one"),
        (mix, {"macs": 3}, "must be a function"),
        ("custom_test::missing", {"macs": len}, "not an op"),
        (torch.relu, {"macs": len}, "not an op"),
        (torch.ops.aten.linear, {"macs": len}, "runs as other ops"),
    ],
)
def test_bad_registrations(op, formulas, message):
    with pytest.raises(InputError, match=message):
        tt.register_op(op, **formulas)


@pytest.mark.parametrize("formula", [lambda x: 1 / 0, lambda x: -1, lambda x: None, lambda: 1])
def test_a_bad_formula_is_named(formula):
    tt.register_op(mix, macs=formula)
    with pytest.raises(tt.TailorError, match=r"macs= function registered for custom_test\.mix"):
        estimate()
