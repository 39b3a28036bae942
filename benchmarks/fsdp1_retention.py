"""What FSDP1 holds for each frozen layer under a reentrant checkpoint, by the CPU's allocator.

    PYTHONPATH=tests python benchmarks/fsdp1_retention.py

It uses nothing of torchtailor. transformers 4 put the checkpoint around FSDP's wrapper, and 5 puts it inside.
`finetuning.py` relies on the result.
"""

import itertools
import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

from support.allocator import allocations
from support.parallel import fake_world

ROWS, WIDTH, LAYERS = 4096, 32, 16


class Stack(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


def fsdp1(module):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"))


def fsdp2(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def held_late_in_backward(wrap):
    """Return the bytes alive when backward reaches the input, in units of one layer's input."""
    model = wrap(Stack(wrap(nn.Linear(WIDTH, WIDTH).requires_grad_(False)) for _ in range(LAYERS)))
    x, marker = torch.ones(ROWS, WIDTH, requires_grad=True), 12_345

    @x.register_hook
    def mark(_):
        torch.empty(marker, dtype=torch.uint8)

    changes = allocations(lambda: model(x).sum().backward())
    return list(itertools.accumulate(changes))[changes.index(marker)] / x.nbytes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with fake_world(2):
        for wrap in (fsdp1, fsdp2):
            print(f"{wrap.__name__}: {held_late_in_backward(wrap):.1f} inputs' worth for {LAYERS} layers")
