import pytest
import torch
from torch import nn

from torchtailor.sources.weightless import construct, drop_weights, weightless


class Awkward(nn.Module):
    """Does in its constructor what `meta` alone does not allow."""

    def __init__(self):
        super().__init__()
        self.rates = [rate.item() for rate in torch.linspace(0, 0.5, 3)]
        self.huge = nn.Parameter(torch.randn(2**20, 2**20) * torch.ones(2**20)[:1] + torch.ones(1))
        self.legacy = nn.Parameter(torch.Tensor(512, 512))
        nn.init.trunc_normal_(self.legacy)
        self.late = nn.Parameter(torch.empty(0))
        self.late.data = torch.randn(600, 600)
        self.first, self.second = nn.Linear(4, 4, device="cuda"), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("positions", torch.arange(5))
        self.register_buffer("causal", torch.ones(1024, 1024, dtype=torch.bool).tril())


def test_weights_go_to_meta_and_small_values_stay():
    with weightless():
        model = Awkward().cuda().to("cuda:0", torch.bfloat16)
        assert model.legacy.is_meta
    drop_weights(model)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}
    assert (model.huge.shape, model.late.shape) == ((2**20, 2**20), (600, 600))
    assert model.second.weight is model.first.weight
    assert not model.first.bias.requires_grad
    assert model.rates == [0, 0.25, 0.5]
    assert model.positions.tolist() == [0, 1, 2, 3, 4]
    assert model.causal.sum() == 1024 * 1025 // 2


def test_a_constructor_that_reads_a_large_tensor_runs_for_real():
    with pytest.warns(UserWarning, match="needs real weights"):
        assert construct(lambda: torch.ones(512, 512).sum().item()) == 512**2


def test_nothing_outlasts_the_block():
    with weightless():
        pass
    assert not nn.Linear(512, 512).weight.is_meta
