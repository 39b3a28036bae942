"""Predicted speed of MPT under FSDP on 8 to 512 GPUs, against the benchmarks of mosaicml/llm-foundry.

    python benchmarks/fsdp_speed.py mpt-fsdp.csv [--every N]

Their runs used FSDP1, flash attention, 16-bit layer norms and a fused cross-entropy. Ours trace FSDP2.
llm-foundry also computes two metrics from the logits of each micro-batch, which a small model feels.
"""

import argparse
import csv
import statistics
from pathlib import Path
from typing import NamedTuple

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


class Metrics(nn.Module):
    """`LanguageCrossEntropy` and `LanguagePerplexity`, each of which computes the loss again."""

    @torch.no_grad()
    def forward(self, logits, ids):
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                functional.cross_entropy(logits, ids, reduction="sum")


class Mpt(nn.Module):
    def __init__(self, layers, width, heads, length, checkpoints):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, checkpoints) for _ in range(layers)))
        self.norm, self.metrics = Norm(width), Metrics()

    def forward(self, ids):
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        logits = functional.linear(x, self.tokens.weight).flatten(0, 1)
        self.metrics(logits, ids.flatten())
        with torch.autocast("cuda", enabled=False):  # the nearest to their fused kernel
            return functional.cross_entropy(logits, ids.flatten())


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


class Result(NamedTuple):
    row: dict
    ratio: float
    """Predicted over published speed."""
    without_metrics: float


def compare(row):
    profile = estimate(row)
    tokens = int(row["micro_batch"]) * int(row["seq_len"]) * int(row["grad_accum"])
    published, seconds = tokens / float(row["tokens_per_s_per_gpu"]), profile.seconds.total
    attention = sum(op.seconds for op in profile.ops if "attention" in op.name)
    result = Result(
        row, published / seconds, published / (seconds - profile.modules["metrics"].seconds.total)
    )
    print(
        f"{row['model']:9} {row['gpus']:>3} x {row['gpu']:9} {row['micro_batch']:>3} x {row['seq_len']:5} "
        f"{result.ratio - 1:+7.1%}, {result.without_metrics - 1:+7.1%} without metrics, "
        f"{profile.communication.exposed / seconds:4.0%} exposed, {attention / seconds:4.0%} attention",
        flush=True,
    )
    return result


def held_out(results):
    """Yield each row's ratio, after its GPU's speed has been set by the other half of that GPU's rows."""
    for gpu in {result.row["gpu"][:4] for result in results}:
        ratios = [result.ratio for result in results if result.row["gpu"].startswith(gpu)]
        for fitted, others in ((ratios[::2], ratios[1::2]), (ratios[1::2], ratios[::2])):
            yield from (ratio / statistics.median(fitted or [1]) for ratio in others)


def summarise(name, ratios):
    if errors := [abs(ratio - 1) for ratio in ratios]:
        print(
            f"{name:20} {len(errors):3} rows: median error {statistics.median(errors):.1%}, "
            f"worst {max(errors):.1%}, median bias {statistics.median(ratios) - 1:+.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth row")
    options = parser.parse_args()
    rows = list(csv.DictReader(options.table.read_text().splitlines()))[:: options.every]
    results = list(map(compare, rows))
    for gpu in dict.fromkeys(row["gpu"] for row in rows):
        summarise(gpu, [each.ratio for each in results if each.row["gpu"] == gpu])
    summarise("from 16,384 tokens", [each.ratio for each in results if int(each.row["seq_len"]) >= 16384])
    summarise("all", [each.ratio for each in results])
    summarise("without metrics", [each.without_metrics for each in results])
    summarise("refitted, held out", list(held_out(results)))


if __name__ == "__main__":
    main()
