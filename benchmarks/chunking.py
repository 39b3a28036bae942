"""Chunking: its cost in time, the longest input that it lets fit, and how long it plans.

Run from the repository's root: python benchmarks/chunking.py speed|length|planning [MODEL ...]
Times are CPU seconds on one thread. Memory is the allocator's own count, less the weights and inputs.
"""

import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import chunk_models as models
from support.allocator import real_peak
from support.zoo import TOKENS, hf_model, text_batch

SHARE, ROUNDS = 0.2, 2
WIDTHS = (256, 128)
LONG = {
    "evoformer_block": lambda: models.evoformer_block(256, (128, 64), sequences=16),
    "esmfold_block": lambda: models.esmfold_block(192, (256, 64)),
    "gpt2": lambda: models.gpt2(3072, width=256, heads=8),
    "vit": lambda: models.vit(56, width=256, heads=8),
}
BY_LENGTH = {
    "evoformer_block": lambda n: models.evoformer_block(n, WIDTHS, sequences=128),
    "esmfold_block": lambda n: models.esmfold_block(n, (1024, 128)),
    "gpt2": lambda n: models.gpt2(n, width=768, heads=12),
    "vit": lambda n: models.vit(n, width=768, heads=12),
}
LENGTH_BUDGET = 16 * 2**30


def seconds(function):
    start = time.process_time()
    with torch.no_grad():
        function()
    return time.process_time() - start


def speed(name):
    """A fifth of the memory; for ESMFold also its own `chunk_size`."""
    model, args, kwargs = LONG[name]()
    plan = tt.chunk(model, args, kwargs, budget=models.share_of(SHARE, model, args, kwargs))
    runs = {"original": (model, kwargs), "tt.chunk": (plan.apply(model), kwargs)}
    if name == "esmfold_block":
        runs |= {f"chunk_size={size}": (model, {**kwargs, "chunk_size": size}) for size in (16, 1)}
    fixed = models.fixed_bytes(plan.before)
    memory = {label: real_peak(each, args, given) - fixed for label, (each, given) in runs.items()}
    times = {label: [] for label in runs}
    for _ in range(ROUNDS):
        for label, (each, given) in runs.items():
            times[label].append(seconds(lambda each=each, given=given: each(*args, **given)))
    for label in list(runs)[1:]:
        ratio = statistics.median(a / b for a, b in zip(times[label], times["original"], strict=True))
        share, whole = memory[label] / memory["original"], memory["original"] / 2**20
        print(f"{name:16} {label:14} {share:4.0%} of {whole:4.0f} MiB, time {ratio:.2f}x", flush=True)


def longest(peak, first, tries):
    """The longest length tried that fits. Each try follows the power law through the last two."""
    peaks = {first: peak(first), 2 * first: peak(2 * first)}
    for _ in range(tries):
        (a, at_a), (b, at_b) = list(peaks.items())[-2:]
        power = max(math.log(at_b / at_a) / math.log(b / a), 1)
        guess = int(b * min((0.97 * LENGTH_BUDGET / at_b) ** (1 / power), 4))
        if guess in peaks or 0.94 < at_b / LENGTH_BUDGET <= 1:
            break
        peaks[guess] = peak(guess)
    return max(n for n, held in peaks.items() if held <= LENGTH_BUDGET)


def length(name):
    """Estimated for an H100, from `meta`, everything included."""

    def case(n):
        with torch.device("meta"):
            return BY_LENGTH[name](n)

    before = longest(lambda n: tt.estimate(*case(n), device="h100").memory.peak, 32, tries=12)
    after = longest(
        lambda n: tt.chunk(*case(n), budget="min", device="h100").terms.budget, 2 * before, tries=2
    )
    before, after = (n ** (2 if name == "vit" else 1) for n in (before, after))
    print(f"{name:16} in 16 GiB: {before:,} -> {after:,}, {after / before:.1f}x", flush=True)


def deep_gpt2():
    model = hf_model("AutoModel", "gpt2", "eager", n_layer=48, n_positions=8192, **TOKENS)
    return model, (), text_batch(1, 8192, labels=False)


PLANNED = {
    "evoformer_block": (lambda: models.evoformer_block(512, WIDTHS, 128), (SHARE, "min")),
    "esmfold_block": (lambda: models.esmfold_block(512, (1024, 128)), (SHARE, "min")),
    "48_evoformer_blocks": (lambda: models.evoformer_stack(512, WIDTHS, 128, blocks=48), (SHARE, "min")),
    "48_gpt2_blocks": (deep_gpt2, (0.4,)),
}


def planning(name):
    build, budgets = PLANNED[name]
    with torch.device("meta"):
        case = build()
    for share in budgets:
        budget = share if share == "min" else models.share_of(share, *case)
        print(
            f"{name:20} budget {share}: {seconds(lambda b=budget: tt.chunk(*case, budget=b)):.1f} s",
            flush=True,
        )


BENCHMARKS = {"speed": (speed, LONG), "length": (length, BY_LENGTH), "planning": (planning, PLANNED)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(__doc__)
    run, names = BENCHMARKS[sys.argv[1]]
    for each in sys.argv[2:] or names:
        run(each)
