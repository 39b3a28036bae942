"""Offloading from a real GPU, against its allocator and the unchanged model."""

import gc

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.gpu import needs_gpu
from support.offloading import train, weight_bytes
from torchtailor._torch.storage import is_offloaded

pytestmark = needs_gpu


@pytest.mark.parametrize("place", ["host", "disk"])
def test_gradients_are_the_same_within_the_budget(place):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(48))).cuda()
    x = torch.randn(32768, 256, device="cuda")
    plan = tt.fit(model, x, train=True, budget="min", offload=place)
    assert plan.after.memory.offloaded > 0
    assert plan.verify(model, x).peak <= plan.budget


@pytest.mark.parametrize("place", ["host", "disk"])
@pytest.mark.parametrize("start", ["cuda", "cpu", "checkpoint"])
def test_weights_gradients_and_optimizer_state_leave(place, start, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(24)))

    x, reference = torch.randn(512, 2048, device="cuda"), build().cuda()
    options = {"train": True, "optimizer": "adamw", "accumulate": 2}
    plan = tt.fit(reference, x, budget=int(0.7 * weight_bytes(reference)), offload=place, **options)
    expected = train(reference, torch.optim.AdamW(reference.parameters()), x, accumulate=2, clip=0.1)
    weights = {name: weight.cpu() for name, weight in reference.state_dict().items()}
    del reference
    if start == "checkpoint":
        pytest.importorskip("safetensors.torch").save_file(
            build().state_dict(), tmp_path / "model.safetensors"
        )
        fitted = plan.apply(build().to("meta"), checkpoint=tmp_path)
    else:
        fitted = plan.apply(build().to(start))
    optimizer = plan.wrap(torch.optim.AdamW(fitted.parameters()))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    assert train(fitted, optimizer, x, accumulate=2, clip=0.1) == pytest.approx(expected, rel=1e-3)
    assert torch.cuda.max_memory_allocated() <= plan.budget
    found = {name: weight.cpu() for name, weight in fitted.state_dict().items()}
    torch.testing.assert_close(found, weights, rtol=0, atol=4e-3)  # Adam makes whole steps of rounding errors


def test_a_kernel_reads_and_writes_a_weight_that_rests_on_the_host():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))).cuda().eval()
    x, before = torch.randn(8, 2048, device="cuda"), model[3].weight.detach().clone()
    fitted = tt.fit(model, x, budget="min", offload="host").apply(model)
    assert is_offloaded(model[3].weight.untyped_storage())
    with torch.no_grad():
        model[3].weight.mul_(2)
        assert torch.equal(model[3].weight.cpu(), 2 * before.cpu())
        torch.testing.assert_close(fitted(x), model(x))
