"""Predicted memory against a real GPU's caching allocator."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchtailor as tt
from support.gpu import PRECISIONS, STEPS, empty_gpu, gpu_step, needs_gpu, on_host, real_gpu_memory
from support.gpu_zoo import GPU_ZOO, tolerances
from torchtailor.hardware.allocator import CachingAllocator, is_expandable
from torchtailor.report.verdict import fits
from torchtailor.trace.cuda.attention_choice import Attention, choose_kernel

pytestmark = needs_gpu


@pytest.mark.parametrize(("precision", "step"), [("autocast", "training"), ("bf16", "inference")])
@pytest.mark.parametrize("name", GPU_ZOO)
def test_peak_and_reserved(name, precision, step):
    dtype, autocast = PRECISIONS[precision]
    case = on_host(GPU_ZOO[name], dtype)
    memory = tt.estimate(*case, autocast=autocast, device="cuda", **STEPS[step]).memory
    real = real_gpu_memory(*case, autocast=autocast, **STEPS[step])
    for_peak, for_reserved = tolerances(case[0], STEPS[step])
    assert memory.peak == pytest.approx(real.allocated, rel=for_peak)
    assert memory.reserved == pytest.approx(real.reserved, rel=for_reserved)


def test_a_model_on_the_gpu_is_estimated_for_it_and_left_there():
    model = nn.Sequential(nn.TransformerEncoderLayer(256, 4, batch_first=True), nn.LSTM(256, 64))
    data, step = torch.randn(4, 128, 256), {"train": True, "optimizer": "adamw", "autocast": torch.float16}
    expected = tt.estimate(model, data, device="cuda", **step)
    model.cuda()
    weights, data = copy.deepcopy(model.state_dict()), data.cuda()
    held = torch.cuda.memory_allocated()
    profile = tt.estimate(model, data, **step)
    assert torch.cuda.memory_allocated() == held
    assert [op.name for op in profile.ops] == [op.name for op in expected.ops]
    assert profile.memory.peak == pytest.approx(expected.memory.peak, rel=0.001)
    torch.testing.assert_close(model.state_dict(), weights)
    model(data)[0].sum().backward()


def test_the_choice_of_attention_kernel():
    dtypes, masks = (torch.float32, torch.bfloat16, torch.float16), (None, (2, 1), (8,), ())
    cases = itertools.product(
        dtypes, (20, 64, 160, 256, 320), (8, 2), (1, 77), masks, (0.0, 0.1), (False, True)
    )
    for dtype, size, groups, keys, mask_batch, dropout, trains in cases:
        query = torch.empty(2, 8, 40, size, dtype=dtype, device="cuda", requires_grad=trains)
        key = torch.empty(2, groups, keys, size, dtype=dtype, device="cuda")
        mask = None if mask_batch is None else query.new_empty(*mask_batch, 40, keys)
        arguments = query, key, key, mask, dropout
        real = ("math", "flash", "efficient", "cudnn")[torch._fused_sdp_choice(*arguments, enable_gqa=True)]
        ours = choose_kernel(Attention(*arguments, enable_gqa=True), torch.cuda.get_device_capability())
        assert ours == real, (dtype, size, groups, keys, mask_batch, dropout, trains)


class Mixed(nn.Module):
    """One op of each of autocast's policies, and the layers that CUDA spells its own way."""

    def __init__(self):
        super().__init__()
        self.linear, self.rms, self.cell = nn.Linear(1024, 1024), nn.RMSNorm(1024), nn.GRUCell(1024, 1024)
        self.norm, self.other_cell = nn.BatchNorm1d(64), nn.LSTMCell(1024, 1024)

    def forward(self, x):
        x = F.dropout(self.linear(self.linear(self.rms(x)))).softmax(-1)
        x = torch.addcmul(self.linear(x).exp(), self.norm(self.linear(x)), x).flatten(0, 1)
        return self.other_cell(self.cell(x))[0].cumsum(0).norm(dim=0)


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16])
def test_cudas_own_spellings(autocast):
    model, data = Mixed(), (torch.randn(64, 64, 1024),)
    memory = tt.estimate(model, data, train=True, autocast=autocast, device="cuda").memory
    real = real_gpu_memory(model, data, train=True, autocast=autocast)
    assert memory.peak == pytest.approx(real.allocated, rel=0.01)


@pytest.mark.skipif(is_expandable(), reason="models the default segments")
def test_the_allocator_on_random_requests():
    empty_gpu()
    start, draw, model, alive = torch.cuda.memory_reserved(), random.Random(0), CachingAllocator(), []
    for _ in range(600):
        if len(alive) > 40:
            model.free(alive.pop(draw.randrange(len(alive)))[1])
        size = int(2 ** draw.uniform(21, 27))
        alive.append((torch.empty(size, dtype=torch.uint8, device="cuda"), model.allocate(size)))
    assert model.most_reserved == pytest.approx(torch.cuda.memory_reserved() - start, rel=0.02)


@pytest.mark.parametrize(("share_of_peak", "should_fit"), [(0.97, False), (1.05, False), (1.13, True)])
def test_the_verdict_when_memory_is_short(share_of_peak, should_fit):
    case, step = on_host(GPU_ZOO["swin"], torch.bfloat16), STEPS["training"]
    roomy = tt.estimate(*case, device="cuda", **step)
    limit = int(roomy.memory.peak * share_of_peak)
    assert limit < roomy.memory.reserved
    smaller = tt.Device("smaller", memory=limit + roomy.capacity.context, like="cuda")
    empty_gpu()
    torch.cuda.set_per_process_memory_fraction((limit + torch.cuda.memory_reserved()) / roomy.capacity.total)
    try:
        run = gpu_step(*case, **step)
        for _ in range(3):
            run()
        did_fit = True
    except torch.OutOfMemoryError:
        did_fit = False
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert fits(tt.estimate(*case, device=smaller, **step)) == did_fit == should_fit
