"""Predicted reserved memory and speed of Llama 3.1 under FSDP2, against torchtitan's eager benchmarks.

    python benchmarks/torchtitan_memory.py torchtitan.csv

The model is spelt as torchtitan's was in 2024, which decides what is saved. Nothing is fitted to the rows.
"""

import csv
import functools
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torchtailor as tt

aten = torch.ops.aten
WIDTH, HEADS, KV_HEADS, HIDDEN, LAYERS, VOCABULARY = 4096, 32, 8, 14336, 32, 128256
HEAD = WIDTH // HEADS
# The memory is an H100 NVL's. Its power limit of 500 W is not modelled.
GPU = tt.Device("H100 96GB", memory="95GiB", bandwidth=2.4e12, like="h100")


def per_op():
    """Keep attention's result and every second product."""
    products = Counter()

    def policy(context, op, *args, **kwargs):
        products[context.is_recompute] += op is aten.mm.default
        keeps = op is aten._scaled_dot_product_flash_attention.default
        keeps |= op is aten.mm.default and products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.query, self.key, self.value = (linear(WIDTH, n * HEAD) for n in (HEADS, KV_HEADS, KV_HEADS))
        self.out, self.gate, self.up = linear(WIDTH, WIDTH), linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down, self.first_norm, self.second_norm = linear(HIDDEN, WIDTH), Norm(), Norm()

    def forward(self, x, turns):
        return checkpoint(self.run, x, turns, use_reentrant=False, context_fn=per_op)

    def run(self, x, turns):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)

        normed = self.first_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD)) for layer in (self.query, self.key, self.value)
        )
        key, value = (each.repeat_interleave(HEADS // KV_HEADS, 2) for each in (rotated(key), value))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads = (each.transpose(1, 2) for each in (rotated(query), key, value))
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(LAYERS)), Norm()
        self.register_buffer("turns", torch.empty(length, 1, HEAD // 2, dtype=torch.complex64))

    def forward(self, ids):
        with torch.autocast("cuda", enabled=False):  # only FSDP's own mixed precision
            x = self.tokens(ids)
            for block in self.blocks:
                x = block(x, self.turns)
            logits = self.head(self.norm(x))
            return functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def main(path):
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    print("GPUs  reserved GiB   error  tokens/s   error")
    for row in csv.DictReader(Path(path).read_text().splitlines()):
        if (row["compile"], row["model"], row["checkpointing"]) != ("0", "llama-3.1-8b", "per_op"):
            continue
        with torch.device("meta"):
            ids = torch.empty(int(row["local_batch"]), int(row["seq_len"]), dtype=torch.int64)
            model = Llama(ids.shape[1])
        step = {"train": True, "optimizer": "adamw", "autocast": torch.bfloat16, "device": GPU}
        profile = tt.estimate(model, ids, **step, parallel=f"fsdp={row['fsdp']},tp={row['tp']}")
        reserved, speed = float(row["peak_reserved_gib"]), float(row["tokens_per_s_per_gpu"])
        errors = (
            profile.memory.reserved / 2**30 / reserved - 1,
            ids.numel() / profile.seconds.total / speed - 1,
        )
        print(f"{row['gpus']:>4} {reserved:13} {errors[0]:+7.1%} {speed:9.0f} {errors[1]:+7.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
