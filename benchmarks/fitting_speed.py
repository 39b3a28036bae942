"""How long planning Llama-3-8B's training step for an H100 takes, from `meta`, in CPU time.

python benchmarks/fitting_speed.py

Exits with 1 if a plan takes over 30 s.
"""

import functools
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torchtailor as tt
from support.zoo import hf_model

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}


def main():
    with torch.device("meta"):
        model = hf_model(
            "AutoModelForCausalLM", "llama", num_attention_heads=32, num_key_value_heads=8, **SIZES
        )
    step = {"train": True, "optimizer": functools.partial(torch.optim.AdamW, fused=True), "device": "h100"}
    slowest = 0.0
    for verb, shape, options in ((tt.checkpoint, (1, 4096), {}), (tt.fit, (2, 8192), {"loss_only": True})):
        ids = torch.zeros(shape, dtype=torch.long)
        batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        start = time.process_time()
        plan = verb(model.bfloat16(), (), batch, **step, **options)
        seconds = time.process_time() - start
        slowest = max(slowest, seconds)
        print(f"{verb.__name__} at {shape[0]} x {shape[1]}: {plan!r}, planned in {seconds:.1f} s")
    return int(slowest > 30)


if __name__ == "__main__":
    sys.exit(main())
