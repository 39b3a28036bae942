"""A standard plan as the settings of accelerate, DeepSpeed and torchtitan."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torchtailor.records.parallel import StandardRecord

_SHORT = {"bfloat16": "bf16", "float16": "fp16"}
_SWITCH_ON = "Call model.gradient_checkpointing_enable(), or checkpoint each block yourself."


class Settings(NamedTuple):
    values: dict[str, Any]
    """Empty if the launcher has no such layout."""
    notes: tuple[str, ...]


def _noted(values: dict[str, Any], notes: Mapping[str, object]) -> Settings:
    return Settings(values, tuple(note for note, applies in notes.items() if applies))


def _weights_dtype(plan: StandardRecord) -> str:
    """Return the dtype of most of the weights' tensors."""
    dtypes = [text.rpartition(":")[2] for text in plan.model.tensors.values() if ":" in text]
    return max(dict.fromkeys(dtypes), key=dtypes.count, default="float32")


def _accelerate(plan: StandardRecord) -> Settings:
    degrees, step = plan.degrees, plan.after.step
    if degrees.ddp > 1 and degrees.tp > 1 and degrees.shards == 1:
        return Settings({}, ("It has no tensor parallelism beside plain data parallelism.",))
    is_sharded, recomputes = degrees.shards > 1, plan.job.checkpointing != "none"
    values: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if is_sharded else "MULTI_GPU" if degrees.world > 1 else "NO",
        "num_machines": math.ceil(degrees.world / plan.node_size),
        "num_processes": degrees.world,
        "mixed_precision": _SHORT.get(step.autocast or "", "no"),
    }
    if is_sharded:
        classes = dict.fromkeys(plan.model.modules[name] for name in plan.blocks)
        values["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_reshard_after_forward": degrees.fsdp > 1,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if classes else "NO_WRAP",
            **({"fsdp_transformer_layer_cls_to_wrap": ",".join(classes)} if classes else {}),
            "fsdp_activation_checkpointing": plan.job.checkpointing == "blocks",
        }
    if degrees.tp > 1 or (is_sharded and degrees.ddp > 1):
        sizes = {"dp_replicate": degrees.ddp, "dp_shard": degrees.shards, "tp": degrees.tp}
        values["parallelism_config"] = {f"parallelism_config_{key}_size": size for key, size in sizes.items()}
    notes = {
        f"Each replica takes batches of {plan.micro_batch}, and accumulates {plan.accumulate}.": step.train,
        "On each node, also pass --machine_rank, --main_process_ip and --main_process_port.": (
            values["num_machines"] > 1
        ),
        _SWITCH_ON: recomputes and not (is_sharded and plan.job.checkpointing == "blocks"),
        "Set sync_each_batch=True in GradientAccumulationPlugin, or each rank keeps whole gradients.": (
            is_sharded and plan.accumulate > 1
        ),
        "It does not cut layers itself: load the model with transformers' tp_plan.": degrees.tp > 1,
        "Under mixed precision it keeps trained weights in float32, which takes more than is planned.": (
            is_sharded and step.autocast and _weights_dtype(plan) != "float32"
        ),
        "It shards 4-bit weights only if bnb_4bit_quant_storage is a float dtype.": (
            is_sharded and "quantised" in plan.model.modules.values()
        ),
        "Pass DistributedDataParallelKwargs(find_unused_parameters=True).": plan.finds_unused,
    }
    return _noted(values, notes)


def _deepspeed(plan: StandardRecord) -> Settings:
    degrees = plan.degrees
    is_hybrid = degrees.ddp > 1 and degrees.shards > 1
    if degrees.fsdp > 1 and degrees.tp > 1:
        return Settings({}, ("Its tensor parallelism goes with ZeRO stages 0 to 2 only.",))
    if is_hybrid and degrees.zero2 > 1:
        return Settings({}, ("It has hybrid sharding only at ZeRO stage 3.",))
    zero = {"stage": 3 if degrees.fsdp > 1 else 2 if degrees.zero2 > 1 else 0}
    values: dict[str, Any] = {
        "train_batch_size": plan.micro_batch * plan.accumulate * degrees.replicas,
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": plan.accumulate,
        "zero_optimization": zero | ({"mics_shard_size": degrees.fsdp} if is_hybrid else {}),
    }
    if precision := _SHORT.get(plan.after.step.autocast or _weights_dtype(plan)):
        values[precision] = {"enabled": True}
    if degrees.tp > 1:
        values["tensor_parallel"] = {"autotp_size": degrees.tp}
    notes = {
        _SWITCH_ON: plan.job.checkpointing != "none",
        "Build the model under deepspeed.zero.MiCS_Init.": is_hybrid,
        "It keeps float32 weights and optimizer state, which takes more than is planned.": (
            _weights_dtype(plan) in _SHORT
        ),
        "It has buffers of its own, so its peak differs from the plan's.": True,
    }
    return _noted(values, notes)


def _torchtitan(plan: StandardRecord) -> Settings:
    degrees, weights = plan.degrees, _weights_dtype(plan)
    computed = plan.after.step.autocast or weights
    values = {
        "parallelism": {
            "data_parallel_replicate_degree": degrees.ddp,
            "data_parallel_shard_degree": degrees.shards,
            "tensor_parallel_degree": degrees.tp,
            "fsdp_reshard_after_forward": "never" if degrees.zero2 > 1 else "default",
        },
        "training": {
            "local_batch_size": plan.micro_batch,
            "global_batch_size": plan.micro_batch * plan.accumulate * degrees.replicas,
            "dtype": "float32" if weights == "float32" else "bfloat16",
            "mixed_precision_param": "float32" if computed == "float32" else "bfloat16",
        },
        "activation_checkpoint": {"mode": "none" if plan.job.checkpointing == "none" else "full"},
    }
    notes = {
        "It has no float16, so this says bfloat16.": "float16" in (weights, computed),
        "It also cuts the sequence and the loss, so it needs less than is planned.": degrees.tp > 1,
    }
    return _noted(values, notes)


def _yaml(values: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (f"{indent}{key}:", *_yaml(value, indent + "  "))
        else:
            yield f"{indent}{key}: {json.dumps(value)}"


def _json(values: dict[str, Any]) -> Iterator[str]:
    yield from (
        "{",
        *",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in values.items()).split("\n"),
        "}",
    )


def _toml(values: dict[str, Any]) -> Iterator[str]:
    for section, entries in values.items():
        yield from (f"[{section}]", *(f"{key} = {json.dumps(value)}" for key, value in entries.items()))


class Launcher(NamedTuple):
    title: str
    settings: Callable[[StandardRecord], Settings]
    lines: Callable[[dict[str, Any]], Iterator[str]]


LAUNCHERS = {
    "accelerate": Launcher("For accelerate launch --config_file", _accelerate, _yaml),
    "deepspeed": Launcher("For DeepSpeed's ds_config.json", _deepspeed, _json),
    "torchtitan": Launcher("For torchtitan's config", _torchtitan, _toml),
}
