"""Which layers tensor parallelism cuts, and how. A plan maps modules' names to the names of `STYLES`."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from torchtailor._torch.distributed import shard_cpu_attention_by_heads
from torchtailor.errors import InputError
from torchtailor.profiling.step import Step
from torchtailor.state.quantized import packed_in
from torchtailor.state.replicas import replicate

# All but the last are transformers' names.
STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_colwise": lambda: ColwiseParallel(output_layouts=Replicate()),
    # A norm of each head. Any dimension but the last may stand for the one that is cut.
    "replicated_with_grad_allreduce": lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
    # For code that does not know that it is cut: a DTensor gives the whole tensor's result, or an error.
    "colwise_dtensor": lambda: ColwiseParallel(use_local_output=False),
}
_HEADS = ("num_key_value_heads", "num_attention_heads")


def cut_layers(model: nn.Module, styles: Mapping[str, str], mesh: DeviceMesh) -> None:
    """Run `parallelize_module`, which unties weights, and tie them again."""
    shard_cpu_attention_by_heads()
    holders: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            holders[id(weight)].append((module, name))
    for name, style in styles.items():
        module = model.get_submodule(name)
        frozen = [key for key, weight in module.named_parameters() if not weight.requires_grad]
        parallelize_module(module, mesh, STYLES[style](), src_data_rank=None)
        for key in frozen:
            module.get_parameter(key).requires_grad_(False)
    for (first, key), *others in holders.values():
        for module, name in others:
            module.register_parameter(name, first.get_parameter(key))


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh) -> None:
    """Make DTensors of the weights that are not cut, since a GPU's optimizers take no mix of the two kinds.

    Their modules' code still reads plain tensors.
    """
    replicas: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        plain = {name: w for name, w in own if w.requires_grad and not isinstance(w, DTensor)}
        for name, weight in plain.items():
            if weight not in replicas:
                replicas[weight] = nn.Parameter(distribute_tensor(weight, mesh, src_data_rank=None))
            module.register_parameter(name, replicas[weight])
        read_through(module, {name: functools.partial(_local, name) for name in plain})


def _local(name: str, module: nn.Module) -> Any:
    weight = nn.Module.__getattr__(module, name)
    return weight.to_local() if isinstance(weight, DTensor) else weight


def read_through(module: nn.Module, readers: Mapping[str, Callable[[nn.Module], Any]]) -> None:
    """Have these attributes computed whenever they are read, as `torch.nn.utils.parametrize` does."""
    if readers:
        kind, properties = type(module), {name: property(read) for name, read in readers.items()}
        module.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **properties})


def candidate_plans(step: Step, ranks: int, trace: Callable[[Step], object]) -> list[dict[str, str]]:
    """Return the parts of a plan, each of which can be applied without the others."""
    model = step.model
    styles = _declared(model, ranks) or _inferred(step, trace)
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, style in styles.items():
        parts[name.rpartition(".")[0]][name] = style
    complete = (part for parent, part in parts.items() if _names_all_weights(model, parent, part))
    usable = [found for part in complete if (found := _on_plain_layers(model, part, ranks))]
    usable = _with_ties_kept(model, usable)
    if not usable:
        raise InputError(
            f"tp={ranks} finds nothing to cut in {type(model).__name__}. It takes a transformers model "
            f"with a tp_plan, or pairs of nn.Linear whose inner width {ranks} divides. Use fsdp, or tt.shard."
        )
    return usable


def _names_all_weights(model: nn.Module, parent: str, part: Mapping[str, str]) -> bool:
    """Whether no other trained weight can meet a rank's own columns, as a norm of each head does.

    Such a weight would get only that rank's part of its gradient, and nothing would fail.
    """
    weights = model.get_submodule(parent).named_parameters(parent)
    named = tuple(f"{name}." for name in part)
    return "colwise" not in part.values() or all(
        name.startswith(named) or not weight.requires_grad for name, weight in weights
    )


def _declared(model: nn.Module, ranks: int) -> dict[str, str]:
    """Read transformers' `tp_plan`, from the outermost models that have one."""
    styles: dict[str, str] = {}
    for prefix, holder in model.named_modules():
        plan = vars(holder).get("_tp_plan")
        if not plan or any(name.startswith(prefix) for name in styles):
            continue
        config = holder.config.get_text_config()
        for heads in _HEADS:
            if isinstance(count := getattr(config, heads, None), int) and count % ranks:
                raise InputError(f"tp={ranks} does not divide this model's {heads} of {count}.")
        parts = (*holder.named_modules(), *holder.named_parameters())
        for name, _ in parts:
            if style := plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)) or plan.get(name):
                styles[f"{prefix}.{name}".removeprefix(".")] = style
    return styles


