"""What each of two ranks does with a fitted model, to compare with the original on both batches."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchtailor as tt
from support.fitting import small_gpt


def with_ddp(fitted):
    return DistributedDataParallel(fitted)


def with_fsdp(fitted, units=lambda layer: [layer]):
    mesh = init_device_mesh("cpu", (2,))
    for layer in fitted.layers:
        for unit in units(layer):
            fully_shard(unit, mesh=mesh)
    return fully_shard(fitted, mesh=mesh)


def with_fsdp_inside_blocks(fitted):
    return with_fsdp(fitted, lambda layer: [layer.attention, layer.mlp])


def trains_alike(wrap, verb, budget, vocabulary):
    model, args, _ = small_gpt(vocabulary)
    batches = [small_gpt(vocabulary)[1] for _ in range(2)]
    plan = getattr(tt, verb)(model, args, train=True, budget=budget)
    assert plan.recomputation.blocks
    spread = wrap(plan.apply(copy.deepcopy(model)))
    for _ in range(2):
        spread(*batches[dist.get_rank()]).backward()
        (sum(model(*batch) for batch in batches) / 2).backward()
    gradients = (weight.grad for weight in spread.parameters())
    found = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in gradients]
    torch.testing.assert_close(found, [weight.grad for weight in model.parameters()])
