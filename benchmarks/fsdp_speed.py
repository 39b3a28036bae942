"""Predicted speed of MPT under FSDP on 8 to 512 GPUs, against the benchmarks of mosaicml/llm-foundry.

    python benchmarks/fsdp_speed.py mpt-fsdp.csv [--every N]

Their runs used FSDP1, flash attention, 16-bit layer norms and a fused cross-entropy. Ours trace FSDP2.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchtailor as tt

VOCABULARY = 50368
# Layers, width and heads.
SIZES = {
    "mpt-125m": (12, 768, 12),
    "mpt-350m": (24, 1024, 16),
    "mpt-760m": (24, 1536, 12),
    "mpt-1b": (24, 2048, 16),
    "mpt-3b": (32, 2560, 20),
    "mpt-7b": (32, 4096, 32),
    "mpt-13b": (40, 5120, 40),
    "mpt-30b": (48, 7168, 56),
    "mpt-70b": (80, 8192, 64),
}


class Norm(nn.LayerNorm):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x)


class Block(nn.Module):
    def __init__(self, width, heads, checkpoints):
        super().__init__()
        self.heads, self.checkpoints = heads, checkpoints
        self.norm_1, self.qkv, self.out = Norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_2, self.up, self.down = (
            Norm(width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        # Reentrant, as theirs: the whole block runs again.
        return checkpoint(self.run, x, use_reentrant=True) if self.checkpoints else self.run(x)

    def run(self, x):
        parts = self.qkv(self.norm_1(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm_2(x))))


class Mpt(nn.Module):
    def __init__(self, layers, width, heads, length, checkpoints):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, checkpoints) for _ in range(layers)))
        self.norm = Norm(width)

    def forward(self, ids):
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        logits = functional.linear(x, self.tokens.weight)
        with torch.autocast("cuda", enabled=False):  # the nearest to their fused kernel
            return functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def estimate(row):
    length, is_pure = int(row["seq_len"]), row["precision"] == "bf16"
    with torch.device("meta"):
        model = Mpt(*SIZES[row["model"]], length, row["checkpointing"] == "true")
        ids = torch.empty(int(row["micro_batch"]), length, dtype=torch.int64)
    return tt.estimate(
        model.bfloat16() if is_pure else model,
        ids,
        train=True,
        optimizer="adamw",
        accumulate=int(row["grad_accum"]),
        autocast=None if is_pure else torch.bfloat16,
        device=row["gpu"],
        parallel=f"{'fsdp' if row['sharding'] == 'FULL_SHARD' else 'zero2'}={row['gpus']}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth row")
    options = parser.parse_args()
    errors = defaultdict(list)
    for row in list(csv.DictReader(options.table.read_text().splitlines()))[:: options.every]:
        profile = estimate(row)
        tokens = int(row["micro_batch"]) * int(row["seq_len"]) * int(row["grad_accum"])
        error = tokens / profile.seconds.total / float(row["tokens_per_s_per_gpu"]) - 1
        errors[row["gpu"]].append(error)
        job = (
            f"{row['model']:9} {row['gpus']:>3} x {row['gpu']:9} {row['micro_batch']:>3} x {row['seq_len']:5}"
        )
        print(
            f"{job} {error:+7.1%}, {profile.communication.exposed / profile.seconds.total:4.0%} exposed",
            flush=True,
        )
    for name, signed in (*errors.items(), ("all", [error for each in errors.values() for error in each])):
        sizes = sorted(map(abs, signed))
        print(
            f"{name:9} {len(sizes):3} rows: median error {statistics.median(sizes):.1%}, "
            f"worst {sizes[-1]:.1%}, median bias {statistics.median(signed):+.1%}"
        )


if __name__ == "__main__":
    main()
