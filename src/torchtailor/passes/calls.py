"""The arguments of one call of a model."""

from typing import Any

from torch import Tensor

from torchtailor.errors import InputError
from torchtailor.graph.structure import build, flatten

Call = tuple[tuple[Any, ...], dict[str, Any]]


def copy_call(args: Any, kwargs: Any) -> Call:
    """Arguments that the model may change: new tensors, in new containers and caches."""
    flat = flatten(((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})))
    if any(tensor.is_meta for tensor in flat.tensors):
        raise InputError("verify really runs the model, so it needs real inputs, not `meta` ones.")
    call: Call = build(flat.structure, list(map(copy_tensor, flat.tensors)))[0]
    return call


def copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
