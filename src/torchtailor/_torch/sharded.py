"""Undoing FSDP2 on a copy of a model's modules, so that it can be traced without other processes."""

import sys
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def without_sharding(copy: Model) -> Model:
    """Drops FSDP's hooks, and puts whole `meta` weights in tables of the copy's own."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return copy
    whole: dict[int, nn.Parameter] = {}
    for module in copy.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.__class__ = next(c for c in type(module).__mro__ if not issubclass(c, fsdp.FSDPModule))
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if _is_distributed(hook)]:
                del hooks[key]
        if any(map(_is_distributed, map(type, module._parameters.values()))):
            vars(module)["_parameters"] = {
                name: None if weight is None else whole.setdefault(id(weight), _on_meta(weight))
                for name, weight in module._parameters.items()
            }
    return copy


def has_users_hooks(module: nn.Module) -> bool:
    """Whether it has forward hooks other than FSDP's."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(map(_is_distributed, hooks))


def _is_distributed(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.distributed")


def _on_meta(weight: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
