"""A token of `generate` on two gloo ranks, beside the whole model and torch's tensor parallelism.

Run from the repository's root, on two idle cores: python benchmarks/sharded_decoding.py
"""

import copy
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sharding_plans import megatron
from torch.distributed.device_mesh import init_device_mesh

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.decoding_ranks import counted, keys_and_values
from support.ranks import from_first, run_on_ranks
from support.zoo import hf_model

WIDTHS, LAYERS, PROMPT, TOKENS = (128, 1024), 4, (2, 64), 48
MOST_RATIO_TO_TORCH = 1.25


def generate(model, ids):
    """Return the output, and the median seconds from one call of the model to the next."""
    starts = []
    with model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())):
        output = model.generate(
            ids, max_new_tokens=TOKENS, min_new_tokens=TOKENS, pad_token_id=0, return_dict_in_generate=True
        )
    return output, statistics.median(late - early for early, late in itertools.pairwise(starts))


def compare(width):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": LAYERS}
    model = hf_model("AutoModelForCausalLM", "llama", num_attention_heads=8, vocab_size=4096, **sizes).eval()
    ids = torch.randint(3, 4096, PROMPT)
    sharded = from_first(lambda: tt.shard(model, ids, mesh=(2,))).apply(model)
    with counted() as calls:
        start = time.perf_counter()
        found, seconds = generate(sharded, ids)
        planning = time.perf_counter() - start - TOKENS * seconds
    _, peer = generate(megatron(copy.deepcopy(model), init_device_mesh("cpu", (2,))), ids)
    if dist.get_rank() == 0:
        expected, alone = generate(model, ids)
        cache = keys_and_values(found.past_key_values)
        share = sum(t.to_local().numel() for t in cache) / sum(t.numel() for t in cache)
        print(
            f"width {width}: {1e3 * seconds:.1f} ms a token, {1e3 * alone:.1f} ms whole "
            f"({seconds / alone:.2f}x), {1e3 * peer:.1f} ms under parallelize_module "
            f"({seconds / peer:.2f}x); {share:.0%} of the cache; {planning:.1f} s in "
            f"{calls.exports.call_count} exports and {calls.searches.call_count} searches",
            flush=True,
        )
        assert torch.equal(found.sequences, expected.sequences)
        assert seconds < MOST_RATIO_TO_TORCH * peer


if __name__ == "__main__":
    run_on_ranks(2, {f"width {width}": (compare, width) for width in WIDTHS})
