"""What each rank does with quantised layers in the sharding tests."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import torchtailor as tt
from support.quantized import batch, llama_config, loaded, with_lora
from support.shard_cases import planned


def sandwich(seed=0):
    import bitsandbytes

    torch.manual_seed(seed)
    middle = bitsandbytes.nn.Linear4bit(128, 256, quant_type="nf4").to("cpu").requires_grad_(False)
    middle.support_avx512bf16_for_cpu = False  # so that all CPUs run the same kernel
    return nn.Sequential(nn.Linear(64, 128), middle, nn.Linear(256, 64))


def between_plain_layers(mesh):
    model, data = sandwich(), torch.randn(512, 64)
    for step in ({}, {"train": True, "optimizer": "adamw"}):
        plan = planned(model, data, None, mesh, pin={"2.weight": Shard(0)}, **step)
        assert plan.after.macs.total == plan.before.macs.total // 2
        peak = plan.verify(model, data).peak
        assert peak == pytest.approx(plan.peaks[dist.get_rank()], rel=0.05)
    sharded = plan.apply(model)
    assert isinstance(sharded[2].weight, DTensor) and sharded[1].weight is model[1].weight
    torch.testing.assert_close(sharded(data[:100]), model(data[:100]))
    with pytest.raises(tt.PlanError, match="different quantised weights"):
        plan.apply(sandwich(dist.get_rank()))


def qlora(mesh):
    with mock.patch.object(dist, "is_initialized", lambda: False):  # or only the first rank would save
        model, inputs = with_lora(loaded(llama_config(), "nf4")), batch(4, 64)
    plan = planned(model, (), inputs, mesh, train=True, optimizer="adamw", loss_only=True)
    assert plan.after.memory.peak < 0.75 * plan.before.memory.peak
    assert plan.verify(model, (), inputs).peak == pytest.approx(plan.peaks[dist.get_rank()], rel=0.05)
