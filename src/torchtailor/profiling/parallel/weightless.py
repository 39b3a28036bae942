"""A step whose weights are on `meta`, where torch's engines shard them for free."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtailor._torch.distributed import forget_fsdp
from torchtailor._torch.module_tables import TENSOR_TABLES
from torchtailor._torch.storage import is_wrapper, rebuild_wrapper, with_class_of
from torchtailor.errors import InputError
from torchtailor.profiling.functions import StepFunction
from torchtailor.profiling.parallel.tensor_parallel import read_through
from torchtailor.profiling.step import Step
from torchtailor.profiling.trainer import TrainerStep
from torchtailor.state.quantized import packed_in
from torchtailor.state.replicas import replicate
from torchtailor.state.snapshot import Snapshot, borrowed


@contextlib.contextmanager
def weightless(step: Step) -> Iterator[tuple[Step, Callable[[], None]]]:
    """Give the step on modules that the block may shard, and what then gives its optimizers the shards."""
    names = {weight: name for name, weight in step.model.named_parameters()}
    optimizers = step.model.optimizers() if isinstance(step.model, StepFunction) else []
    if isinstance(step, TrainerStep) and step.trainer.optimizer is not None:
        optimizers = [getattr(step.trainer.optimizer, "optimizer", step.trainer.optimizer)]

    def adopt() -> None:
        shards = dict(own.model.named_parameters())
        for optimizer in optimizers:
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"] = [shards.get(names.get(old, ""), old) for old in group["params"]]

    def require_adopted(optimizer: Optimizer, *_: object) -> None:
        if any(weight in names for group in optimizer.param_groups for weight in group["params"]):
            raise InputError(
                f"The function steps a {type(optimizer).__name__} that is not in state=, so it cannot "
                "be given the sharded weights. Add it there."
            )

    with contextlib.ExitStack() as stack:
        stack.callback(Snapshot(*map(vars, optimizers)).restore)
        stack.enter_context(register_optimizer_step_pre_hook(require_adopted))
        if step.is_replicable:
            own = dataclasses.replace(step, model=replicate(step.model, _without_data))
        else:
            own = step
            stack.enter_context(_emptied(step.model))
        yield own, adopt


@contextlib.contextmanager
def _emptied(model: nn.Module) -> Iterator[None]:
    """A function may reach its modules by any path, so it keeps them, and they are put back afterwards."""
    classes, convert = {module: type(module) for module in model.modules()}, functools.cache(_without_data)
    try:
        with borrowed(model):
            for table in (vars(module)[name] for module in classes for name in TENSOR_TABLES):
                if isinstance(table, dict):
                    table.update({name: convert(t) for name, t in table.items() if isinstance(t, Tensor)})
            yield
    finally:
        for module, kind in classes.items():
            module.__class__ = kind
            forget_fsdp(module)


def _without_data(tensor: Tensor) -> Tensor:
    """Buffers and lone numbers keep their values, which code may read, in a new object."""
    with torch.no_grad():
        if not isinstance(tensor, nn.Parameter) or tensor.numel() <= 1:
            return with_class_of(tensor, tensor.detach())
        return with_class_of(tensor, _on_meta(tensor))


def _on_meta(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor):
        return rebuild_wrapper(tensor, _on_meta)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def unpacked_for_fsdp(model: nn.Module) -> list[str]:
    """Turn quantised weights that wrap other tensors into those, which FSDP can cut. Return assumptions."""
    assumptions = []
    for name, module in model.named_modules():
        if not (packed := packed_in(module)):
            continue
        weights = dict(module.named_parameters(recurse=False))
        if any(hasattr(weight, "SCB") for weight in weights.values()):
            raise InputError(
                f"FSDP cannot shard {name!r}: bitsandbytes' 8-bit layers keep their weights to themselves. "
                "Use ddp, or 4 bits."
            )
        wrappers = {key: weight for key, weight in weights.items() if is_wrapper(weight)}
        read_through(module, {key: _as_parts(module, key, weight) for key, weight in wrappers.items()})
        if wrappers:
            assumptions.append(
                "FSDP shards the quantised weights as plain bytes, which their library must allow."
            )
        elif not any(packed.tensors[0] is weight for weight in weights.values()):
            assumptions.append("The quantised weights are buffers, which FSDP leaves whole on each rank.")
    return assumptions


def _as_parts(module: nn.Module, name: str, weight: Any) -> Callable[[nn.Module], Tensor]:
    """Register a wrapper's inner tensors in its place, and return what wraps them again."""
    parts: list[Tensor] = []
    rebuild_wrapper(weight, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
    delattr(module, name)
    for number, part in enumerate(parts):
        as_bytes = torch.empty(part.nbytes, dtype=torch.uint8, device="meta")
        module.register_parameter(f"{name}_part_{number}", nn.Parameter(as_bytes, requires_grad=False))

    def read(holder: nn.Module) -> Tensor:
        numbers = iter(range(len(parts)))
        return rebuild_wrapper(
            weight,
            lambda part: getattr(holder, f"{name}_part_{next(numbers)}").view(part.dtype).view(part.shape),
        )

    return read
