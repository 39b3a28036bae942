"""Time to plan Llama-3-70B's training on 8 x 8 H100s, beside the time to export it. One thread.

Run from the repository's root: python benchmarks/sharding_scale.py [--plan]
"""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torchtailor as tt

SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}
STEP = {"train": True, "optimizer": "adamw", "device": "h100"}


def timed(label, work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    print(
        f"{label:44}{time.process_time() - cpu:6.1f} s of CPU{time.perf_counter() - wall:7.1f} s in all",
        flush=True,
    )
    return result


def main():
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES)).bfloat16()
        ids = torch.zeros(8, 4096, dtype=torch.long)
    kwargs = {"input_ids": ids, "labels": ids}
    for budget in (None, "48GiB"):
        plan = timed(
            f"shard, budget {budget}",
            lambda b=budget: tt.shard(model, (), kwargs, mesh=(8, 8), budget=b, **STEP),
        )
        peak, seconds = plan.after.memory.peak / 2**30, plan.after.seconds.total
        print(
            plan
            if "--plan" in sys.argv
            else f"  {peak:.1f} GiB a rank, {seconds:.2f} s a step, gap {plan.gap:.1%}"
        )
    timed("torch.export alone", lambda: torch.export.export(model, (), {**kwargs, "use_cache": False}))


if __name__ == "__main__":
    main()
