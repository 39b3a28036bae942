"""Predicted memory and speed of fine-tuning on one and two A100s, against published measurements.

python benchmarks/finetuning.py finetune-a100.csv

The table has rows of `scripts/benchmarks/refs/` in foundation-model-stack/fms-acceleration. Each row becomes
a config, an adapter's config and the options of `torchtailor estimate`. Nothing is fitted to the rows.
"""

import argparse
import contextlib
import csv
import io
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from torchtailor.cli import main as command_line

LLAMA_LIKE = {"num_key_value_heads": 8, "vocab_size": 32000, "tie_word_embeddings": False, "use_cache": False}
MISTRAL = {
    **LLAMA_LIKE,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
}
# By a part of the model's name. The second entry is the group size on the main branch of its GPTQ repository.
MODELS = {
    "mistral-7b": ({"model_type": "mistral", "architectures": ["MistralForCausalLM"], **MISTRAL}, 128),
    "mixtral-8x7b": ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **MISTRAL}, -1),
    "llama-2-70b": (
        {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            **LLAMA_LIKE,
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "max_position_embeddings": 4096,
        },
        -1,
    ),
}


def write_model(row, folder):
    """Write the row's configs, and return the folder to name on the command line."""
    config, group = next(entry for name, entry in MODELS.items() if name in row["model"].lower())
    if row["quantization"] == "gptq4":
        config = {**config, "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": group}}
    (folder / "base").mkdir()
    (folder / "base" / "config.json").write_text(json.dumps(config))
    if not row["lora_rank"]:
        return folder / "base"
    adapter = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(folder / "base"),
        "r": int(row["lora_rank"]),
        "lora_dropout": float(row["lora_dropout"]),
        "target_modules": row["lora_targets"].split(),
    }
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    return folder


def options_for(row):
    options = "--train --optimizer adamw --attention flash_attention_2 --device a100-80gb "
    options += "--checkpointing --reentrant "  # the default of transformers 4.48
    options += f"--batch {row['batch_per_gpu']} --seq {row['seq_len']} --dtype {row['weight_dtype']}"
    if row["trainer_mixed_precision"] != "none":
        options += f" --autocast {row['trainer_mixed_precision']}"
    if row["quantization"] == "nf4_double":  # transformers 4 quantised a mixture's experts too
        options += " --quantize nf4+double+experts" + "+upcast" * (
            row["source_config"] == "baseline-peft-bnb" and row["gpus"] == "1"
        )
    if row["gpus"] != "1":  # theirs is FSDP1
        options += f" --parallel fsdp={row['gpus']}"
    return options.split()


def estimate(row):
    out, err = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["estimate", str(write_model(row, Path(folder))), *options_for(row), "--json", "-"]
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            contextlib.suppress(SystemExit),
        ):
            command_line(arguments)
    if not out.getvalue():
        sys.exit(err.getvalue())
    return json.loads(out.getvalue())


def with_fsdp1s_leak(profile, row):
    """The peak if each layer's input and its gradient stayed until the end of backward.

    They do under FSDP1, when a reentrant checkpoint lies around a layer with frozen weights, as in
    transformers 4.48. `fsdp1_retention.py` shows that on the real FSDP1.
    """
    if row["gpus"] == "1" or not row["lora_rank"]:
        return profile["memory"]["peak"]
    config = next(entry[0] for name, entry in MODELS.items() if name in row["model"].lower())
    hidden = 2 * int(row["batch_per_gpu"]) * int(row["seq_len"]) * config["hidden_size"]
    layers = (
        (op, re.search(r"layers\.(\d+)", op["module"])) for op in profile["ops"] if op["phase"] == "backward"
    )
    done = (
        op["live"] + 2 * hidden * (config["num_hidden_layers"] - 1 - int(at[1])) for op, at in layers if at
    )
    return max(profile["memory"]["peak"], *done)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--gpus", nargs="+", default=["1", "2"])
    options = parser.parse_args()
    with options.table.open() as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "ok" and row["gpus"] in options.gpus]
    print(f"{'model':34} {'job':26} GPUs batch  peak GiB   error  tokens/s   error  with leak")
    errors = []
    for row in rows:
        profile = estimate(row)
        peak, speed = int(row["peak_allocated_bytes"]), float(row["tokens_per_s_per_gpu"])
        predicted = int(row["batch_per_gpu"]) * int(row["seq_len"]) / profile["seconds"]["total"]
        errors.append(
            (
                profile["memory"]["peak"] / peak - 1,
                predicted / speed - 1,
                with_fsdp1s_leak(profile, row) / peak - 1,
            )
        )
        job = row["method"] if row["source_config"] == "none" else row["source_config"]
        print(
            f"{row['model'].partition('/')[2]:34} {job:26} {row['gpus']:>4} "
            f"{row['batch_per_gpu']:>5} {peak / 2**30:9.2f} "
            f"{errors[-1][0]:+7.1%} {speed:9.0f} {errors[-1][1]:+7.1%} {errors[-1][2]:+10.1%}",
            flush=True,
        )
    for name, column in zip(
        ("memory", "speed", "memory with FSDP1's leak"), zip(*errors, strict=True), strict=True
    ):
        sizes = list(map(abs, column))
        print(f"{name}: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
