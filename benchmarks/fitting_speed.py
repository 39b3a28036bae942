"""How long planning takes for Llama-3-8B's training step and for Flux, from `meta`, in CPU time.

python benchmarks/fitting_speed.py [CASE ...]

Exits with 1 if a plan, or an error with its remedies, takes over 15 s, or over 30 s with offloading.
"""

import contextlib
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torchtailor as tt
from support.zoo import hf_model
from torchtailor.cli.options import StepOptions

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
FULL = {"optimizer": functools.partial(torch.optim.AdamW, fused=True), "device": "h100"}
LORA = {"optimizer": "adamw", "device": "rtx4090", "loss_only": True}
CASES = {
    "checkpoint": (tt.checkpoint, (1, 4096), FULL),
    "fit": (tt.fit, (2, 8192), FULL | {"loss_only": True}),
    "lora-4k": (tt.fit, (1, 4096), LORA),
    "lora-16k": (tt.fit, (1, 16384), LORA),
    "error": (tt.fit, (4, 4096), FULL | {"device": "rtx4090"}),
}
LLAMA = SIZES | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 131072,
}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TRAINING = {"train": True, "optimizer": "adamw"}
QLORA = {"quantize": "nf4", "lora": "32:all-linear", "batch": 1, "seq": 120_000}
OFFLOADING = {
    "qlora-120k": (LLAMA, TRAINING | QLORA, {"loss_only": True}),
    "full-on-24gb": (LLAMA, TRAINING | {"batch": 2, "seq": 2048}, {"loss_only": True}),
    "flux": ({"_class_name": "FluxTransformer2DModel", "guidance_embeds": True}, {}, {"budget": "8GiB"}),
}


def llama(*, lora):
    with torch.device("meta"):
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        model = hf_model("AutoModelForCausalLM", "llama", use_cache=False, **heads, **SIZES).bfloat16()
        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        return peft.get_peft_model(model, adapters) if lora else model


def plain_case(name):
    verb, shape, options = CASES[name]
    model, ids = llama(lora=options is LORA), torch.zeros(shape, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    return functools.partial(verb, model, (), batch, train=True, **options)


def offloading_case(name, stack):
    """The model is built as the command line builds it, from a config."""
    config, flags, options = OFFLOADING[name]
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    Path(folder, "config.json").write_text(json.dumps(config))
    step = stack.enter_context(StepOptions(folder, device="rtx4090", dtype="bf16", **flags).step())
    return functools.partial(step.run, tt.fit, offload="host", offload_budget="96GiB", **options)


def described(plan):
    memory, ratio = plan.after.memory, plan.after.seconds.total / plan.before.seconds.total
    away = f", {memory.offloaded / 2**30:.1f} GiB offloaded" if memory.offloaded else ""
    return f"{plan!r}{away}, a step of {plan.after.seconds.total:.3g} s ({ratio:.2f}x)"


def main(names):
    is_slow = False
    for name in names:
        with contextlib.ExitStack() as stack:
            plan = plain_case(name) if name in CASES else offloading_case(name, stack)
            start = time.process_time()
            try:
                result = described(plan())
            except tt.BudgetError as error:
                result = f"BudgetError, with a minimum of {error.minimum / 2**30:.1f} GiB"
            seconds = time.process_time() - start
        is_slow |= seconds > (15 if name in CASES else 30)
        print(f"{name}: {result}, in {seconds:.1f} s", flush=True)
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*CASES, *OFFLOADING]))
