"""How long Llama-3-70B's layouts on 64 H100s take to estimate and to rank, in CPU seconds."""

import time
import warnings

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torchtailor as tt

SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
STEP = {"train": True, "optimizer": "adamw", "device": "h100"}


def llama(checkpoints=False):
    with torch.device("meta"):
        config = LlamaConfig(**SIZES, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
        model = LlamaForCausalLM(config).bfloat16()
    if checkpoints:
        model.gradient_checkpointing_enable()
    return model


def timed(label, verb, model, rows, **options):
    ids, start = torch.zeros(rows, 4096, dtype=torch.int64), time.process_time()
    result = verb(model, (), {"input_ids": ids, "labels": ids}, **STEP, **options)
    print(f"{label:44} {time.process_time() - start:5.1f} s  {result!r}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    timed("fsdp=64, the first call, with its imports", tt.estimate, llama(), 1, parallel="fsdp=64")
    for parallel in ("fsdp=64", "fsdp=8", "fsdp=512", "fsdp=8,tp=8"):
        timed(parallel, tt.estimate, llama(), 1, parallel=parallel)
    for parallel in ("fsdp=64", "fsdp=8,tp=8"):
        timed(f"{parallel}, checkpointed", tt.estimate, llama(True), 1, parallel=parallel)
    for rows in (64, 512):
        timed(f"all layouts, a global batch of {rows}", tt.shard, llama(), rows, mesh=64, standard=True)
