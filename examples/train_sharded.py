"""Train a small GPT on all the processes that torchrun starts, and resume it from its checkpoint.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py --checkpoint weights
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpt import GPT
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import torchtailor as tt

VOCABULARY, BATCH, LENGTH = 1001, 8, 64


def build() -> GPT:
    model = GPT(VOCABULARY, context=LENGTH, width=128, heads=4, depth=2)
    torch.nn.init.normal_(model.tokens.weight, std=0.02)
    return model


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Tokens that count upwards. Every rank makes the same whole batch."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    ids = (starts + torch.arange(LENGTH)) % VOCABULARY
    return ids, (ids + 1) % VOCABULARY


def shared_plan(device: torch.device, budget: str | None) -> tt.Plan:
    """One rank plans, on `meta`. A plan can just as well be made on a laptop and loaded from a file."""
    box = [None]
    if dist.get_rank() == 0:
        with torch.device("meta"):
            model = build()
        options = {"train": True, "optimizer": "adamw", "device": device}
        box = [tt.shard(model, batch(0), mesh=dist.get_world_size(), budget=budget, **options)]
        print(box[0], end="\n\n")
    dist.broadcast_object_list(box)
    return box[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--budget", help="for each rank, like 16MiB")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save the weights in, and to resume from")
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    plan = shared_plan(device, options.budget)
    mesh = init_device_mesh(device.type, plan.mesh)

    if options.checkpoint and options.checkpoint.exists():
        with torch.device("meta"):
            empty = build()
        model = plan.apply(empty, mesh, checkpoint=options.checkpoint)  # No rank holds a whole weight.
    else:
        torch.manual_seed(0)
        model = plan.apply(build(), mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(options.steps):
        loss = model(*(tensor.to(device) for tensor in batch(step)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if options.checkpoint:
        dcp.save(model.state_dict(), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