def _inferred(step: Step, trace: Callable[[Step], object]) -> dict[str, str]:
    """Within a module, layers that read one tensor are cut by columns, and the one after them by rows."""
    model = replicate(step.model)
    calls: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for name, module in _linear_layers(model):

        def note(_: nn.Module, args: tuple[Any, ...], name: str = name) -> None:
            siblings = calls[name.rpartition(".")[0]]
            siblings.append((name, args[0] if args else None))

        module.register_forward_pre_hook(note)
    groups: list[list[str]] = []

    def pair_up(*_: object) -> None:
        for siblings in calls.values():
            groups.extend(_pairs(siblings))
        calls.clear()

    model.register_forward_hook(pair_up)
    trace(dataclasses.replace(step, model=model, accumulate=1, optimizer=None))
    roles: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for group in groups:
        for name in group:
            roles[name].add(tuple(group))
    steady = (group for group in groups if all(len(roles[name]) == 1 for name in group))
    return {name: "rowwise" if name == group[-1] else "colwise_dtensor" for group in steady for name in group}


def _pairs(calls: list[tuple[str, Any]]) -> Iterator[list[str]]:
    columns: list[str] = []
    source = None
    for name, tensor in calls:
        if columns and tensor is not source:
            yield [*columns, name]
            columns = []
        else:
            columns, source = [*columns, name], tensor


def _linear_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(_base_of(module), nn.Linear):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _linear_layers(child, f"{name}.{key}".removeprefix("."))


def _base_of(module: nn.Module) -> Any:
    """Return the layer inside one of peft's."""
    return getattr(module, "base_layer", module)


def _on_plain_layers(model: nn.Module, part: Mapping[str, str], ranks: int) -> dict[str, str] | None:
    """Spell the styles of one module's layers out through adapters. `None` if one of them cannot be cut."""
    styles = {}
    for name, style in part.items():
        try:
            module = model.get_submodule(name)
        except AttributeError:  # a stack of experts' weights
            return None
        base = _base_of(module)
        if packed_in(base):
            raise InputError(f"tp cannot cut the quantised weight of {name!r}. Use ddp or fsdp.")
        if style not in STYLES or not _is_divisible(base, style, ranks):
            return None
        if base is module:
            styles[name] = style
            continue
        has_others = any(
            ".lora_" in f".{key}" and not re.match(r"lora_[AB]\.", key)
            for key, _ in module.named_parameters()
        )
        if not isinstance(base, nn.Linear) or not getattr(module, "lora_A", None) or has_others:
            raise InputError(f"tp cuts plain LoRA adapters of linear layers, and {name!r} has another kind.")
        side = "lora_B" if "colwise" in style else "lora_A"
        styles |= {f"{name}.base_layer": style} | {
            f"{name}.{side}.{key}": style for key in getattr(module, side)
        }
    return styles


def _is_divisible(layer: nn.Module, style: str, ranks: int) -> bool:
    if style == "replicated_with_grad_allreduce":
        return True
    if not isinstance(layer, (nn.Linear, nn.Embedding)) or "weight" not in dict(layer.named_parameters()):
        return False
    return layer.weight.shape[_cut_dim(layer, style)] % ranks == 0


def _cut_dim(layer: nn.Module, style: str) -> int:
    return int(("colwise" in style) == isinstance(layer, nn.Embedding))


def _with_ties_kept(model: nn.Module, parts: list[dict[str, str]]) -> list[dict[str, str]]:
    """Drop the parts that would cut a shared weight otherwise than another of its holders does."""
    while True:
        styles = {id(model.get_submodule(name)): style for part in parts for name, style in part.items()}
        dims: dict[Tensor, set[int | None]] = defaultdict(set)
        for module in model.modules():
            style = styles.get(id(module))
            for weight in module.parameters(recurse=False):
                dims[weight].add(None if style is None else _cut_dim(module, style))
        kept = [
            part
            for part in parts
            if all(
                len(dims[weight]) == 1 for name in part for weight in model.get_submodule(name).parameters()
            )
        ]
        if len(kept) == len(parts):
            return kept
        parts = kept
